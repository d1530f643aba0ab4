"""What a restore, a resize, a launch and an export cost at 1,024 and 16,384 ranks. The real code runs in one process.

Snapshots and launches have the shape of Llama 3 405B. A stand-in for the agents serves zeros, and one for Ray pickles
what Ray would. Checkpoints are real files, so their model is narrow. Times are processor time.

Usage: python -m benchmarks.scale
"""

import collections
import contextlib
import dataclasses
import gc
import json
import os
import pickle
import struct
import tempfile
import time
import tracemalloc
import types
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import plain_runs
from benchmarks.simulation import LLAMA_405B
from everstep.service.controller.actor import OBJECTS_BETWEEN_COLLECTIONS
from everstep.service.controller.generation import Generation
from everstep.service.controller.messages import Policy
from everstep.service.controller.ray_agents import RayAgents
from everstep.service.controller.safeguards import choose_safeguards
from everstep.service.planner.search import Plan
from everstep.service.recovery.sources import choose_source
from everstep.service.runs.resolving import record_run, resolve
from everstep.service.simulation.job import like_nodes
from everstep.service.spec.loading import parse_spec
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import Inventory
from everstep.workers.contract.snapshots import Address, CheckpointId, ShardId, SnapshotId, SnapshotSource
from everstep.workers.models.export import export_model
from everstep.workers.state import snapshot_sources
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.reader import read_parts
from everstep.workers.state.sharding import SCALARS, saved_by, state_of
from everstep.workers.storage.local_path import LocalPath
from everstep.workers.storage.output import Output

LAYOUTS = Layout(dp=8, tp=8, pp=16), Layout(dp=128, tp=8, pp=16)
# Each of 16,384 ranks still has a row of each matrix of its layer.
NARROW = LLAMA_405B | {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 16}
NARROW |= {"num_attention_heads": 8, "head_dim": 128}
ONE_LARGE_TENSOR = NARROW | {"vocab_size": 1 << 21, "num_hidden_layers": 1, "tie_word_embeddings": True}
NODE_RANKS = 8
SNAPSHOT = SnapshotId(1, 10)
ZEROS = types.SimpleNamespace(read=lambda _, part: np.zeros(part.shape, np.float32))


@contextlib.contextmanager
def counting():
    """Also of each read of a file: its kind, and its bytes."""
    counts, read_bytes, read_into = collections.Counter(), LocalPath.read_bytes, LocalPath.read_into

    def whole(path):
        content = read_bytes(path)
        counts.update({"reads": 1, "indexes": "-index" in path.name, "bytes of indexes and manifests": len(content)})
        return content

    def part(path, buffer, start):
        counts.update({"reads": 1, "bytes of values" if start else "headers": len(buffer) if start else 1})
        return read_into(path, buffer, start)

    with mock.patch.object(LocalPath, "read_bytes", whole), mock.patch.object(LocalPath, "read_into", part):
        began = time.process_time()
        yield counts
        counts["seconds"] = time.process_time() - began


def wanted_by(shape, layout, rank):
    return [held.piece for held in state_of(shape, layout, rank)]


def restore_from_memory(shape, before, after, rank):
    """On a new node, which has no shard of its own."""
    wanted, zeros = wanted_by(shape, after, rank), np.zeros(1 << 30, np.uint8)
    source = SnapshotSource(SNAPSHOT, before, ((Address("", 0),),) * before.devices)

    class Agent:
        def __init__(self, address, _):
            self.address = address
            counts["shards"] += 1

        def fetch(self, shard, start, length):
            counts.update({"reads": 1, "bytes of values": length})
            return zeros[:length]

        def sum_words(self, shard, start, length):
            counts["reads"] += 1
            return 0

        def close(self):
            pass

    with mock.patch.object(snapshot_sources, "TransferClient", Agent), counting() as counts:
        shards = snapshot_sources.snapshot_shards(shape, source, rank, {}, "", wanted)
        counts["own bytes"] = sum(part.size_bytes for part, _ in read_parts(wanted, shards, "the snapshot"))
    return counts


def save(config, layout, step=1):
    shape, files = config.model.architecture, CheckpointFiles(Output(config.output), CheckpointId(step, 1))
    indexes = []
    with mock.patch("os.fsync"):
        for first in range(0, layout.devices, NODE_RANKS):
            ranks = range(first, min(layout.devices, first + NODE_RANKS))
            entries = [files.write_shard(rank, saved_by(shape, layout, rank), ZEROS) for rank in ranks]
            indexes.append(files.write_index(first, entries))
        files.commit(indexes, layout)
    return files


def restore_from_storage(shape, files, after, rank):
    wanted = [piece for piece in wanted_by(shape, after, rank) if rank == 0 or piece not in SCALARS]
    with counting() as counts:
        counts["own bytes"] = sum(part.size_bytes for part, _ in files.read(wanted, SCALARS, shape))
    return counts


def check_before_a_restore(files):
    with counting() as counts:
        files.check_present()
    return counts


def export(config, files, folder):
    with counting() as counts:
        export_model(config, files.id, folder)
    counts["own bytes"] = 4 * config.model.architecture.parameter_count()
    return counts


def launch(config, before, after):
    """From the agents' inventories to their last call. Each has three snapshots of its own, and copies of two."""
    nodes = tuple(like_nodes(f"{before.devices // NODE_RANKS}x{NODE_RANKS}:h100-80gb", 256e9))

    def shards(node, steps):
        ranks = range(node * NODE_RANKS, (node + 1) * NODE_RANKS)
        return tuple(
            ShardId(SnapshotId(1, step), dataclasses.replace(before), rank) for step in steps for rank in ranks
        )

    inventories = {
        node.id: Inventory(shards(at, (8, 9, 10)), shards((at + 1) % len(nodes), (8, 9)), *[Address(node.id, 1)] * 2)
        for at, node in enumerate(nodes)
    }

    def send(*arguments):
        counts["bytes pickled"] += len(pickle.dumps(arguments))
        return "an object's reference"

    agents, agent = RayAgents(None), types.SimpleNamespace(launch=types.SimpleNamespace(remote=send))
    plan = Plan(after, nodes[: after.devices // NODE_RANKS])
    with mock.patch("ray.put", send), counting() as counts:
        generation = Generation(2, plan, choose_source(inventories, None, lambda _: True, 0, True), config, 0, time)
        generation.protection, node_protections = choose_safeguards(Policy(), config, plan, inventories)
        launches = generation.launches(node_protections, inventories, 0)
        for arguments in launches.values():
            agents.call(agent, "launch", 1, *arguments)
        generation.workers({node: {one.rank: 1 for one in arguments[1]} for node, arguments in launches.items()})
    return counts


def sparse_megatron(prefix, documents, length):
    """Every token is 0, so the .bin takes no room."""
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1)
    arrays = np.full(documents, length, "<i4"), np.arange(documents) * 2 * length, np.arange(documents + 1)
    prefix.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    with open(prefix.with_suffix(".bin"), "wb") as file:
        file.truncate(2 * documents * length)


def start_run(folder, settings, train="corpus.txt", **data):
    (folder / "out").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "corpus.txt").write_text("Some words to train on. " * 1000)
    document = {
        "name": "scale",
        "model": {"from": str(folder), "init": "random", "tokenizer": "bytes"},
        "data": {"train": train, "seq_len": 8192, **data},
        "train": {"steps": 1000, "precision": "bf16"},
        "output": "out",
    }
    spec = parse_spec(document, folder)
    record_run(spec, resolved := resolve(spec, ()))
    return resolved


def show(what, counts):
    seconds = counts.pop("seconds")
    print(f"  {what}: {seconds:.3f} s, " + ", ".join(f"{count:,} {name}" for name, count in counts.items() if count))


def measure(layout, config, folder):
    large, narrow = plain_runs.shape_of(LLAMA_405B), config.model.architecture
    smaller = dataclasses.replace(layout, dp=layout.dp - 1)
    other = dataclasses.replace(layout, dp=layout.dp * 2, pp=layout.pp // 2)
    cases = {"the same layout": layout, "one replica fewer": smaller, "half as many stages": other}
    print(f"{layout.devices:,} ranks, {layout}")
    for name, after in cases.items():
        show(f"a rank from memory, {name}", restore_from_memory(large, layout, after, after.devices // 3))
    of_large = dataclasses.replace(config, model=dataclasses.replace(config.model, architecture=large))
    show("the controller's launch, one replica fewer", launch(of_large, layout, smaller))
    files = save(config, layout, step=layout.dp)
    show("the controller's check of a checkpoint", check_before_a_restore(files))
    for name, after in cases.items():
        show(f"a rank from a checkpoint, {name}", restore_from_storage(narrow, files, after, after.devices // 3))
    show("the export", export(config, files, folder / "model"))


def main():
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["EVERSTEP_CACHE"] = str(folder / "cache")
        config = start_run(folder / "narrow", NARROW).config
        for layout in LAYOUTS:
            measure(layout, config, folder)

        config = start_run(folder / "large", ONE_LARGE_TENSOR).config
        files = save(config, Layout())
        tracemalloc.start()
        export_model(config, files.id, folder / "model")
        print(f"An export of a tensor of {1 << 28:,} values holds at most {tracemalloc.get_traced_memory()[1]:,} bytes")
        tracemalloc.stop()

        sparse_megatron(folder / "tokens", 4_000_000, 250_000)
        with counting() as counts:
            run = start_run(folder / "trillion", NARROW, str(folder / "tokens"), eval=0.001, separate_documents=True)
            run.batches.of_step(1)
        cached = sum(path.stat().st_size for path in (folder / "cache/tokens").rglob("*") if path.is_file())
        print(f"From a spec of 10^12 tokens to a batch: {counts['seconds']:.1f} s, and {cached:,} bytes in the cache")


if __name__ == "__main__":
    main()
