"""When a device, and not the job, is to blame."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from everstep.service.health.diagnosis import Cause, Diagnosis

STRIKES = 3
# SIGKILL and SIGTERM come from outside, and SIGABRT from the program.
_HARDWARE_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


@dataclass(frozen=True)
class Strike:
    node_id: str
    device: str
    step: int


def may_be_hardware(fault: Diagnosis) -> bool:
    if fault.rank is None or fault.cause not in (Cause.CRASH, Cause.CORRUPTION):
        return False
    status = fault.evidence.get("exit_status")
    return status is None or -status in _HARDWARE_SIGNALS


def deserves_quarantine(strikes: Sequence[Strike]) -> bool:
    """Of the last strike's device. A bug in the job strikes at one step, or on one device after another."""
    latest = strikes[-STRIKES:]
    devices, steps = {(strike.node_id, strike.device) for strike in latest}, {strike.step for strike in latest}
    return len(devices) == 1 and len(steps) == STRIKES
