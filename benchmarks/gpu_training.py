"""The parts of `make gpu-check` that train a small model: beside a CPU, and through faults."""

import contextlib
import dataclasses
import functools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from benchmarks.agents import Job, share_warm_parent
from benchmarks.plain_runs import llama, new_run, with_preferences, with_qlora, with_teacher
from everstep.service.health.collectives import bytes_per_second
from everstep.workers.contract.config import Objective, Precision, RunConfig
from everstep.workers.contract.launch import Protection
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.link import Drill
from everstep.workers.contract.reports import ErrorKind, Recomputed, StagedCopies, StepRecord, TrainerError
from everstep.workers.kernels import host_memory
from everstep.workers.trainer import forked
from everstep.workers.trainer.resilience import copiers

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


def sized_for(device: str, shape: dict) -> dict:
    """A CPU may be 25 times slower in 16 bits."""
    narrow = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 320}
    narrow |= {name: 16 for name in ("linear_key_head_dim", "linear_value_head_dim") if shape is RECURRENT}
    return shape | narrow if device.startswith("cpu") else shape


def of_length(config: RunConfig, steps: int) -> RunConfig:
    return dataclasses.replace(config, train=dataclasses.replace(config.train, steps=steps))


def train(config: RunConfig, layout: Layout, device: str, protection: Protection) -> list[StepRecord]:
    with contextlib.closing(Job(config, layout.devices, layout.compile)) as job:
        job.launch(layout, device, protection)
        return job.wait_for(StepRecord, config.train.steps)


def same_as_on_cpu(
    folder: Path, device: str, shape=DENSE, precision=Precision.FP32, packs=False, changed=None, **techniques
) -> dict:
    """Every second step is also replayed, which fails unless its kernels repeat themselves bit for bit."""
    share_warm_parent()
    new = functools.partial(
        new_run, folder, sized_for(device, shape), ROWS, SEQ_LEN, document_bytes=range(3, 60) if packs else None
    )
    plain, tried = (of_length(new(one), STEPS) for one in (Precision.FP32, precision))
    plain, tried = map(changed, (plain, tried)) if changed else (plain, tried)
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


def recovers(folder: Path, device: str, fault: signal.Signals, is_staged: bool = False) -> dict:
    """After the fault, two ranks go on from memory with the very losses of an unbroken run."""
    share_warm_parent()
    config = new_run(folder, sized_for(device, DENSE), ROWS, SEQ_LEN, Precision.BF16, deterministic=True)
    layout = dataclasses.replace(ONE_DEVICE, dp=2)
    with contextlib.closing(Job(config, layout.devices)) as job:
        pids = job.launch(layout, device, PROTECTED)
        job.wait_for(StepRecord, STEPS)
        assert any(isinstance(message, StagedCopies) for message in job.heard) == is_staged
        os.kill(pids[1], fault)
        if fault == signal.SIGSTOP:  # all that a diagnosis needs
            job.wait_for_ranks(lambda peer, frozen: frozen.stopped and peer.waiting_for and peer.idle_seconds > 1)
        began = time.time()
        job.launch(layout, device, PROTECTED, resumes=True)
        resumed = job.wait_for(StepRecord, STEPS)[:STEPS]
        job.launch(layout, device, PROTECTED)
        unbroken = {record.step: record.loss for record in job.wait_for(StepRecord, resumed[-1].step)}
    assert resumed[0].step >= STEPS - 1, f"it went back to step {resumed[0].step}"
    assert [record.loss for record in resumed] == [unbroken[record.step] for record in resumed]
    return {"pause_seconds": round(resumed[0].time - resumed[0].seconds - began, 2)}


def standbys(folder: Path, device: str) -> dict:
    """Times a restart of two ranks: with new processes, with standbys, and with standbys that have connected."""
    share_warm_parent()
    config = new_run(folder, sized_for(device, DENSE), ROWS, SEQ_LEN, Precision.BF16, deterministic=True)
    layout, figures, losses = dataclasses.replace(ONE_DEVICE, dp=2), {}, {}
    sampled = dataclasses.replace(PROTECTED, sample_passes=2)
    with contextlib.closing(Job(config, layout.devices)) as job:
        job.launch(layout, device, sampled)
        job.wait_for(StepRecord, STEPS)
        for name in ("cold", "standby", "prepared"):
            waiting = name != "cold" and job.stand_by(layout, connects=name == "prepared")
            began = time.time()
            assert waiting in (False, job.launch(layout, device, sampled))
            assert job.was_prepared == (name == "prepared")
            steps = job.wait_for(StepRecord, STEPS)
            assert all(losses.setdefault(step.step, step.loss) == step.loss for step in steps)
            figures[f"{name}_seconds"] = round(steps[0].time - began, 2)
    return figures


def staged_copies(folder: Path, device: str) -> dict:
    """Pinning a slot twice is a real failure of cudaHostRegister. The snapshot must still be one to recover from."""

    def pin_twice(*arguments) -> bool:
        return host_memory.pin(*arguments) and host_memory.pin(*arguments)

    with mock.patch.object(copiers, "pin", pin_twice):
        share_warm_parent()
    return recovers(folder, device, signal.SIGKILL, is_staged=not device.startswith("cpu"))


def spawned(folder: Path, device: str) -> dict:
    with mock.patch.object(forked, "works_in_fork", return_value=False):
        share_warm_parent()
    return same_as_on_cpu(folder, device)


def passing_nan(folder: Path, device: str) -> dict:
    """A GPU's usual kernels vary, so it is not blamed. A CPU is."""
    share_warm_parent()
    with contextlib.closing(Job(new_run(folder, sized_for(device, DENSE), ROWS, SEQ_LEN, Precision.BF16))) as job:
        job.launch(ONE_DEVICE, device, dataclasses.replace(PROTECTED, replay_every_steps=100_000))
        job.wait_for(StepRecord, 1)
        job.drill(Drill.NAN)
        if device.startswith("cpu"):
            assert job.wait_for(TrainerError, 1)[0].kind is ErrorKind.PASSING_NON_FINITE
        else:
            job.wait_for(Recomputed, 1), job.wait_for(StepRecord, STEPS)
    return {}


def link_test(folder: Path, device: str) -> dict:
    share_warm_parent()
    with contextlib.closing(Job(new_run(folder, sized_for(device, DENSE), ROWS, SEQ_LEN), ranks=2)) as job:
        outcome = job.test_link(device)
    assert bytes_per_second(outcome), outcome
    return {"bytes_per_second": round(bytes_per_second(outcome))}


def two_gpus(folder: Path, device: str) -> dict:
    if not device.startswith("cpu") and torch.cuda.device_count() < 2:
        return {"result": "not run", "reason": "it needs two GPUs"}
    both = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2]
    return same_as_on_cpu(folder, device if device.startswith("cpu") else ",".join(both), tp=2)


def part(**settings):
    return functools.partial(same_as_on_cpu, **settings)


PARTS = {
    "fp32": part(),
    "packed": part(packs=True),
    "bf16": part(precision=Precision.BF16),
    "fp16": part(precision=Precision.FP16),
    "fp8": part(precision=Precision.FP8, compile=True),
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
    "ep-pp": part(shape=MOE, precision=Precision.BF16, dp=2, ep=2, pp=2, zero=1),
    "dp-tp": part(dp=2, tp=2),
    "dpo": part(changed=functools.partial(with_preferences, objective=Objective.DPO), cp=2),
    "kto": part(changed=functools.partial(with_preferences, objective=Objective.KTO), dp=2),
    "distill": part(changed=with_teacher, precision=Precision.BF16, tp=2),
    "qlora": part(changed=with_qlora, dp=2),
    "kill": functools.partial(recovers, fault=signal.SIGKILL),
    "freeze": functools.partial(recovers, fault=signal.SIGSTOP),
    "standbys": standbys,
    "staged-copies": staged_copies,
    "spawn": spawned,
    "nan": passing_nan,
    "link-test": link_test,
    "two-gpus": two_gpus,
}
