"""Words the event of an update or a rollback, whether a controller or the service has carried it out."""

from typing import Any

from everstep.service.domain.job_state import Operation
from everstep.service.domain.privacy import public_settings
from everstep.service.spec.fields import shown


def of_update(operation: Operation, at_step: int) -> tuple[str, dict[str, Any]]:
    settings = public_settings(operation.settings or {})
    what = ", ".join(f"{field} to {shown(value)}" for field, value in settings.items())
    message = _sentence(operation, [f"set {what}, from step {at_step} on"] * bool(what))
    return message, {"at_step": at_step, "set": settings, "unskip": operation.unskip, **_origin(operation)}


def of_rollback(operation: Operation, back_to: int) -> tuple[str, dict[str, Any]]:
    without = "".join(f", without batches {first} to {last}" for first, last in operation.skip)
    message = _sentence(operation, [f"rolled the run back to step {back_to}{without}"])
    return message, {"skip": operation.skip, "unskip": operation.unskip, **_origin(operation)}


def _sentence(operation: Operation, deeds: list[str]) -> str:
    taken_back = (f"took back the skip of batches {first} to {last}" for first, last in operation.unskip)
    return f"{operation.user} {', and '.join([*deeds, *taken_back])}."


def _origin(operation: Operation) -> dict[str, str]:
    return {"act": operation.id, "user": operation.user}
