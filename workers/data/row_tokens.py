"""How many rows and tokens a run has been given by some step, if nothing were skipped."""

from dataclasses import replace

from everstep.workers.contract.config import Fork
from everstep.workers.contract.data_config import DataConfig
from everstep.workers.data.timetable import Timetable


def rows_until(data: DataConfig, step: int) -> int:
    """Epochs are counted so."""
    return Timetable(replace(data, skip=())).rows_until(step)


def row_tokens_until(data: DataConfig, fork: Fork | None, step: int) -> int:
    """The tokens that count towards `train.tokens`. A fork's parent may have had other rows."""
    if fork is None or fork.row_tokens is None:
        return rows_until(data, step) * data.seq_len
    return fork.row_tokens + (rows_until(data, step) - rows_until(data, fork.step)) * data.seq_len
