"""Whether a job's `command` may be started again, and on how many devices."""

import dataclasses

from everstep.service.domain.job_state import ScriptHistory
from everstep.service.planner.demand import Demand

ADD_RESUME_COMMAND = (
    "Add resume_command to the spec: `same` if the script finds its own checkpoint, "
    "or else the command that resumes it."
)
RESUME_STARTS_OVER = (
    "Stopped. A resume would run the command from its beginning, which could overwrite its own checkpoints. "
    f"{ADD_RESUME_COMMAND}"
)


def at_kept_size(demand: Demand, history: ScriptHistory) -> Demand:
    """A size that the spec rules out is not kept: the spec's number has the last word."""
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
