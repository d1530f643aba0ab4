"""Whether to go on after a fault, and how soon."""

from collections.abc import Sequence
from dataclasses import dataclass

from everstep.service.health.diagnosis import Cause, Diagnosis

MAX_FAULTS_WITHOUT_PROGRESS = 8
_FREE_RESTARTS = 3


@dataclass(frozen=True)
class Restart:
    delay_seconds: float = 0
    with_less_memory: bool = False


@dataclass(frozen=True)
class Fail:
    reason: str


def decide(streak: Sequence[Diagnosis]) -> Restart | Fail:
    """`streak` is the faults since the job last made a new step, the present one last."""
    *earlier, fault = streak
    if fault.cause in (Cause.USER_ERROR, Cause.NON_FINITE):
        first = next((other for other in earlier if (other.cause, other.step) == (fault.cause, fault.step)), None)
        if first and fault.cause is Cause.NON_FINITE:
            return Fail(f"{first.summary}, again when replayed. Lower train.lr, or see `everstep data show`.")
        if first:
            return Fail(f"{first.summary}, twice at step {first.step}.\n{first.evidence.get('traceback', '')}".strip())
    if len(streak) >= MAX_FAULTS_WITHOUT_PROGRESS:
        return Fail(f"{len(streak)} faults came with no step between them. The last, {fault.cause}: {fault.summary}.")
    delay_seconds = 0 if len(streak) <= _FREE_RESTARTS else 2.0 ** (len(streak) - _FREE_RESTARTS - 1)
    return Restart(delay_seconds, with_less_memory=fault.cause is Cause.OUT_OF_MEMORY)
