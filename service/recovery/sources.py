"""Chooses where to resume from: memory, then a peer's copy, then storage, unless a later tier has a later step."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import Inventory
from everstep.workers.contract.snapshots import CheckpointId, ShardId, SnapshotId, SnapshotSource


class Tier(StrEnum):
    MEMORY = "memory"
    PEER = "peer"
    STORAGE = "storage"


@dataclass(frozen=True)
class Source:
    tier: Tier
    step: int
    state: SnapshotSource | CheckpointId | None
    shards_by_node: Mapping[str, list[ShardId]]  # each shard of a snapshot once
    last_copied: SnapshotId | None = None
    fallback: SnapshotId | None = None  # the next best
    last_verified: SnapshotId | None = None


def choose_source(
    inventories: Mapping[str, Inventory],
    checkpoint: CheckpointId | None,
    is_usable: Callable[[SnapshotId], bool],
    verified_step: int = 0,
) -> Source:
    holders: dict[ShardId, list[str]] = defaultdict(list)
    for node_id, inventory in inventories.items():
        for shard in inventory.own:
            holders[shard].insert(0, node_id)
        for shard in inventory.copies:
            holders[shard].append(node_id)
    ranks: dict[tuple[SnapshotId, Layout], list[ShardId]] = defaultdict(list)
    for shard in sorted(holders, key=lambda shard: shard.rank):
        ranks[shard.snapshot, shard.layout].append(shard)
    stored_step = checkpoint.step if checkpoint else 0
    whole = {key: shards for key, shards in ranks.items() if len(shards) == key[1].devices and is_usable(key[0])}
    last_verified = max((snapshot for snapshot, _ in whole if snapshot.step <= verified_step), default=None)
    complete = [shards for (snapshot, _), shards in whole.items() if snapshot.step >= stored_step]
    if not complete:
        return Source(Tier.STORAGE, stored_step, checkpoint, {}, last_verified=last_verified)

    complete.sort(key=lambda shards: (shards[0].snapshot.step, shards[0].snapshot.generation), reverse=True)
    shards = complete[0]
    shards_by_node = defaultdict(list)
    for shard in shards:
        shards_by_node[holders[shard][0]].append(shard)
    addresses = tuple(tuple(inventories[node_id].transfer for node_id in holders[shard]) for shard in shards)
    is_own = all(shard in inventories[holders[shard][0]].own for shard in shards)
    twice_held = (others[0].snapshot for others in complete if all(len({*holders[shard]}) > 1 for shard in others))
    state = SnapshotSource(shards[0].snapshot, shards[0].layout, addresses)
    tier = Tier.MEMORY if is_own else Tier.PEER
    fallback = complete[1][0].snapshot if complete[1:] else None
    return Source(
        tier, state.snapshot.step, state, dict(shards_by_node), next(twice_held, None), fallback, last_verified
    )
