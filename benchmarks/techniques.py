"""What each technique saves and costs, beside its formula. Usage: python -m benchmarks.techniques [--json]

Memory is what malloc has handed out, and traffic is what the kernel has sent on a rank's sockets. With --json it
prints those alone, for the tests; idle time is left out.
"""

import contextlib
import ctypes
import json
import multiprocessing
import os
import socket
import statistics
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.plain_runs import llama, new_run, shape_of
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.schedules import bubble_ratio
from everstep.workers.data.batches import Batch
from everstep.workers.parallel.mesh import Mesh, join_mesh
from everstep.workers.processes.progress import Progress
from everstep.workers.trainer.device import claim_core
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.forked import warm_up
from everstep.workers.trainer.micro_batches import Share
from everstep.workers.trainer.optim.optimizer import AdamW
from everstep.workers.trainer.stage import Stage

RANKS = 4
WIDE, LONG, DEEP = llama(1024, 384, 1024, 8, 6, 6), llama(256, 128, 384, 4, 4, 2), llama(256, 256, 768, 8, 4, 4)
STATE_BYTES = {0: 16, 1: 8 + 8 / RANKS, 2: 4 + 12 / RANKS, 3: 16 / RANKS}  # a parameter
SENT_VALUES = {zero: times * (RANKS - 1) / RANKS for zero, times in {0: 2, 1: 2, 2: 2, 3: 3}.items()}
SAVING_ACTIVATIONS = {
    "one device": Layout(),
    "TP 2": Layout(tp=2),
    "CP 2": Layout(cp=2, zero=0),
    "selective": Layout(recompute="selective"),
    "TP 2, selective": Layout(tp=2, recompute="selective"),
    "full": Layout(recompute="full"),
}
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble", "dualpipe")
MICRO_BATCHES = 4
_BYTES_SENT_AT = 200  # in Linux's struct tcp_info


class _MallocFigures(ctypes.Structure):
    _fields_ = tuple((f"field{number}", ctypes.c_size_t) for number in range(10))


def allocated_bytes() -> int:
    figures = ctypes.CDLL(None).mallinfo2
    figures.restype = _MallocFigures
    found = figures()
    return int(found.field4 + found.field7)  # in mappings of their own, and in the heap


def sent_bytes() -> int:
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as line:
            total += struct.unpack_from("Q", line.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 256), _BYTES_SENT_AT)[0]
    return total


class Rank:
    def __init__(self, config: RunConfig, mesh: Mesh) -> None:
        self.engine, self._mesh, size = Engine(config, mesh), mesh, config.train.global_batch_size
        self._optimizer, self._phase = AdamW(self.engine, config, mesh), config.train.optimizer_phase(1)
        for tensor in self._optimizer.state().values():
            tensor.fill_(0.01)
        own = mesh.layout.replica_rows(size, mesh.at.dp)
        self._share = Share(Batch.blank(len(own), config.data.seq_len), own.start, size)
        self._share.rows.labels[:] = 1

    def step(self) -> None:
        self.engine.forward_backward(self._share)
        self._optimizer.update(1, 0, self._phase, 1, 1)
        self._mesh.world.all_reduce(torch.zeros(1))

    def passes(self) -> None:
        self.engine.forward_backward(self._share)


def state_and_traffic(config: RunConfig, mesh: Mesh) -> dict[str, float]:
    (_kept := Rank(config, mesh)).step()  # what is made only once is not state
    before = allocated_bytes()
    (rank := Rank(config, mesh)).step()
    sent_before, parameters = sent_bytes(), config.model.architecture.parameter_count()
    rank.step()
    return {"state": (allocated_bytes() - before) / parameters, "sent": (sent_bytes() - sent_before) / 4 / parameters}


def activations(config: RunConfig, mesh: Mesh) -> float:
    (rank := Rank(config, mesh)).step()
    backward, at_the_turn = Stage.backward, []

    def noting(*arguments: Any) -> Any:
        at_the_turn.append(allocated_bytes())
        return backward(*arguments)

    Stage.backward, before = noting, allocated_bytes()
    rank.step()
    return (at_the_turn[0] - before) / config.data.seq_len / config.model.architecture.layers


def idle_over_busy(config: RunConfig, mesh: Mesh) -> float:
    (rank := Rank(config, mesh)).step()
    ratios = []
    for _ in range(9):
        mesh.world.all_reduce(torch.zeros(1))
        began, used = time.monotonic(), time.thread_time()
        rank.passes()
        busy = mesh.world.all_reduce(torch.tensor(time.thread_time() - used)).item() / mesh.layout.devices
        ratios.append((time.monotonic() - began) / busy - 1)
    return statistics.median(ratios)


def on_ranks(measure: Callable[[RunConfig, Mesh], Any], config: RunConfig, layout: Layout) -> Any:
    """Gives rank 0's result."""
    forks = multiprocessing.get_context("fork")
    results = forks.SimpleQueue()

    def run(rank: int) -> None:
        store = dist.FileStore(f"{folder}/store", layout.devices)
        result = measure(config, join_mesh(layout, rank, claim_core(), store, Progress()))
        dist.barrier()
        if rank == 0:
            results.put(result)

    with tempfile.TemporaryDirectory() as folder:
        ranks = [forks.Process(target=run, args=[rank], daemon=True) for rank in range(layout.devices)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
            assert process.exitcode == 0
    return results.get()


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    claim_core(), warm_up()
    with tempfile.TemporaryDirectory() as name:
        wide, long = new_run(Path(name), WIDE, RANKS, 8), new_run(Path(name), LONG, 1, 1024)
        by_zero = {zero: on_ranks(state_and_traffic, wide, Layout(dp=RANKS, zero=zero)) for zero in STATE_BYTES}
        saved = {name: on_ranks(activations, long, layout) for name, layout in SAVING_ACTIVATIONS.items()}
        if "--json" in sys.argv:
            print(json.dumps({"zero": by_zero, "activations": saved}))
            return
        print(
            f"{shape_of(WIDE).parameter_count():,} parameters on {RANKS} ranks; measured (formula), for each parameter"
        )
        for zero, found in by_zero.items():
            print(f"  zero {zero}: {found['state']:.2f} bytes of state ({STATE_BYTES[zero]:g}), ", end="")
            print(f"{found['sent']:.3f} values sent ({SENT_VALUES[zero]:g})")
        print("Saved activations, in bytes a token and layer")
        for technique, size in saved.items():
            print(f"  {technique}: {size:,.0f} ({size / saved['one device']:.2f})")
        print(f"Idle over busy time, with p = 2 and m = {MICRO_BATCHES}, where (p-1)/m is {1 / MICRO_BATCHES}")
        for schedule in SCHEDULES:
            layout = Layout(pp=2, schedule=schedule)
            found = on_ranks(idle_over_busy, new_run(Path(name), DEEP, MICRO_BATCHES, 256), layout)
            print(f"  {schedule}: {found:.3f} ({bubble_ratio(layout, MICRO_BATCHES):.3f} by its timetable)")


if __name__ == "__main__":
    main()
