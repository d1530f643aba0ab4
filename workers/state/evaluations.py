"""What a run's evaluations add up to. It is a piece of the state, so it follows every fault, resize and rollback."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from everstep.workers.contract.config import EarlyStopping, TrainConfig
from everstep.workers.contract.errors import DamagedStateError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.state.sharding import EVALUATIONS
from everstep.workers.storage.json_lines import read_lines
from everstep.workers.storage.output import Output

_EXACT_IN_FP32 = 1 << 24


@dataclass(frozen=True)
class EvalHistory:
    best_step: int = 0  # 0 before the first finite loss
    best_loss: float = 0
    # For early stopping: the last loss that counted as an improvement, and the evaluations from that one on.
    loss_to_beat: float = 0
    evaluations: int = 0

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "EvalHistory":
        high, low, best_loss, loss_to_beat, evaluations = values
        return cls(int(high) * _EXACT_IN_FP32 + int(low), best_loss, loss_to_beat, int(evaluations))

    def values(self) -> list[float]:
        return [*divmod(self.best_step, _EXACT_IN_FP32), self.best_loss, self.loss_to_beat, self.evaluations]

    def with_candidate(self, step: int, loss: float) -> "EvalHistory":
        loss = _as_stored(loss)
        is_best = math.isfinite(loss) and (not self.best_step or loss < self.best_loss)
        return replace(self, best_step=step, best_loss=loss) if is_best else self

    def counting(self, loss: float, rule: EarlyStopping | None) -> "EvalHistory":
        """Only evaluations under a rule count, so that one that is added later does not depend on those before it."""
        if rule is None:
            return replace(self, loss_to_beat=0, evaluations=0)
        loss = _as_stored(loss)
        if math.isfinite(loss) and (not self.evaluations or loss < self.loss_to_beat - rule.min_delta):
            return replace(self, loss_to_beat=loss, evaluations=1)
        return replace(self, evaluations=self.evaluations + bool(self.evaluations))

    def exhausts(self, rule: EarlyStopping | None, further_evaluations: int = 0) -> bool:
        return rule is not None and self.evaluations + further_evaluations > rule.patience

    def stops_after(self, train: TrainConfig, step: int) -> bool:
        """A change at the next step may lift the rule, which is how a run that has stopped goes on."""
        rules = train.early_stopping(step), train.early_stopping(step + 1)
        return step < train.steps and is_on_interval(train, step) and all(map(self.exhausts, rules))


def is_on_interval(train: TrainConfig, step: int) -> bool:
    return bool(train.eval_every_steps and step % train.eval_every_steps == 0)


def history_at(
    output: Output, checkpoint: CheckpointId, logged: Callable[[Output], Mapping[int, float]] | None = None
) -> EvalHistory:
    """From the log for a checkpoint that is too old to have one. Raises DamagedStateError."""
    for _, values in CheckpointFiles(output, checkpoint).read([EVALUATIONS], [EVALUATIONS]):
        return EvalHistory.from_values(values.tolist())
    return history_from((logged or logged_eval_losses)(output), checkpoint.step)


def history_of_step(output: Output, step: int) -> EvalHistory:
    """Empty unless that step has a sound checkpoint, since the run then goes on from an earlier one."""
    for found in (found for found in list_checkpoints(output) if found.step == step):
        with contextlib.suppress(DamagedStateError, FileNotFoundError):
            return history_at(output, found)
    return EvalHistory()


def history_from(losses: Mapping[int, float], last_step: int) -> EvalHistory:
    history = EvalHistory()
    for step in sorted(step for step in losses if step <= last_step):
        history = history.with_candidate(step, losses[step])
    return history


def logged_eval_losses(output: Output) -> dict[int, float]:
    """By step. Of a step that was repeated, the last record counts."""
    losses: dict[int, float] = {}
    with contextlib.suppress(ValueError, KeyError):  # a spoilt log must not stop a run that has its state
        for record in read_lines(output.steps):
            losses.pop(record["step"], None)
            if record.get("eval_loss") is not None:
                losses[record["step"]] = record["eval_loss"]
    return losses


def _as_stored(loss: float) -> float:
    """Or a comparison would come out otherwise after a resume."""
    return float(np.float32(loss))
