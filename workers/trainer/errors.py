"""Sorts a trainer's exception by what it says about the cause."""

import torch

from everstep.workers.contract.errors import CorruptionError, DamagedStateError, NonFiniteError
from everstep.workers.contract.reports import ErrorKind


def classify(error: BaseException, while_waiting: bool) -> tuple[ErrorKind, str]:
    """The kind, and one line about the error. PyTorch's pipeline wraps errors, so the innermost counts."""
    while error.__cause__:
        error = error.__cause__
    text = str(error).strip()
    summary = f"{type(error).__name__}: {text.splitlines()[0] if text else ''}"[:500]
    if isinstance(error, DamagedStateError):
        return ErrorKind.DAMAGED_STATE, text
    if isinstance(error, CorruptionError):
        return ErrorKind.CORRUPTION, text
    if isinstance(error, NonFiniteError):
        return ErrorKind.NON_FINITE, text
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        return ErrorKind.OUT_OF_MEMORY, summary
    if isinstance(error, torch.AcceleratorError):
        # A failed assertion in a kernel is the program's doing, not the device's.
        return (ErrorKind.EXCEPTION if "device-side assert" in text else ErrorKind.DEVICE), summary
    if isinstance(error, ConnectionError | torch.distributed.DistError) or (
        while_waiting and isinstance(error, RuntimeError)
    ):
        return ErrorKind.COMMUNICATION, summary
    return ErrorKind.EXCEPTION, summary
