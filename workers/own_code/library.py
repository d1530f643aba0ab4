"""For a user's own training loop: register the state, and mark each step.

loop = Loop(model=model, optimizer=optimizer)
for step in loop.steps(1000):
    ...
    loop.report(loss=loss)
"""

import atexit
import contextlib
import dataclasses
import functools
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from everstep.workers.contract.errors import DamagedStateError
from everstep.workers.contract.link import Listening
from everstep.workers.contract.reports import (
    Group,
    LoopLeft,
    Phase,
    RankState,
    StepRecord,
    TrainerFinished,
    TrainersReady,
)
from everstep.workers.contract.snapshots import CheckpointId, SnapshotSource
from everstep.workers.own_code import own_state
from everstep.workers.own_code.attachment import Attachment, attach
from everstep.workers.own_code.breaks import is_left_on_purpose
from everstep.workers.own_code.rank_state import RankStateError, check_supported, digest
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import Shard
from everstep.workers.state.snapshot import SlotMap
from everstep.workers.state.snapshot_sources import snapshot_shards
from everstep.workers.storage.output import Output
from everstep.workers.trainer.agreement import Votes
from everstep.workers.trainer.errors import report_of
from everstep.workers.trainer.resilience.copiers import HostCopier
from everstep.workers.trainer.resilience.snapshotter import Snapshotter
from everstep.workers.trainer.resilience.verification import StateGuard


class Loop:
    """Outside Everstep it only counts, so the script still runs under torchrun."""

    def __init__(self, **state: Any) -> None:
        """Each value is a dict, or has `state_dict` and `load_state_dict`."""
        for name, thing in state.items():
            if not (isinstance(thing, dict) or (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"))):
                raise TypeError(f"{name} has no state_dict and load_state_dict. Put plain values in a dict.")
        self._state = state
        self._reported: dict[str, Any] = {}

    def steps(self, total: int) -> Iterator[int]:
        """From 1 or, after a restart, from the step that follows the state that it has loaded."""
        attachment = attach()
        return (
            _Steps(_Protected(attachment, self._state, self._reported).steps(total))
            if attachment
            else iter(range(1, total + 1))
        )

    def report(self, **values: float | torch.Tensor) -> None:
        """Rank 0's go into this step's record. loss, grad_norm, lr and tokens are also charted."""
        self._reported |= {
            name: value.item() if isinstance(value, torch.Tensor) else value for name, value in values.items()
        }

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For long work within a step, such as an evaluation, which would otherwise be taken for a hang."""
        if attachment := attach():
            attachment.progress.enter(Phase.WORKING)
        yield
        if attachment:
            attachment.progress.enter(Phase.COMPUTING)


def device_of_votes(state: Mapping[str, Any]) -> torch.device:
    """Not by `get_backend`, which says "undefined" for a script that named none, and on GPUs got only NCCL."""
    return torch.device("cpu") if "cpu:" in dist.get_backend_config() else own_state.gpu_of(state)


class _Steps:
    """Each `for` gets a generator of its own. A `break` closes that one, even if a variable or tqdm holds this."""

    def __init__(self, steps: Generator[int, bool | None, None]) -> None:
        self._steps = steps

    def __next__(self) -> int:
        return next(self._steps)

    def __iter__(self) -> Iterator[int]:
        try:
            for step in self._steps:  # noqa: UP028  # `yield from` would close them
                yield step
        except GeneratorExit:
            if is_left_on_purpose(inspect.currentframe()):  # or the step may be half done, on this rank alone
                with contextlib.suppress(StopIteration):
                    self._steps.send(True)
            raise


class _Protected:
    has_begun = False

    def __init__(self, attachment: Attachment, state: Mapping[str, Any], reported: dict[str, Any]) -> None:
        if _Protected.has_begun:
            raise RuntimeError("a job has one loop of steps. Count epochs and stages within it.")
        _Protected.has_begun = True
        self._attachment, self._state, self._reported = attachment, state, reported
        self._launch, self._rank = attachment.setup.launch, attachment.setup.assignment.rank
        if self._launch.layout.devices > 1 and not dist.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group before Loop.steps.")
        check_supported(state)
        self._pid, self._has_notice, self._open_step = os.getpid(), False, 0
        self._flattened = functools.cache(self._flatten)
        self._rank_state: tuple[str, ...] | None = None  # as the controller knows it
        self._device_of_votes = functools.cache(lambda: device_of_votes(state))
        self._snapshotter = Snapshotter(
            self._launch, self._rank, attachment.link, HostCopier(), lambda: SlotMap(self._flattened().holdings, True)
        )

    def steps(self, total: int) -> Generator[int, bool | None, None]:
        """It is sent True when the script leaves a step by `break`."""
        progress = self._attachment.progress
        atexit.register(self._tell_of_open_step)
        with contextlib.ExitStack() as listening:
            listening.enter_context(self._listening())
            self._check_names()
            self._load()
            for step in range(self._launch.resume_step + 1, total + 1):
                began, progress.step, self._open_step = time.monotonic(), step, step
                progress.enter(Phase.COMPUTING)
                is_left = bool((yield step))
                record = self._finish(step, time.monotonic() - began, is_left or step == total, is_left)
                if is_left:
                    listening.close()
                    while (yield step):
                        pass
                    # Another `for` takes the steps up, so that one was not the last.
                    listening.enter_context(self._listening())
                    self._snapshotter.go_on_after_final(step)
                    if record:
                        self._attachment.link.send(record)

    def _tell_of_open_step(self) -> None:
        if self._open_step and self._rank == 0 and os.getpid() == self._pid:
            print(
                f"Everstep has not saved step {self._open_step}, as it could not tell that the step was done. Leave "
                "the loop by `break` or `return`, and keep no `enumerate` or `zip` of the steps in a variable.",
                file=sys.stderr,
            )

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        link, progress = self._attachment.link, self._attachment.progress
        link.send(Listening(True))
        takes_notice = threading.current_thread() is threading.main_thread()
        earlier_handler = signal.signal(signal.SIGTERM, self._note_notice) if takes_notice else None
        try:
            yield
        finally:
            progress.enter(Phase.WORKING)
            link.send(Listening(False))
            if takes_notice:
                signal.signal(signal.SIGTERM, earlier_handler or signal.SIG_DFL)

    def _note_notice(self, *_: object) -> None:
        if os.getpid() != self._pid:  # a fork of the user's, such as a loader's worker
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        self._has_notice = True

    def _check_names(self) -> None:
        if self._launch.layout.devices > 1 and any(self._compare([digest(sorted(self._state))])):
            raise TypeError(f"every rank must give Loop the same names, and rank {self._rank} has {[*self._state]}.")

    def _flatten(self) -> own_state.Flattened:
        """All ranks come here together, since their votes decide when a snapshot is taken."""
        ranks = self._launch.layout.devices
        flattened = own_state.flatten(self._state, self._rank, ranks, self._compare)
        # A value that has differed once may do so again, and the job's size must not go to and fro with it.
        names = tuple(sorted({*(self._rank_state or ()), *flattened.rank_state}))
        if self._rank == 0 and names != self._rank_state:
            self._attachment.link.send(RankState(self._launch.generation, names, ranks if names else 0))
        self._rank_state = names
        return flattened

    def _compare(self, digests: Sequence[int]) -> list[bool]:
        own = torch.tensor(digests, dtype=torch.int64, device=self._device_of_votes())
        extremes = torch.stack([own, -own])
        with self._attachment.progress.waiting(Group.WORLD):
            dist.all_reduce(extremes, dist.ReduceOp.MAX)
            return [highest != -lowest for highest, lowest in zip(*extremes.tolist(), strict=True)]

    def _load(self) -> None:
        link, launch = self._attachment.link, self._launch
        if launch.source is None:
            return
        self._attachment.progress.enter(Phase.LOADING)
        try:
            own_state.load(self._state, self._open_shards, self._rank, launch.layout.devices, self._compare)
        except RankStateError as error:  # the controller goes back to that size, or stops the job
            link.send(RankState(launch.generation, error.names, error.ranks))
            link.wait_for_the_end()
        except DamagedStateError as error:  # so that an older state is tried
            link.send(report_of(error, launch.generation, self._rank, 0, False))
            link.wait_for_the_end()
        self._agree(Votes())
        if self._rank == 0:
            link.send(TrainersReady(launch.generation, time.time()))

    def _open_shards(self, wanted: Mapping[str, Piece]) -> Iterable[Shard]:
        source, setup = self._launch.source, self._attachment.setup
        if isinstance(source, SnapshotSource):
            return snapshot_shards(None, source, self._rank, setup.in_memory.shards, setup.in_memory.secret)
        assert isinstance(source, CheckpointId)
        return CheckpointFiles(Output(self._launch.config.output), source).shards([self._rank, 0], wanted)

    def _finish(self, step: int, seconds: float, is_last: bool, is_left: bool) -> StepRecord | None:
        link, progress, self._open_step = self._attachment.link, self._attachment.progress, 0
        if self._has_notice:
            link.send(Listening(True, has_notice=True))
        votes = self._agree(self._snapshotter.vote())
        if record := self._attachment.record_of(step, seconds, self._reported) if self._rank == 0 else None:
            link.send(LoopLeft(self._launch.generation, record) if is_left else record)
        self._reported.clear()
        progress.enter(Phase.SNAPSHOTTING)
        guard = StateGuard(lambda: self._flattened().tensors, (), verifies=False)
        self._snapshotter.after_step(step, guard, votes, final=votes.stop or is_last)
        self._flattened.cache_clear()
        if votes.stop:
            progress.enter(Phase.FINISHED)
            link.send(TrainerFinished(self._launch.generation, self._rank))
            link.wait_for_the_end()
        return record

    def _agree(self, votes: Votes) -> Votes:
        if not dist.is_initialized():
            return votes
        tallies = torch.tensor(dataclasses.astuple(votes), dtype=torch.int32, device=self._device_of_votes())
        with self._attachment.progress.waiting(Group.WORLD):
            dist.all_reduce(tallies)
            return Votes(*map(bool, tallies.tolist()))
