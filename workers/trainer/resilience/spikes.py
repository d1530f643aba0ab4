"""Finds a step whose loss or gradient norm is far above those before it. All ranks come to the same answer."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.reports import SuspectRow, Trial
from everstep.workers.data.batches import UNTRAINED, Batches
from everstep.workers.data.tokenizer import Tokenizer

# In batches of 256 to 1,024 bytes, clean web text and code reach 6.6 deviations of loss, and 9 times the usual norm.
_FEWEST_STEPS = 20
LEVEL_STEPS = 21
_DEVIATIONS = 8
_LEAST_LOSS_RISE = 0.5
_LEAST_NORM_FACTOR = 20
_DEVIATION_OF_MEDIAN_DIFFERENCE = 1.4826 / math.sqrt(2)
_COLUMNS = {"loss": 0, "grad_norm": 1}
_NAMED_ROWS = 32
_SHOWN_CHARACTERS = 400
_NAMED_DOCUMENTS = 16


@dataclass(frozen=True)
class Excess:
    figure: str
    value: float
    usual: float

    def trial(self, batch: int, then: float, now: float) -> Trial:
        """The weights are to blame if an ordinary batch has risen by at least half as much."""
        if self.figure == "loss":
            is_usual = now - then < (self.value - self.usual) / 2
        else:
            is_usual = now < then * math.sqrt(self.value / self.usual)
        return Trial(batch, then, now, blames_weights=not is_usual)


def find_excess(recent: NDArray[np.float32], loss: float, grad_norm: float) -> Excess | None:
    """`recent` has the loss and the gradient norm of each earlier step, and zeros where there is none."""
    losses, norms = recent[recent[:, 1] > 0].astype(float).T
    if len(losses) < _FEWEST_STEPS or grad_norm == 0:
        return None
    if (usual := _usual_if_exceeded(losses, loss, _LEAST_LOSS_RISE)) is not None:
        return Excess("loss", loss, usual)
    if (usual := _usual_if_exceeded(np.log(norms), math.log(grad_norm), math.log(_LEAST_NORM_FACTOR))) is not None:
        return Excess("grad_norm", grad_norm, math.exp(usual))
    return None


def _usual_if_exceeded(values: NDArray[np.float64], value: float, least_rise: float) -> float | None:
    """By medians, which earlier spikes do not move; and by differences, so that a falling curve is not noise."""
    usual = float(np.median(values[-LEVEL_STEPS:]))
    deviation = _DEVIATION_OF_MEDIAN_DIFFERENCE * float(np.median(np.abs(np.diff(values))))
    return usual if value - usual > max(least_rise, _DEVIATIONS * deviation) else None


class SpikeWatch:
    """What it remembers is part of the state, so no fault or resize changes what it finds."""

    def __init__(self, config: RunConfig, state: Tensor) -> None:
        self.state = state
        self._fresh_starts = {size.first_step for size in config.data.sizes}
        self._fresh_starts |= {mixture.first_step for mixture in config.data.mixtures}

    def check(self, step: int, loss: float, grad_norm: float) -> Excess | None:
        return None if step in self._fresh_starts else find_excess(self.state.cpu().numpy(), loss, grad_norm)

    def ordinary_step(self, step: int, excess: Excess) -> tuple[int, float]:
        """A recent step with a usual value, and that value. It is not one of the last few, which may be memorised."""
        values = self.state[-_FEWEST_STEPS : -_FEWEST_STEPS // 2, _COLUMNS[excess.figure]].cpu().numpy()
        at = int(np.abs(values - excess.usual).argmin())
        return step - _FEWEST_STEPS + at, float(values[at])

    def remember(self, step: int, loss: float, grad_norm: float) -> None:
        self.state[:-1] = self.state[1:] * (step not in self._fresh_starts)
        self.state[-1, 0].fill_(loss)  # a copy from the host would wait for the update
        self.state[-1, 1].fill_(grad_norm)


def suspect_rows(config: RunConfig, batches: Batches, step: int, summed_losses: Tensor) -> tuple[SuspectRow, ...]:
    batch, origins = batches.of_step(step), batches.origins(step)
    losses = summed_losses.cpu().numpy()[: len(batch)]
    if not config.train.objective.is_preference:
        losses = losses / np.maximum(1, (batch.labels != UNTRAINED).sum(axis=1))
    tokenizer = Tokenizer.of_run(config)
    return tuple(
        SuspectRow(
            row,
            float(losses[row]),
            tuple(f"{origin.path} #{origin.document}" for origin in origins[row][:_NAMED_DOCUMENTS]),
            tokenizer.decode(batch.input_ids[row].tolist())[:_SHOWN_CHARACTERS].replace("\0", "\ufffd"),
        )
        for row in np.argsort(-losses)[:_NAMED_ROWS].tolist()
    )
