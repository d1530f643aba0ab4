"""Errors whose message is meant for the user, and is shown without a traceback."""


class EverstepError(Exception):
    """A failure that the message alone explains."""


class InputError(EverstepError):
    """Bad input. The message names the field, the cause and the fix."""


class DamagedStateError(EverstepError):
    """A checkpoint file or a snapshot does not hold what was written to it."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(where, problem)
        self.where = where
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.where} {self.problem}"


class NonFiniteError(EverstepError):
    """A step's loss or gradient norm is NaN or infinite. Its update was not applied."""


class CorruptionError(EverstepError):
    """A rank's state changed in its device's memory, though no update was made."""
