"""Whether to go on after a fault, and how soon."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from everstep.service.domain.events import Cause
from everstep.service.health.diagnosis import Diagnosis

MAX_FAULTS_WITHOUT_PROGRESS = 8
_FREE_RESTARTS = 3
_BUGS = (Cause.USER_ERROR, Cause.CRASH, Cause.HANG, Cause.OUT_OF_MEMORY)


@dataclass(frozen=True)
class Restart:
    delay_seconds: float = 0
    with_less_memory: bool = False
    without_the_batch: bool = False


@dataclass(frozen=True)
class Fail:
    reason: str


def decide(streak: Sequence[Diagnosis], skips_non_finite: bool = False) -> Restart | Fail:
    """`streak` is the faults since the job last made a new step, the present one last."""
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
    """For code that marks no steps, so that nothing else shows whether it gets any further."""

    def kind(fault: Diagnosis) -> object:
        return fault.cause, fault.evidence.get("exit_status"), fault.evidence.get("error", "").partition(":")[0]

    is_killed = one.cause is Cause.CRASH and one.evidence.get("exit_status") == -signal.SIGKILL
    return kind(one) == kind(other) and one.cause in _BUGS and not is_killed


def _may_be_the_jobs(fault: Diagnosis) -> bool:
    return fault.cause is Cause.USER_ERROR or (fault.cause is Cause.NON_FINITE and fault.evidence.get("repeats", True))
