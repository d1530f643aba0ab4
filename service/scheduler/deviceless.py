"""Places the commands that ask for no device. They run beside other jobs, one to a node."""

import dataclasses
from collections.abc import Sequence

from everstep.service.planner.hardware import Node, conditions, matching
from everstep.service.scheduler.claims import Claim, Grant, devices_of
from everstep.service.scheduler.closures import Closures

HOST = "cpu:host"  # stands for a device. No node lists it, so nothing is reserved for it


def place_deviceless(claims: Sequence[Claim], nodes: Sequence[Node], closures: Closures) -> dict[str, Grant]:
    """None is stopped for another. No job starts on a node whose devices are all closed."""
    barred = closures.devices
    free, chosen = {node.id: node for node in nodes}, dict[str, Node]()
    for claim in claims:
        if kept := next((node_id for node_id, _ in sorted(claim.in_use) if node_id in free), None):
            chosen[claim.job_id] = free[kept] if kept in claim.unreachable else free.pop(kept)
    for claim in sorted(claims, key=lambda claim: (claim.started_at is None, -claim.priority, claim.queued_at)):
        if not claim.is_leaving and (claim.job_id not in chosen or chosen[claim.job_id].id in claim.unreachable):
            reached = [node for node in free.values() if node.id not in claim.unreachable]
            if node := next((one for one in matching(claim.demand, reached) if devices_of([one]) - barred), None):
                chosen[claim.job_id] = free.pop(node.id)
    return {claim.job_id: _grant(claim, chosen.get(claim.job_id), nodes, closures) for claim in claims}


def _grant(claim: Claim, node: Node | None, nodes: Sequence[Node], closures: Closures) -> Grant:
    if node:
        return Grant((dataclasses.replace(node, devices=(HOST,), gpu_memory_bytes=None, gpu_name=""),))
    is_any_open = any(devices_of([one]) - closures.devices for one in matching(claim.demand, nodes))
    if not is_any_open and (closed := closures.in_words(claim)):
        return Grant((), f"It waits for a node that is open to jobs. {closed}")
    which = f" that matches {conditions(claim.demand)}, and" if conditions(claim.demand) else ""
    return Grant((), f"It waits for a node{which} on which no other job without devices runs.")
