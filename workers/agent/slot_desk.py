"""Hands slots to one generation's trainers, and passes each sealed one on to storage and to the peer."""

import dataclasses
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from everstep.workers.agent.checkpoint_writer import CheckpointWriter
from everstep.workers.agent.outbox import Outbox
from everstep.workers.agent.trainer_process import TrainerProcess
from everstep.workers.contract.link import Signal, SlotFilled, SlotGrant, SlotRequest
from everstep.workers.contract.reports import CheckpointFailure
from everstep.workers.contract.snapshots import CheckpointId, Retention
from everstep.workers.processes.linux import available_memory_bytes
from everstep.workers.state.slots import Slot, SlotPool
from everstep.workers.state.transfer import TransferClient

_MAX_QUEUED_CHECKPOINTS = 4
# How long training waits for slow storage before it goes on without that checkpoint.
_CHECKPOINT_PATIENCE_SECONDS = 1.0
# How long the last snapshot waits for the slot of a checkpoint, on a node with no memory for another.
# A milestone waits as long for its turn to be written.
_FINAL_PATIENCE_SECONDS = 45.0


class SlotDesk:
    def __init__(
        self,
        pool: SlotPool,
        writer: CheckpointWriter,
        outbox: Outbox,
        peer: TransferClient | None,
        node_ranks: Sequence[int],
        replicated_ranks: Collection[int],
    ) -> None:
        self._replicated_ranks = replicated_ranks
        self._pool = pool
        self._writer = writer
        self._outbox = outbox
        self._peer = peer
        self._node_ranks = node_ranks
        self._filling: dict[int, tuple[SlotRequest, Slot]] = {}
        self._copier = ThreadPoolExecutor(1, "peer copy")

    def serve(self, trainer: TrainerProcess, message: SlotRequest | SlotFilled | None) -> None:
        if isinstance(message, SlotRequest):
            trainer.send(self._grant(message))
        elif filling := self._filling.pop(trainer.assignment.rank, None):
            request, slot = filling
            if message is not None:
                self._pool.seal(slot)
                self._pass_on(trainer, request)
            self._pool.release(slot)

    def close(self) -> None:
        """Copies that are under way still finish."""
        if self._peer:
            self._copier.submit(self._peer.close)
        self._copier.shutdown(wait=False)

    def _grant(self, request: SlotRequest) -> SlotGrant:
        self._pool.retain(request.retention)
        slot = self._pool.acquire(request.shard, request.size_bytes)
        if request.final and not slot:
            has_room = available_memory_bytes() >= 2 * request.size_bytes * len(self._node_ranks)
            # Otherwise the job repeats some steps, which costs less than a node that runs out of memory.
            if has_room or self._writer.wait_for_backlog(request.shard.rank, 0, _FINAL_PATIENCE_SECONDS):
                slot = self._pool.acquire(request.shard, request.size_bytes, force=True)
        if request.for_checkpoint:
            # Short of memory, one checkpoint at a time may go beyond the budget.
            backlog = _MAX_QUEUED_CHECKPOINTS - 1 if slot else 0
            patience = _FINAL_PATIENCE_SECONDS if request.final and slot else _CHECKPOINT_PATIENCE_SECONDS
            if self._writer.wait_for_backlog(request.shard.rank, backlog, patience):
                slot = slot or self._pool.acquire(request.shard, request.size_bytes, force=True)
            else:
                self._outbox.put(CheckpointFailure(_checkpoint(request), "earlier checkpoints are still being written"))
                request = dataclasses.replace(request, for_checkpoint=False)
        if slot is None:
            return SlotGrant(0, None)
        self._filling[request.shard.rank] = request, slot
        return SlotGrant(slot.number, slot.shared.path)

    def _pass_on(self, trainer: TrainerProcess, request: SlotRequest) -> None:
        if request.for_checkpoint and (slot := self._pool.lease(request.shard)):
            self._writer.enqueue(_checkpoint(request), request.shard.rank, slot, self._node_ranks)
        if request.for_peer and request.shard.rank in self._replicated_ranks:
            trainer.send(Signal.COPY_LANDED)
        elif request.for_peer and self._peer and (slot := self._pool.lease(request.shard)):
            self._copier.submit(self._copy, self._peer, trainer, slot, request.retention)

    def _copy(self, peer: TransferClient, trainer: TrainerProcess, leased: Slot, retention: Retention) -> None:
        try:
            peer.store(leased, retention)
            outcome = Signal.COPY_LANDED
        except ConnectionError:
            outcome = Signal.COPY_FAILED
        self._pool.release(leased)
        trainer.send(outcome)


def _checkpoint(request: SlotRequest) -> CheckpointId:
    return CheckpointId(request.shard.snapshot.step, request.shard.snapshot.generation)
