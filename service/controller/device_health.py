"""Quarantines or avoids the devices and nodes that faults name."""

from everstep.service.controller.generation import Generation
from everstep.service.controller.journal import Journal
from everstep.service.controller.placement import Placement
from everstep.service.controller.runtime import Clock
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.service.domain.events import Cause
from everstep.service.health.diagnosis import Diagnosis, Distrust, diagnose_gpu
from everstep.service.health.quarantine import Strike, deserves_quarantine, strike_for
from everstep.service.health.xids import is_hardware
from everstep.workers.contract.gpu_reports import GpuReport


class DeviceHealth:
    def __init__(self, placement: Placement, recorder: StatusRecorder, journal: Journal, clock: Clock) -> None:
        self._placement, self._recorder, self._journal, self._clock = placement, recorder, journal, clock
        self._strikes: list[Strike] = []
        self._condemned: dict[tuple[str, str], GpuReport] = {}

    def blame(self, fault: Diagnosis, device: str | None) -> Strike | None:
        """Counts a strike against the fault's culprit. Returns the strike if it leads to a quarantine."""
        if strike := strike_for(fault, device, self._recorder.status.step, self._recorder.has_trained):
            self._strikes.append(strike)
            if deserves_quarantine(self._strikes):
                self._strikes.clear()
                self._quarantine(strike, fault)
                return strike
        return None

    def blame_host_memory(self, node_id: str, problem: str) -> None:
        """Counts a damaged snapshot against its node. The trainers' own state is sound, so they go on."""
        fault = Diagnosis(Cause.CORRUPTION, problem, None, node_id, None, {"error": problem}, distrust=Distrust.SOURCE)
        self._recorder.finding(fault)
        self.blame(fault, None)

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

    def _quarantine(self, culprit: Strike, fault: Diagnosis) -> None:
        self._placement.exclude(culprit.node_id, culprit.device, self._journal.last_number + 1)
        self._recorder.quarantined(culprit, fault)
