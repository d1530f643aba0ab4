"""Saves and loads the state of several ranks' Loop in one process. A thread stands for each rank."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

from everstep.workers.own_code import own_state


def on_each_rank(states, work):
    """Calls `work(state, rank, ranks, compare)` on all ranks at once."""
    barrier, given = threading.Barrier(len(states), timeout=60), {}

    def as_rank(rank):
        def compare(digests):
            given[rank] = digests
            barrier.wait()
            differences = [len(set(of_value)) > 1 for of_value in zip(*given.values(), strict=True)]
            barrier.wait()
            return differences

        return work(states[rank], rank, len(states), compare)

    with ThreadPoolExecutor(len(states)) as threads:
        return list(threads.map(as_rank, range(len(states))))


def save(states):
    return on_each_rank(states, own_state.flatten)


def shard_of(flattened, only_primary):
    held = zip(flattened.holdings, flattened.tensors, strict=True)
    values = {one.piece: tensor.clone().numpy() for one, tensor in held if one.primary or not only_primary}
    return types.SimpleNamespace(pieces=list(values), read=lambda stored, part: values[stored][part.within(stored)])


def load(saved, states, tier="checkpoint"):
    """A checkpoint has only primary pieces. From snapshots, a rank reads its own first."""
    shards = [shard_of(flattened, tier == "checkpoint") for flattened in saved]

    def load_rank(state, rank, ranks, compare):
        own_first = shards[rank : rank + 1] + shards if tier == "snapshot" else shards
        own_state.load(state, lambda _: own_first, rank, ranks, compare)

    on_each_rank(states, load_rank)
