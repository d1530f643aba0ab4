"""What follows a GPU's own time, with a stand-in for the events of its stream."""

import mmap
from dataclasses import dataclass

import pytest
import torch

from everstep.workers.contract.reports import Group, Phase
from everstep.workers.processes.progress import SIZE_BYTES, Progress, read_progress
from everstep.workers.trainer.telemetry.device_time import DeviceClock, DeviceFollower


class Stream:
    def __init__(self):
        self.queued = self.done = self.milliseconds = 0

    def mark(self):
        self.queued += 1
        return Event(self, self.queued, self.milliseconds)

    def work(self, milliseconds):
        self.milliseconds += milliseconds


@dataclass
class Event:
    stream: Stream
    number: int
    milliseconds: float

    def query(self):
        return self.number <= self.stream.done

    def elapsed_time(self, end):
        return end.milliseconds - self.milliseconds


@pytest.mark.parametrize(("events_done", "shown"), [(1, None), (2, Group.TP), (3, None), (4, Group.WORLD)])
def test_rank_is_shown_where_its_device_is_though_its_host_has_run_ahead(events_done, shown):
    memory, stream = mmap.mmap(-1, SIZE_BYTES), Stream()
    progress = Progress(memory)
    follower = DeviceFollower(progress, stream.mark)
    progress.begin_step(7)
    with progress.waiting(Group.TP):
        pass
    with progress.waiting(Group.WORLD):
        stream.done = events_done
        follower.catch_up()
        reading = read_progress(memory)
        assert (reading.step, reading.phase, reading.waiting_for) == (7, Phase.READING, shown)
        follower.catch_up()
        assert read_progress(memory) == reading, "a device that does not move shows no progress"


def test_device_clock_counts_compute_and_no_wait():
    layers, stream = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Identity()) for _ in range(2))), Stream()
    for layer in layers:
        layer[0].register_forward_hook(lambda *_: stream.work(3))
        layer.register_forward_pre_hook(lambda *_: stream.work(1000))  # where TP waits
        layer.register_forward_hook(lambda *_: stream.work(1000))
    clock = DeviceClock(layers, 0.25, stream.mark)
    layers(torch.zeros(1))
    assert clock.take_seconds() == pytest.approx(2 * 0.003 * 3 / 0.25)
    assert clock.take_seconds() == 0
