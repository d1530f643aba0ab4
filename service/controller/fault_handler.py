"""Handles a diagnosed fault: sets doubtful state aside, blames the culprit, and applies the restart policy."""

from everstep.service.controller.device_health import DeviceHealth
from everstep.service.controller.generation import Generation
from everstep.service.controller.placement import Placement
from everstep.service.controller.runtime import Clock
from everstep.service.controller.source_selector import SourceSelector
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.service.domain.events import Cause
from everstep.service.health.diagnosis import Diagnosis, Distrust
from everstep.service.health.limits import Absences
from everstep.service.planner.search import Plan
from everstep.service.recovery.policy import Fail, decide, may_be_same_bug
from everstep.service.scheduler.allocation import Devices
from everstep.workers.contract.launch import PROBATION_STEPS
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.snapshots import CheckpointId

_SILENT_CAUSES = (Cause.CORRUPTION, Cause.NON_FINITE)
_CALM_SECONDS = 600  # for code that marks no steps, running this long counts as progress
_ANY_NODE = ""  # a machine that comes and goes may have a new id each time


class FaultHandler:
    def __init__(
        self,
        sources: SourceSelector,
        placement: Placement,
        device_health: DeviceHealth,
        recorder: StatusRecorder,
        clock: Clock,
        skips_non_finite: bool,
    ) -> None:
        self._sources, self._placement, self._device_health = sources, placement, device_health
        self._recorder, self._clock = recorder, clock
        self.skips_non_finite = skips_non_finite
        self._streak: list[Diagnosis] = []
        self._node_losses = Absences()
        self.trained_on: Devices = frozenset()
        self.failure: str | None = None
        self.restart_at = 0.0
        self._suspects_a_device = False  # the last fault was wrong arithmetic
        self._proven_layouts: set[Layout] = set()

    @property
    def may_grow(self) -> bool:
        return self._node_losses.may_return(_ANY_NODE, self._clock.monotonic())

    def replays_until_step(self, plan: Plan, resume_step: int) -> int:
        """On GPUs a replay has other kernels, which may not exist or not fit. A new layout's first step shows that."""
        if self._suspects_a_device:
            return resume_step + PROBATION_STEPS
        return resume_step + 1 if plan.nodes[0].gpu_memory_bytes and plan.layout not in self._proven_layouts else 0

    def note_progress(self, generation: Generation | None) -> None:
        self._streak.clear()
        if generation:
            self._proven_layouts.add(generation.plan.layout)

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason

    def handle(self, fault: Diagnosis, generation: Generation, noticed_at: float) -> None:
        self._suspects_a_device = (fault.cause, fault.distrust) == (Cause.CORRUPTION, Distrust.UNVERIFIED)
        state = generation.source.state
        if fault.distrust is Distrust.SOURCE and state:
            self._sources.distrust(state, fault.summary)
            if isinstance(state, CheckpointId):  # it has an event of its own, and costs no restart
                return
        # A newcomer that fails its first test has touched nothing.
        is_newcomer = fault.cause is Cause.DEVICE and self.trained_on.isdisjoint(generation.saw_wrong_results)
        if fault.distrust is Distrust.UNVERIFIED and not is_newcomer:
            self._sources.distrust_unverified()
        if fault.cause in (Cause.NODE_LOST, Cause.NETWORK):
            self._node_losses.note(_ANY_NODE, self._clock.monotonic())
        culprit = self._device_health.blame(fault, generation, noticed_at)
        if culprit and culprit.device and fault.distrust is Distrust.NONE and fault.cause in _SILENT_CAUSES:
            self._sources.distrust_unverified()  # not all that it did wrong need have been seen
        if fault.cause is Cause.NODE_LOST and fault.node_id in self._placement.under_notice:
            return
        if generation.step > generation.source.step:  # lost nodes do not add up while steps are repeated
            self._streak = [earlier for earlier in self._streak if earlier.cause is not Cause.NODE_LOST]
        if (
            generation.runs_own_code
            and not generation.step
            and self._clock.monotonic() - generation.launched_at > _CALM_SECONDS
        ):
            self._streak = [earlier for earlier in self._streak if may_be_same_bug(earlier, fault)]
        self._streak.append(fault)
        decision = decide(self._streak, self.skips_non_finite)
        if isinstance(decision, Fail):
            self.fail(decision.reason)
            return
        self.restart_at = self._clock.monotonic() + decision.delay_seconds
        if decision.with_less_memory:
            self._placement.use_less_memory_than(generation.plan)
        if decision.without_the_batch and fault.step:
            self._sources.skip_batch(fault.step)
