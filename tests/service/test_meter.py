"""Where the time goes, and how much of a device is used."""

import dataclasses
import mmap
import time

import pytest

from everstep.service.controller.meter import Meter
from everstep.service.domain.job_state import JobStatus, Worker
from everstep.workers.contract.reports import Group, Phase, RankProgress
from everstep.workers.contract.usage import TimeParts, Usage
from everstep.workers.processes.progress import SIZE_BYTES, Progress, read_usage
from tests.support.specs import architecture


def test_each_moment_of_a_step_counts_toward_one_part(monkeypatch):
    now, memory = [0], mmap.mmap(-1, SIZE_BYTES)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    progress = Progress(memory)

    def spend(seconds):
        now[0] += seconds

    with progress.waiting(Group.WORLD):  # before the first step
        spend(1000)
    progress.begin_step(1)
    spend(1)
    progress.enter(Phase.COMPUTING)
    with progress.waiting(Group.PP):
        spend(2)
        with progress.waiting(None):
            spend(4)
            with progress.waiting(Group.TP):
                spend(8)
    for phase, seconds in ((Phase.UPDATING, 16), (Phase.SNAPSHOTTING, 32)):
        progress.enter(phase)
        spend(seconds)
    progress.begin_step(2)
    progress.show_usage(5, 6, 0.5)
    assert read_usage(memory) == Usage(
        1, TimeParts(compute=20, communication=8, bubble=2, data=1, checkpoint=32), 5, 6, 0.5
    )


def reports(steps, *computed, peak_flops=100):
    usages = (Usage(steps, TimeParts(compute=seconds), 10 * seconds, peak_flops, 0.5, 60) for seconds in computed)
    return [
        RankProgress(1, rank, steps, Phase.COMPUTING, None, 0, False, usage=usage) for rank, usage in enumerate(usages)
    ]


def test_meter_takes_the_mean_over_ranks_and_adds_to_what_earlier_generations_spent():
    meter, workers = Meter(2, flops_per_token=5), tuple(Worker(rank, "a", "cpu:0", 1, rank, 0, 0, 0) for rank in (0, 1))
    status = JobStatus(workers=workers, time_spent=TimeParts(compute=100))
    assert meter.read(status, reports(1, 3), 0) == status, "not all ranks have been heard"
    status = meter.read(meter.read(status, reports(1, 3, 5), 0), reports(3, 7, 9), 1)
    assert (status.step_parts, status.time_spent) == (TimeParts(compute=2), TimeParts(compute=108))
    assert status.workers[0] == dataclasses.replace(
        workers[0], peak_memory_bytes=70, utilisation=0.5, temperature_celsius=60
    )
    assert (status.peak_memory_bytes, meter.mfu(tokens_per_second=10)) == (90, 0.25)
    meter.read(status, reports(4, 9, 9, peak_flops=0), 2)
    assert meter.mfu(10) is None


def test_flops_of_a_token_are_those_that_pytorch_counts():
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.support.specs import TINY

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY), attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 48, dtype=torch.long)).logits.sum().backward()
    # The norms' weights are counted as if they were matrices.
    assert architecture().flops_per_token(48) == pytest.approx(counter.get_total_flops() / 48, rel=0.01)
