"""Takes snapshots, and works out with the other ranks which ones the agents must keep.

The votes in each step's all-reduce tell every rank which snapshot is complete on all nodes, and which has reached
all peers. So no controller is on the path of a step.
"""

import collections
import mmap
import time
from collections.abc import Callable

from everstep.workers.contract.launch import Launch
from everstep.workers.contract.link import Signal, SlotFilled, SlotRequest
from everstep.workers.contract.snapshots import Retention, ShardId, SnapshotId, SnapshotSource
from everstep.workers.state.slots import map_shared
from everstep.workers.state.snapshot import SlotMap
from everstep.workers.trainer.agent_link import Link
from everstep.workers.trainer.agreement import Votes
from everstep.workers.trainer.resilience.copiers import Copier
from everstep.workers.trainer.resilience.verification import StateGuard

# Snapshots may take this share of the time, counting a shorter step as one second.
OVERHEAD_BUDGET = 0.025
_COST_SAMPLES = 5


class Snapshotter:
    def __init__(self, launch: Launch, rank: int, link: Link, copier: Copier, slot_map: Callable[[], SlotMap]) -> None:
        self.launch = launch
        self._rank = rank
        self._link = link
        self._copier = copier
        self._slot_map = slot_map
        self._slots: dict[int, mmap.mmap] = {}
        self._complete = launch.source.snapshot if isinstance(launch.source, SnapshotSource) else None
        self._copied = launch.last_copied
        self._verified = launch.last_verified
        self._latest_is_verified = self._owes_checkpoint = False
        self._latest: SnapshotId | None = None
        self._milestone: SnapshotId | None = None  # kept until it is committed
        self._copying: SnapshotId | None = None
        self._filling = self._latest_missing = self._copy_pending = self._copy_failed = False
        self._costs: collections.deque[float] = collections.deque(maxlen=_COST_SAMPLES)
        self._taken_at = time.monotonic()

    def follow(self, launch: Launch) -> None:
        if launch.protection.keeps_verified != self.launch.protection.keeps_verified:
            # With no replays, every step has counted as verified.
            self._latest_is_verified = launch.protection.keeps_verified
            self._verified = self._complete if self._latest_is_verified else None
        self.launch = launch

    def settle(self) -> None:
        """Seals the slot that is being filled. The state may change only after this."""
        if self._filling:
            began = time.monotonic()
            self._copier.wait()
            self._link.send(SlotFilled())
            self._filling = False
            self._costs[-1] += time.monotonic() - began

    def vote(self) -> Votes:
        self.settle()
        if self._link.take_signal(Signal.COPY_FAILED):
            self._copy_pending, self._copy_failed = False, True
        if self._link.take_signal(Signal.COPY_LANDED):
            self._copy_pending = False
        if self._milestone and self._link.take_signal(Signal.MILESTONE_SAVED):
            self._milestone = None
        allowance = OVERHEAD_BUDGET * max(1.0, time.monotonic() - self._taken_at)
        return Votes(
            stop=self._link.take_signal(Signal.STOP),
            checkpoint=self._link.take_signal(Signal.CHECKPOINT),
            snapshot_missing=self._latest_missing,
            # The least of several: the first use of a slot pays for its pages.
            snapshot_too_soon=len(self._costs) == _COST_SAMPLES and min(self._costs) > allowance,
            copy_pending=self._copy_pending,
            copy_failed=self._copy_failed,
        )

    def wait_for_milestone(self) -> bool:
        """Waits for the commit of the last one, so that only one is ever kept. Returns False if that has failed."""
        if (
            self._milestone
            and self._link.wait_for(Signal.MILESTONE_SAVED, Signal.MILESTONE_FAILED) is Signal.MILESTONE_FAILED
        ):
            return False
        self._milestone = None
        return True

    def after_step(
        self,
        step: int,
        guard: StateGuard,
        votes: Votes,
        final: bool,
        is_replayed: bool = False,
        is_milestone: bool = False,
    ) -> None:
        self._count(votes)
        if is_milestone and not final:
            self._milestone = SnapshotId(self.launch.generation, step)
        protection = self.launch.protection
        every = protection.checkpoint_every_steps
        is_held_back = protection.waits_for_copies and self._copying is not None
        is_asked, self._owes_checkpoint = votes.checkpoint or self._owes_checkpoint, False
        if is_asked and (is_held_back or final):
            is_asked, self._owes_checkpoint = False, True
        # The controller saves a generation's final state itself.
        for_checkpoint = not final and (is_asked or is_milestone or (every is not None and step % every == 0))
        self._latest_is_verified = is_replayed and protection.keeps_verified
        if (
            final
            or for_checkpoint
            or self._latest_is_verified
            or (protection.snapshots and not (votes.snapshot_too_soon or is_held_back))
        ):
            self._take(SnapshotId(self.launch.generation, step), guard, for_checkpoint, final)
        if final:
            self.settle()

    def go_on_after_final(self, step: int) -> None:
        """A final snapshot is written to no checkpoint, so the next step makes up for one that was due."""
        every = self.launch.protection.checkpoint_every_steps
        self._owes_checkpoint |= every is not None and step % every == 0

    def before_stop(self, step: int, guard: StateGuard, votes: Votes) -> None:
        """For a generation that ends without the update that would follow `step`."""
        self._count(votes)
        if step > self.launch.resume_step and not (self._complete and self._complete.step == step):
            self._take(SnapshotId(self.launch.generation, step), guard, for_checkpoint=False, final=True)
            self.settle()

    def repeat_step(self, votes: Votes) -> None:
        """For a step that is run again with another batch, and has another vote."""
        self._count(votes)
        self._owes_checkpoint |= votes.checkpoint

    def _count(self, votes: Votes) -> None:
        if self._latest and not votes.snapshot_missing:
            self._complete = self._latest if self.launch.protection.snapshots else None
            self._verified = self._latest if self._latest_is_verified else self._verified
        if self._copying and not votes.copy_pending:
            # With room for one, a whole snapshot is kept in place of an older one that has a copy.
            older = (
                None if self.launch.protection.waits_for_copies and self._complete == self._copying else self._copied
            )
            self._copied = older if votes.copy_failed else self._copying
            self._copying = None
        self._latest = None

    def _take(self, snapshot: SnapshotId, guard: StateGuard, for_checkpoint: bool, final: bool) -> None:
        for_peer = self.launch.protection.peer_copies and self._copying is None and not final
        kept = tuple(filter(None, (self._copying, self._copied, self._complete, self._verified)))
        if self.launch.protection.waits_for_copies:  # there is room for only one beside the new one
            kept = kept[:1]
            self._copied, self._complete = (one if one in kept else None for one in (self._copied, self._complete))
        retention = Retention(snapshot, (*kept, self._milestone) if self._milestone else kept)
        shard, began = ShardId(snapshot, self.launch.layout, self._rank), time.monotonic()
        slot_map = self._slot_map()
        mapping_seconds = time.monotonic() - began
        grant = self._link.request_slot(
            SlotRequest(
                shard, slot_map.size_bytes, retention, for_checkpoint, for_peer, final or snapshot == self._milestone
            )
        )
        self._latest, self._latest_missing = snapshot, grant.path is None
        if for_peer:
            self._copying, self._copy_pending, self._copy_failed = snapshot, grant.path is not None, grant.path is None
        if grant.path is None:
            return
        began = time.monotonic() - mapping_seconds
        if grant.number not in self._slots:
            self._slots[grant.number] = map_shared(grant.path)
        slot = self._slots[grant.number]
        slot[: len(slot_map.description)] = slot_map.description
        is_whole = self._copier.start(guard.state(), guard.checksums, slot, slot_map)
        self._filling, self._taken_at = True, time.monotonic()
        self._costs.append(self._taken_at - began)
        if is_whole:
            self.settle()
