"""What a step logs beside its loss. Each figure's sums travel in the step's one all-reduce."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everstep.workers.contract.architecture import Architecture, Parameter
from everstep.workers.contract.config import Objective, RunConfig
from everstep.workers.contract.layout import ceil_div
from everstep.workers.data.batches import Batches
from everstep.workers.data.row_tokens import row_tokens_until
from everstep.workers.data.timetable import completed
from everstep.workers.kernels.host_memory import to_device
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.trainer.agreement import Agreement
from everstep.workers.trainer.engine import Engine, squared_norm
from everstep.workers.trainer.micro_batches import Share
from everstep.workers.trainer.preference import REWARDS, read_rewards
from everstep.workers.trainer.telemetry.noise_scale import signal_and_noise

_NOISE_SAMPLES_BETWEEN_NORMS = 10
_NOISE_DECAY = 0.98
_MOST_NORM_RISE = 3
_EXACT_IN_FP32 = 1 << 24


class StepFigures:
    """`totals` is the piece RUNNING_TOTALS of the state, so no fault or resize restarts a count or an average."""

    def __init__(
        self, config: RunConfig, engine: Engine, batches: Batches, mesh: Mesh, norms_every_steps: int, totals: Tensor
    ) -> None:
        self._config, self._engine, self._batches, self._mesh = config, engine, batches, mesh
        self._norms_every_steps, self._totals = norms_every_steps, totals
        shape = config.model.architecture
        self._layers = list(dict.fromkeys(_layer_of(one, shape) for one in shape.parameters() if one.is_trained))
        self._tokens, self._signal, self._noise, self._last_norm = 0, 0.0, 0.0, 0.0
        self._row_length = 0.0

    def follow(self, config: RunConfig, batches: Batches, norms_every_steps: int) -> None:
        self._config, self._batches, self._norms_every_steps = config, batches, norms_every_steps

    def resume(self, step: int) -> None:
        high, low, self._signal, self._noise, self._last_norm = self._totals.tolist()
        self._tokens = int(high) * _EXACT_IN_FP32 + int(low)
        if step and not self._tokens:  # its checkpoint has no count
            self._tokens = row_tokens_until(completed(self._config), self._config.fork, step)

    def samples_noise_at(self, step: int) -> bool:
        every = ceil_div(self._norms_every_steps, _NOISE_SAMPLES_BETWEEN_NORMS)
        return bool(every) and step % every == 0 and not self._config.train.objective.is_preference

    def sums(self, step: int, share: Share) -> dict[str, Tensor]:
        """This rank's, after the step's pass."""
        engine, is_counted = self._engine, self._mesh.at.tp == 0
        sums = {"log_sum_exp": engine.losses.squared_log_sum_exp * is_counted}
        sums |= {name: values * is_counted for name, values in engine.losses.others.items()}
        if engine.balance:
            sums |= {"balance": engine.balance.sums, "routers": engine.balance.squared_log_sum_exp}
        if share.joins_rows:
            self._row_length, at = share.rows.is_real.sum() / max(1, len(share.rows)), self._mesh.at
            own = self._row_length * len(share.rows) * (at.tp == at.cp == at.pp == 0)
            sums["positions"] = sums["log_sum_exp"].new_full((), own)
        if engine.noise:
            sums["noise"] = engine.noise.sums
        if len(self._batches.source_names) > 1:
            sums["sources"] = self._source_sums(step, share) * is_counted
        if self._norms_every_steps and (step % self._norms_every_steps == 0 or step == 1):
            sums["norms"] = self._norm_sums()
        return sums

    def load(self, agreed: Agreement) -> float:
        """How long this rank's rows were in the step, beside the average. 0 if all rows take the same time."""
        return float(self._row_length * agreed.terms / agreed.sums["positions"][0]) if "positions" in agreed.sums else 0

    def count(self, agreed: Agreement) -> None:
        """Once the step is applied."""
        self._tokens += agreed.tokens
        estimate = signal_and_noise(agreed.sums["noise"], agreed.tokens) if "noise" in agreed.sums else None
        # Relative to the step before, or early steps, whose gradients are large, would outweigh all others.
        if estimate and (unit := max(self._last_norm, agreed.grad_norm / _MOST_NORM_RISE) ** 2):
            self._signal = float(np.float32(_NOISE_DECAY * self._signal + estimate[0] / unit))
            self._noise = float(np.float32(_NOISE_DECAY * self._noise + estimate[1] / unit))
        self._last_norm = float(np.float32(agreed.grad_norm))
        values = *divmod(self._tokens, _EXACT_IN_FP32), self._signal, self._noise, self._last_norm
        self._totals.copy_(to_device(torch.tensor(values, dtype=torch.float32), self._totals.device))

    def of_step(self, step: int, agreed: Agreement) -> dict[str, Any]:
        """Fields of its StepRecord."""
        sums, tokens, phase = agreed.sums, max(1, agreed.tokens), self._config.train.optimizer_phase(step)
        figures: dict[str, Any] = {"tokens_trained": self._tokens}
        if math.isfinite(agreed.max_logit):
            figures["max_logit"] = agreed.max_logit
        if phase.z_loss:
            figures["z_loss"] = phase.z_loss * sums["log_sum_exp"][0] / tokens
        if phase.router_z_loss:
            figures["router_z_loss"] = phase.router_z_loss * sums["routers"][0] / tokens
        if balance := self._engine.balance:
            figures["balance_loss"], figures["expert_load"] = balance.read(sums["balance"], tokens)
        if REWARDS in sums:
            figures |= read_rewards(sums[REWARDS], self._config.train.objective is Objective.KTO)
        if self._norms_every_steps and min(self._signal, self._noise) > 0:
            figures["noise_scale"] = self._noise / self._signal
        if "sources" in sums:
            figures["source_losses"] = means_by_name(self._batches.source_names, sums["sources"])
        if "norms" in sums:
            weights, gradients = np.sqrt(np.reshape(sums["norms"], (2, -1)))
            figures["weight_norms"] = dict(zip(self._layers, weights.tolist(), strict=True))
            figures["grad_norms"] = dict(zip(self._layers, (gradients / max(1, agreed.terms)).tolist(), strict=True))
        return figures

    def _source_sums(self, step: int, share: Share) -> Tensor:
        """The losses of each source, then their number."""
        rows, at = range(share.first_row, share.first_row + len(share.rows)), self._mesh.at
        sources = np.array(self._batches.sources_of_step(step, rows), np.int64)
        tokens = share.row_terms * float(at.cp == at.pp == 0)
        is_of_source, counts = (
            to_device(torch.from_numpy(array), self._mesh.device)
            for array in (sources == np.arange(len(self._batches.source_names))[:, None], tokens)
        )
        losses = self._engine.losses.row_losses[rows.start : rows.stop]
        return torch.stack([(values * is_of_source).sum(dim=1) for values in (losses, counts)])

    def _norm_sums(self) -> Tensor:
        """The squares of each layer's weights, then those of its gradients."""
        engine, shape = self._engine, self._config.model.architecture
        sums = torch.zeros((2, len(self._layers)), dtype=torch.float64, device=self._mesh.device)
        places = {name: at for at, name in enumerate(self._layers)}
        for part, gradient in zip(engine.shards.trained, engine.gradients(), strict=True):
            if part.held.primary:
                at = places[_layer_of(part.parameter, shape)]
                sums[0, at] += squared_norm([part.master]).to(sums.device)
                sums[1, at] += squared_norm([gradient]) / engine.loss_scale.value**2
        return sums


def means_by_name(names: Sequence[str], sums: Sequence[float]) -> dict[str, float]:
    """`sums` has each name's summed loss, and then its tokens."""
    found = zip(names, sums[: len(names)], sums[len(names) :], strict=True)
    return {name: loss / tokens for name, loss, tokens in found if tokens}


def _layer_of(parameter: Parameter, shape: Architecture) -> str:
    if parameter.layer is not None:
        return str(parameter.layer)
    return {shape.head: "head", shape.embedding: "embedding"}.get(parameter.name, "other")
