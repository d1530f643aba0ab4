"""Saves a step through the real writer and committer, and dies by SIGKILL part of the way."""

import itertools
import os
import signal
import sys
import threading

import numpy as np

from everstep.service.controller.committer import CheckpointCommitter
from everstep.service.controller.journal import Journal, journal_path
from everstep.service.controller.runtime import Runtime
from everstep.service.recovery.cadence import RetentionPolicy
from everstep.workers.agent.checkpoint_writer import CheckpointWriter
from everstep.workers.agent.outbox import Outbox
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import CheckpointFailure
from everstep.workers.contract.snapshots import CheckpointId, ShardId, SnapshotId
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.state.sharding import state_of
from everstep.workers.state.slots import SlotPool
from everstep.workers.state.snapshot import SlotMap, word_sum
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output

LAYOUT = Layout(dp=2)
_FILE_CALLS = {"open", "mkdir", "flush", "fsync", "link", "unlink", "rmdir", "replace", "close"}


def save(config, step, calls_before_death=None, verified_step=0):
    """As a new generation would, on two nodes. Every value of the state is the step."""
    if calls_before_death is not None:
        _die_after(calls_before_death)
    output = Output(config.output)
    generations = Generations(output)
    generation = generations.claim(max((found.step for found in list_checkpoints(output)), default=0))
    journal = Journal(Runtime(output), journal_path(output, "job", generation), generations)
    committer, pool, outbox = (
        CheckpointCommitter(Runtime(output), RetentionPolicy(1), generations, journal),
        SlotPool(1 << 30),
        Outbox(),
    )
    committer.verified_step = verified_step
    writer = CheckpointWriter(config, pool, outbox)
    for rank in range(LAYOUT.devices):
        slot_map = SlotMap(state_of(config.model.architecture, LAYOUT, rank))
        slot = pool.acquire(ShardId(SnapshotId(generation, step), LAYOUT, rank), slot_map.size_bytes)
        checksums = np.frombuffer(slot.shared.memory, np.uint32, len(slot_map.pieces))
        for number, (piece, start) in enumerate(zip(slot_map.pieces, slot_map.starts, strict=True)):
            values = np.frombuffer(slot.shared.memory, np.float32, piece.size, start)
            values[:] = step
            checksums[number] = word_sum(values)
        writer.enqueue(CheckpointId(step, generation), rank, slot, [rank])
        assert writer.wait_for_backlog(rank, 0, 60)
    for told in outbox.peek(0)[1]:
        (committer.add_failure if isinstance(told, CheckpointFailure) else committer.add_part)(told)
    committer.close()
    journal.close()


def _die_after(calls):
    counter = itertools.count()

    def watch(_, event, function):
        if event == "c_return" and function.__name__ in _FILE_CALLS and next(counter) == calls:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    threading.setprofile(watch)
