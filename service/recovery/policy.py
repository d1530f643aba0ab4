"""Decides whether a job restarts after a fault and how soon, and whether its `command` may run again."""

import dataclasses
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from everstep.service.domain.events import Cause
from everstep.service.domain.job_state import ScriptHistory
from everstep.service.health.diagnosis import Diagnosis
from everstep.service.planner.demand import Demand

MAX_FAULTS_WITHOUT_PROGRESS = 8
_FREE_RESTARTS = 3
_BUGS = (Cause.USER_ERROR, Cause.CRASH, Cause.HANG, Cause.OUT_OF_MEMORY)
ADD_RESUME_COMMAND = (
    "Add resume_command to the spec: `same` if the script finds its own checkpoint, "
    "or else the command that resumes it."
)
RESUME_STARTS_OVER = (
    "Stopped. A resume would run the command from its beginning, which could overwrite its own checkpoints. "
    f"{ADD_RESUME_COMMAND}"
)


@dataclass(frozen=True)
class Restart:
    delay_seconds: float = 0
    with_less_memory: bool = False
    without_the_batch: bool = False


@dataclass(frozen=True)
class Fail:
    reason: str


def decide(streak: Sequence[Diagnosis], skips_non_finite: bool = False) -> Restart | Fail:
    """Decides on the last fault of `streak`, which holds the faults since the job last ran a new step."""
    *earlier, fault = streak
    # The restart between the two has tested every device, so the second is the job's own.
    alike = (other for other in earlier if (other.cause, other.step) == (fault.cause, fault.step))
    first = next(filter(_may_be_the_jobs, alike), None) if _may_be_the_jobs(fault) else None
    if first and fault.cause is Cause.USER_ERROR:
        return Fail(f"{first.summary}, twice at step {first.step}.\n{first.evidence.get('traceback', '')}".strip())
    if first and not skips_non_finite:
        advice = "Lower train.lr, see `everstep data show`, or set health.on_non_finite to skip."
        return Fail(f"{first.summary}, again when replayed. {advice}")
    if len(streak) >= MAX_FAULTS_WITHOUT_PROGRESS:
        return Fail(f"{len(streak)} faults came with no step between them. The last, {fault.cause}: {fault.summary}.")
    delay_seconds = 0 if len(streak) <= _FREE_RESTARTS else 2.0 ** (len(streak) - _FREE_RESTARTS - 1)
    return Restart(delay_seconds, fault.cause is Cause.OUT_OF_MEMORY, without_the_batch=first is not None)


def may_be_same_bug(one: Diagnosis, other: Diagnosis) -> bool:
    """Compares two faults of code that marks no steps, where nothing else shows whether it gets any further."""

    def kind(fault: Diagnosis) -> object:
        return fault.cause, fault.evidence.get("exit_status"), fault.evidence.get("error", "").partition(":")[0]

    is_killed = one.cause is Cause.CRASH and one.evidence.get("exit_status") == -signal.SIGKILL
    return kind(one) == kind(other) and one.cause in _BUGS and not is_killed


def _may_be_the_jobs(fault: Diagnosis) -> bool:
    return fault.cause is Cause.USER_ERROR or (fault.cause is Cause.NON_FINITE and fault.evidence.get("repeats", True))


def at_kept_size(demand: Demand, history: ScriptHistory) -> Demand:
    """Fixes the demand at the size that a script must keep, unless the spec rules that size out."""
    size = history.rank_state_devices or (history.devices if demand.keeps_size else 0)
    return dataclasses.replace(demand, min_devices=size, max_devices=size) if _allows(demand, size) else demand


def why_state_cannot_follow(demand: Demand, history: ScriptHistory) -> str | None:
    if not history.rank_state or _allows(demand, history.rank_state_devices):
        return None
    ranks = history.rank_state_devices
    return (
        f"Loop holds {' and '.join(history.rank_state)} for each rank, so the saved state cannot follow a change in "
        f"the number of ranks. Set resources.devices to {ranks}, and resume the job."
    )


def why_not_restarted(cause: str, traceback: str = "") -> str:
    return (
        f"{cause} The command is not started again, as it could overwrite its own checkpoints. "
        f"{ADD_RESUME_COMMAND} Then submit the spec again.\n{traceback}"
    ).strip()


def _allows(demand: Demand, size: int) -> bool:
    return demand.min_devices <= size <= (demand.max_devices or size)
