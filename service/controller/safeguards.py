"""Chooses a generation's snapshots, peer copies and replays, and each node's part in them."""

import dataclasses
from collections.abc import Mapping

from everstep.service.controller.messages import Policy
from everstep.service.planner.protection import Footprint, peer_of, snapshot_budget_bytes
from everstep.service.planner.search import Plan
from everstep.service.planner.workload import Workload
from everstep.service.recovery.replays import with_sampled_replays
from everstep.workers.contract.config import AnyConfig, RunConfig
from everstep.workers.contract.launch import NodeProtection, Protection
from everstep.workers.contract.reports import Inventory


def choose_safeguards(
    policy: Policy, config: AnyConfig, plan: Plan, inventories: Mapping[str, Inventory]
) -> tuple[Protection, dict[str, NodeProtection]]:
    budgets = {node.id: snapshot_budget_bytes(node, inventories[node.id].free_bytes) for node in plan.nodes}
    peers = {node_id: inventories[peer].transfer for node_id, peer in peer_of(plan).items()}
    if isinstance(config, RunConfig):
        shape, train = config.model.architecture, config.train
        teacher = config.teacher.architecture if config.teacher else None
        on_gpus = bool(plan.nodes[0].gpu_memory_bytes)
        work = Workload(shape, config.data.row_len, train.global_batch_size, train.precision, on_gpus, teacher=teacher)
        footprint = Footprint(work, plan, bool(policy.replay_every_steps))
        level = footprint.best_level(budgets)
        protection = dataclasses.replace(level.protection, replay_every_steps=policy.replay_every_steps)
        if policy.samples_replays:
            protection = with_sampled_replays(protection, shape, plan.layout, config.train.global_batch_size)
        nodes = {
            node_id: NodeProtection(
                budgets[node_id] - footprint.offloaded_bytes(node_id),
                peers.get(node_id),
                replicated_ranks=frozenset(one.rank for one in assignments) - footprint.copied_ranks,
                frozen_bytes=budgets[node_id] - footprint.bytes_of(level, node_id),
            )
            for node_id, assignments in plan.assignments().items()
        }
    else:  # only the code knows the size of its state, and what else it keeps in host memory
        protection = Protection(snapshots=True, peer_copies=bool(peers))
        nodes = {
            node.id: NodeProtection(min(budgets[node.id], node.cautious_snapshot_bytes), peers.get(node.id))
            for node in plan.nodes
        }
    return policy.applied_to(dataclasses.replace(protection, verification=policy.verifies_state)), nodes


def with_replays_of(wanted: Protection, running: Protection, config: AnyConfig) -> Protection | None:
    """For running trainers. None if they would need host memory that a copy of the frozen weights may have taken."""
    if wanted.keeps_verified and not running.keeps_verified and isinstance(config, RunConfig):
        shape = config.model.architecture
        if config.teacher or not all(found.is_trained for found in shape.parameters()):
            return None
    return dataclasses.replace(
        running,
        verification=wanted.verification,
        replay_every_steps=wanted.replay_every_steps,
        sample_passes=wanted.sample_passes,
        keeps_verified=wanted.keeps_verified,
    )
