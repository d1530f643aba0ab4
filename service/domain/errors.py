"""Why a well-formed request cannot be carried out."""

from everstep.workers.contract.errors import EverstepError


class NotFoundError(EverstepError):
    pass


class WrongStateError(EverstepError):
    pass


class UnavailableError(EverstepError):
    """It may work later."""
