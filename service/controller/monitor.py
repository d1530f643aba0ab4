"""Gathers what a diagnosis needs, and the evidence that goes with it."""

import dataclasses
from collections.abc import Collection

from everstep.service.controller.fleet import Fleet
from everstep.service.controller.generation import Generation
from everstep.service.health.diagnosis import Cause, Diagnosis, diagnose
from everstep.service.health.limits import learn_limits
from everstep.service.health.quarantine import Strike, deserves_quarantine, may_be_hardware

_MAX_STACKS = 64
_POLL_SECONDS = 1  # an answer that comes sooner than this after an error may have been sent before it


class Monitor:
    def __init__(self, fleet: Fleet, hang_timeout_seconds: float | None) -> None:
        self._fleet = fleet
        self._hang_timeout_seconds = hang_timeout_seconds
        self._slowest_start_seconds: float | None = None
        self._strikes: list[Strike] = []

    def diagnose(self, generation: Generation) -> Diagnosis | None:
        self._note_start(generation.start_seconds)
        first_step = generation.source.step + 1
        limits = learn_limits(
            self._hang_timeout_seconds, first_step, generation.step_seconds, self._slowest_start_seconds
        )
        all_heard = self._fleet.heard_since(generation.node_ids, (generation.first_error_at or 0) + _POLL_SECONDS)
        return diagnose(generation.signals(self._fleet.progress(generation.number), all_heard), limits)

    def investigate(self, generation: Generation, diagnosis: Diagnosis) -> Diagnosis:
        """Call it while the trainers are still there."""
        if diagnosis.cause not in (Cause.HANG, Cause.NETWORK):
            return diagnosis
        # It may only have been slow, so the next start gets longer.
        if generation.start_seconds is None and self._slowest_start_seconds:
            self._note_start(diagnosis.unnoticed_seconds / 2)
        answers = self._fleet.call("stacks", dict.fromkeys(generation.node_ids, ()))
        stacks = {rank: stack for by_rank in answers.values() for rank, stack in by_rank.items()}
        ranks = sorted(stacks, key=lambda rank: (rank != diagnosis.rank, rank))[:_MAX_STACKS]
        evidence = {**diagnosis.evidence, "stacks": {str(rank): stacks[rank] for rank in ranks}}
        return dataclasses.replace(diagnosis, evidence=evidence)

    def preemption(self, generation: Generation, preempted: Collection[str]) -> Diagnosis | None:
        node_id = next((node_id for node_id in generation.node_ids if node_id in preempted), None)
        if node_id is None:
            return None
        return Diagnosis(Cause.PREEMPTED, f"Ray is taking node {node_id[:8]} away", node_id=node_id)

    def bad_device(self, generation: Generation, fault: Diagnosis) -> Strike | None:
        """Counts the fault against its device, and gives that device once it must go."""
        device = generation.device_of(fault.rank)
        if not (fault.node_id and device and may_be_hardware(fault)):
            return None
        self._strikes.append(Strike(fault.node_id, device, generation.step))
        if not deserves_quarantine(self._strikes):
            return None
        culprit, self._strikes = self._strikes[-1], []
        return culprit

    def _note_start(self, seconds: float | None) -> None:
        if seconds:
            self._slowest_start_seconds = max(seconds, self._slowest_start_seconds or 0)
