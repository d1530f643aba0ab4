"""Tokens a second and peak memory, beside other trainers. Usage: python -m benchmarks.throughput [PEER ...]

All train SmolLM2-135M in fp32 on two cores, one after another. Everstep goes first and last, as the machine drifts.
Where Everstep multiplies with oneDNN, the fastest peer runs again with it, to show how much is special to CPUs.
Memory is the most private memory that a training process has had, so snapshots, which are shared, count apart.
"""

import contextlib
import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from benchmarks import systems
from benchmarks.systems import Training
from benchmarks.throughput_peers import DEVICES, MODEL, ROWS_A_DEVICE, SEQ_LEN, WITH_ONEDNN
from everstep.service.runs.model_inputs import open_model
from everstep.service.spec.schema import ModelSpec
from everstep.workers.kernels.linear import USES_ONEDNN
from everstep.workers.kernels.torch_private import onednn_linear
from everstep.workers.storage.json_lines import read_lines

PEERS = ("fsdp2", "ray_train", "accelerate", "deepspeed")
TOKENS_A_STEP = DEVICES * ROWS_A_DEVICE * SEQ_LEN
TIMED_STEPS = 2
PEERS_WARM_STEPS, OWN_WARM_STEPS = 1, 3  # the first use of each snapshot's memory pays for its pages
JOB = {
    "name": "throughput",
    "model": MODEL,
    "data": {"train": "sample:python-stdlib", "seq_len": SEQ_LEN},
    "train": {"steps": 1000, "global_batch_size": DEVICES * ROWS_A_DEVICE, "micro_batch_size": 1},
    "checkpoint": {"every_steps": 1000},  # the peers write none
}
_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_bytes: int
    shared_bytes: int


@contextlib.contextmanager
def peer(folder: Path, name: str) -> Iterator[Training]:
    program = ["benchmarks.throughput_peers", name, folder]
    with contextlib.ExitStack() as stack:
        if name.startswith("ray_train"):
            cluster = stack.enter_context(systems.two_nodes())
            log = stack.enter_context(systems.running(folder, [*program, cluster.address], cluster.environment))
        else:
            log = stack.enter_context(systems.running(folder, [*systems.TORCHRUN, "-m", *program], {}))

        def lines() -> list[dict]:
            if "Traceback" in (printed := log.read_text()):
                raise RuntimeError(printed[-2000:])
            return list(read_lines(folder / "steps.jsonl"))

        yield Training(lines)


def measure(name: str) -> Result:
    warm_steps = OWN_WARM_STEPS if name == "everstep" else PEERS_WARM_STEPS
    with tempfile.TemporaryDirectory() as folder:
        starting = systems.everstep(Path(folder), JOB) if name == "everstep" else peer(Path(folder), name)
        with starting as training:
            peak_bytes, shared_bytes, deadline = 0, 0, time.monotonic() + _PATIENCE_SECONDS
            while len(lines := training.lines()) < warm_steps + TIMED_STEPS:
                assert time.monotonic() < deadline, f"{name} is stuck"
                private, shared = _most_memory_within_a_second()
                peak_bytes, shared_bytes = max(peak_bytes, private), max(shared_bytes, shared)
    print(f"{name}'s steps took", ", ".join(f"{line['seconds']:.1f} s" for line in lines))
    seconds = statistics.mean(line["seconds"] for line in lines[warm_steps:])
    return Result(TOKENS_A_STEP / seconds, peak_bytes, shared_bytes)


def _most_memory_within_a_second() -> tuple[int, int]:
    readings = [(0, 0)]
    with contextlib.suppress(psutil.Error):
        largest = sorted(psutil.Process().children(recursive=True), key=lambda found: found.memory_info().rss)[
            -DEVICES:
        ]
        for _ in range(50):
            time.sleep(0.02)
            readings += [(found.rss - found.shared, found.shared) for found in map(psutil.Process.memory_info, largest)]
    return max(private for private, _ in readings), max(shared for _, shared in readings)


def peak_flops() -> dict[str, float]:
    """Of one core, with PyTorch's default kernel and with oneDNN's."""
    torch.set_num_threads(1)
    matrix, best = torch.randn(2048, 2048), {"default": 0.0, "oneDNN": 0.0}
    for _ in range(5):
        for name, multiply in (("default", torch.nn.functional.linear), ("oneDNN", onednn_linear)):
            began = time.perf_counter()
            multiply(matrix, matrix)
            best[name] = max(best[name], 2 * 2048**3 / (time.perf_counter() - began))
    return best


def main() -> None:
    names = [name for name in sys.argv[1:] or PEERS if name != "deepspeed" or importlib.util.find_spec(name)]
    flops_a_token = open_model(ModelSpec(**{"from": MODEL})).architecture.flops_per_token(SEQ_LEN)
    peaks = peak_flops()
    print("One core multiplies at " + ", ".join(f"{peak / 1e9:.0f} GFLOP/s ({name})" for name, peak in peaks.items()))

    def run(name: str) -> Result:
        found = measure(name)
        share = found.tokens_per_second * flops_a_token / (DEVICES * max(peaks.values()))
        print(
            f"{name}: {found.tokens_per_second:.1f} tokens/s, {share:.0%} of the peak, "
            f"{found.peak_bytes / 1e9:.2f} GB, and {found.shared_bytes / 1e9:.2f} GB of snapshots and mapped files"
        )
        return found

    first, peers = run("everstep"), {name: run(name) for name in names}
    fastest = max(peers, key=lambda name: peers[name].tokens_per_second)
    rivals = {fastest: peers[fastest]}
    if USES_ONEDNN:
        rivals[fastest + WITH_ONEDNN] = run(fastest + WITH_ONEDNN)
    own = first, run("everstep")
    for name, rival in rivals.items():
        speed = statistics.mean(found.tokens_per_second for found in own) / rival.tokens_per_second
        memory = max(found.peak_bytes for found in own) / rival.peak_bytes
        print(f"Against {name}: {speed:.2f} times the speed, in {memory:.2f} of the memory.")


if __name__ == "__main__":
    main()
