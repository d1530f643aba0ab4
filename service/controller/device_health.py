"""Quarantines or avoids the devices and nodes that faults name."""

import dataclasses

from everstep.service.controller.generation import Generation
from everstep.service.controller.journal import Journal
from everstep.service.controller.placement import Placement
from everstep.service.controller.rank_swaps import with_suspects_moved
from everstep.service.controller.runtime import Clock
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.service.domain.events import Cause
from everstep.service.health.diagnosis import Diagnosis, Distrust, diagnose_gpu
from everstep.service.health.quarantine import Strike, by_location, deserves_quarantine, strike_for, unexpired
from everstep.service.health.xids import is_hardware
from everstep.workers.contract.gpu_reports import GpuReport


class DeviceHealth:
    def __init__(self, placement: Placement, recorder: StatusRecorder, journal: Journal, clock: Clock) -> None:
        self._placement, self._recorder, self._journal, self._clock = placement, recorder, journal, clock
        self._unread: dict[Strike, int] = {}  # the journal entry of each strike that the service may not have
        self._condemned: dict[tuple[str, str], GpuReport] = {}
        placement.reorder = lambda plan: with_suspects_moved(plan, self._strikes())

    def blame(self, fault: Diagnosis, generation: Generation, noticed_at: float) -> Strike | None:
        """Records a fault, with a strike against its culprit. Returns the strike if it leads to a quarantine."""
        device = generation.device_of(fault.rank)
        strike = self._strike_for(fault, device, generation.plan.layout.devices, generation.number)
        self._recorder.fault(fault, noticed_at, device, strike, generation.number)
        return strike if strike and self._judge(strike, fault) else None

    def blame_host_memory(self, node_id: str, problem: str) -> None:
        """Counts a damaged snapshot against its node. The trainers' own state is sound, so they go on."""
        fault = Diagnosis(Cause.CORRUPTION, problem, None, node_id, None, {"error": problem}, distrust=Distrust.SOURCE)
        strike = self._strike_for(fault, None)
        self._recorder.finding(fault, None, strike)
        if strike:
            self._judge(strike, fault)

    def hear(self, report: GpuReport, generation: Generation | None) -> None:
        if generation:
            generation.hear_of_gpu(report)
        if is_hardware(report):
            self._condemned.setdefault((report.node_id, report.device), report)

    def remove_idle_gpus(self, generation: Generation | None) -> None:
        """Quarantines the GPUs that NVML has condemned and no rank uses, since no diagnosis will name them."""
        for location, report in list(self._condemned.items()):
            if generation is None or generation.rank_on(*location) is None:
                del self._condemned[location]
                if self._placement.may_use(*location):
                    fault = diagnose_gpu(report, None)
                    self._recorder.finding(fault, report.device)
                    self._quarantine(Strike(*location, self._recorder.status.step, Cause.DEVICE), fault)

    def find_stragglers(self, generation: Generation) -> None:
        assert generation.pace
        known = self._placement.slowdowns
        for rank, lag in generation.pace.stragglers().items():
            node_id, device = generation.location_of(rank)
            if (node_id, device) not in known:
                summary = (
                    f"rank {rank} computes for {lag.compute_seconds:.3g} s a step, where others like it take "
                    f"{lag.expected_seconds:.3g} s. The job leaves it, or gives it fewer rows, if it gains by that"
                )
                evidence = {**vars(lag), "slowdown": lag.slowdown}
                self._recorder.finding(Diagnosis(Cause.STRAGGLER, summary, rank, node_id, evidence=evidence), device)
            self._placement.note_slowdown(node_id, device, lag.slowdown)
            self._placement.note_speed(node_id, device, lag.expected_seconds / lag.compute_seconds)
        for location in known:
            if (rank_there := generation.rank_on(*location)) is not None and generation.pace.keeps_up(rank_there):
                self._placement.note_slowdown(*location, 1)
                self._placement.note_speed(*location, 1)

    def note_preemption(self, notice: Diagnosis, generation: Generation) -> None:
        assert notice.node_id
        self._placement.avoid_node(notice.node_id)
        self._recorder.fault(notice, self._clock.time(), generation.device_of(notice.rank))

    def _strike_for(
        self, fault: Diagnosis, device: str | None, world_size: int = 1, generation: int = 0
    ) -> Strike | None:
        recorder, status = self._recorder, self._recorder.status
        strike = strike_for(
            fault, device, status.step, recorder.has_trained, recorder.runs_user_code, status.step_seconds or 0
        )
        return strike and dataclasses.replace(
            strike, world_size=world_size, generation=generation, time=self._clock.time()
        )

    def _judge(self, strike: Strike, fault: Diagnosis) -> bool:
        """Follows the fault's event. Returns True if the strike leads to a quarantine."""
        strikes = [*(other for other in self._strikes() if other != strike), strike]
        self._unread[strike] = self._journal.last_number
        if is_due := deserves_quarantine(strikes):
            self._quarantine(strike, fault, len(by_location(strikes)[strike.location]))
        return is_due

    def _strikes(self) -> list[Strike]:
        """Once the service has read a strike, it has the last word: it knows of drills, retests and uncordons."""
        read = self._journal.handed_over  # first, as the directives that go with it have come before
        self._unread = {strike: entry for strike, entry in self._unread.items() if entry > read}
        return unexpired(dict.fromkeys([*self._placement.directives.strikes, *self._unread]), self._clock.time())

    def _quarantine(self, culprit: Strike, fault: Diagnosis, strikes: int = 1) -> None:
        self._placement.exclude(culprit.node_id, culprit.device, self._journal.last_number + 1)
        self._recorder.quarantined(culprit, fault, strikes)
