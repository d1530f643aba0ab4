"""Checks on a GPU what no CPU can show. Usage: make gpu-check [OPTIONS="--rehearse PART ..."]

It needs only torch and transformers, and downloads nothing. Each part runs in a process of its own under a time limit,
so that one failure hides no other. With --rehearse, a CPU takes the GPU's place.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.agents import Job, first_device
from benchmarks.plain_runs import llama, new_run
from everstep.workers.contract.config import Precision, RunConfig
from everstep.workers.contract.launch import Protection
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import StepRecord

DENSE = llama(512, 256, 512, 4, 4, 2)
MOE = DENSE | {"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.01}
WINDOWED = DENSE | {"model_type": "mistral", "sliding_window": 24}
WITH_SINKS = MOE | {"model_type": "gpt_oss", "sliding_window": 24, "num_experts_per_tok": 2}
CAPPED = DENSE | {"model_type": "gemma2", "head_dim": 64, "sliding_window": 24}
RECURRENT = DENSE | {
    "model_type": "qwen3_5_text",
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
ROWS, SEQ_LEN, STEPS = 8, 64, 4
ONE_DEVICE = Layout(micro_batch_size=2)
PROTECTED = Protection(snapshots=True, verification=True, replay_every_steps=2)
# Of the loss and of the gradient norm, relative to fp32 on one CPU.
TOLERANCES = {Precision.FP32: (1e-5, 1e-4), Precision.BF16: (2e-3, 2e-2), Precision.FP16: (2e-3, 2e-2)}
TOLERANCES[Precision.FP8] = (1e-2, 1e-1)
PART_SECONDS = 150
KERNELS = "benchmarks.gpu_kernels"  # which imports torch, as the other parts need not


def of_length(config: RunConfig, steps: int) -> RunConfig:
    return dataclasses.replace(config, train=dataclasses.replace(config.train, steps=steps))


def train(config: RunConfig, layout: Layout, device: str, protection: Protection) -> list[StepRecord]:
    with contextlib.closing(Job(config, layout.devices, layout.compile)) as job:
        job.launch(layout, device, protection)
        return job.wait_for(StepRecord, config.train.steps)


def same_as_on_cpu(folder: Path, device: str, shape=DENSE, precision=Precision.FP32, packs=False, **techniques) -> dict:
    """Every second step is also replayed, which fails unless its kernels repeat themselves bit for bit."""
    new = functools.partial(new_run, folder, shape, ROWS, SEQ_LEN, document_bytes=range(3, 60) if packs else None)
    plain, tried = (of_length(new(one), STEPS) for one in (Precision.FP32, precision))
    with ThreadPoolExecutor() as pool:
        wanted = pool.submit(train, plain, ONE_DEVICE, "cpu:0", Protection())
        got = train(tried, dataclasses.replace(ONE_DEVICE, **techniques), device, PROTECTED)
    errors = {
        f"{name}_error": max(
            abs(getattr(one, name) / getattr(other, name) - 1) for one, other in zip(got, wanted.result(), strict=True)
        )
        for name in ("loss", "grad_norm")
    }
    assert all(error <= most for error, most in zip(errors.values(), TOLERANCES[precision], strict=True)), errors
    return errors


def recovers(folder: Path, device: str, fault: signal.Signals) -> dict:
    """After the fault, two ranks go on from memory with the very losses of an unbroken run."""
    config = new_run(folder, DENSE, ROWS, SEQ_LEN, Precision.BF16, deterministic=True)
    layout = dataclasses.replace(ONE_DEVICE, dp=2)
    with contextlib.closing(Job(config, layout.devices)) as job:
        pids = job.launch(layout, device, PROTECTED)
        job.wait_for(StepRecord, STEPS)
        os.kill(pids[1], fault)
        began = time.time()
        job.launch(layout, device, PROTECTED, resumes=True)
        resumed = job.wait_for(StepRecord, STEPS)[:STEPS]
        job.launch(layout, device, PROTECTED)
        unbroken = {record.step: record.loss for record in job.wait_for(StepRecord, resumed[-1].step)}
    assert resumed[0].step >= STEPS - 1, f"it went back to step {resumed[0].step}"
    assert [record.loss for record in resumed] == [unbroken[record.step] for record in resumed]
    return {"pause_seconds": round(resumed[0].time - resumed[0].seconds - began, 2)}


def part(**settings):
    return functools.partial(same_as_on_cpu, **settings)


PARTS = {
    "attention": lambda *given: importlib.import_module(KERNELS).packed_attention(*given),
    "ring": lambda *given: importlib.import_module(KERNELS).ring_blocks(*given),
    "grouped": lambda *given: importlib.import_module(KERNELS).grouped_matmul(*given),
    "fp32": part(),
    "packed": part(packs=True),
    "bf16": part(precision=Precision.BF16),
    "fp16": part(precision=Precision.FP16),
    "fp8": part(precision=Precision.FP8),
    "window": part(shape=WINDOWED, precision=Precision.BF16, packs=True),
    "moe": part(shape=MOE),
    "sinks": part(shape=WITH_SINKS, precision=Precision.BF16, packs=True),
    "soft-cap": part(shape=CAPPED, precision=Precision.BF16, packs=True),
    "recurrent": part(shape=RECURRENT, precision=Precision.BF16, packs=True),
    "recompute": part(recompute="full"),
    "selective": part(precision=Precision.BF16, packs=True, recompute="selective", tp=2),
    "offload": part(offload="cpu"),
    "compile": part(precision=Precision.BF16, compile=True),
    "ddp": part(dp=2, zero=0),
    "zero3": part(dp=2, zero=3),
    "tp": part(tp=2),
    "pp": part(pp=2),
    "dualpipe": part(pp=2, schedule="dualpipe"),
    "cp": part(shape=WINDOWED, precision=Precision.BF16, packs=True, cp=2),
    "ep": part(shape=MOE, precision=Precision.BF16, dp=2, ep=2),
    "dp-tp": part(dp=2, tp=2),
    "kill": functools.partial(recovers, fault=signal.SIGKILL),
    "freeze": functools.partial(recovers, fault=signal.SIGSTOP),
}
NEEDS = {"fp8": "torchao"}


def run_apart(name: str, rehearses: bool) -> dict:
    if name in NEEDS and not importlib.util.find_spec(NEEDS[name]):
        return {"result": "not run", "reason": f"{NEEDS[name]} is not installed"}
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--inside", name, *["--rehearse"] * rehearses]
    began, pipes = time.monotonic(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            figures, errors = process.communicate(timeout=PART_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            figures, errors = "", f"it did not end in {PART_SECONDS} s"
    if process.returncode:
        return {"result": "failed", "reason": errors[-3000:]}
    return {"result": "passed", "seconds": round(time.monotonic() - began), **json.loads(figures.splitlines()[-1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--results", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--inside", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(PARTS[options.inside](Path(folder), first_device(options.rehearse))))
        return
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}")

    import torch

    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit(f"PyTorch {torch.__version__} sees no GPU here. OPTIONS=--rehearse runs the same steps on a CPU.")
    names, results = options.parts or list(PARTS), {}
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 4)) as pool:
        for name, result in zip(names, pool.map(lambda name: run_apart(name, options.rehearse), names), strict=True):
            print(f"{name}: {result}")
            results[name] = result
    device = "CPU" if options.rehearse else torch.cuda.get_device_name()
    options.results.write_text(json.dumps({"device": device, "torch": torch.__version__, "parts": results}, indent=1))
    sys.exit(any(result["result"] == "failed" for result in results.values()))


if __name__ == "__main__":
    main()
