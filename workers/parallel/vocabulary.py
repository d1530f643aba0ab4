"""The vocabulary-parallel embedding and loss. Both add their weight's gradient to its fp32 sum themselves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from everstep.workers.contract.layout import ceil_div, even_share
from everstep.workers.kernels.linear import add_matmul, product
from everstep.workers.parallel.groups import ProcessGroup

# The most logits that exist at once. A GPU needs larger matmuls to be kept busy.
CHUNK_VALUES = {"cpu": 1 << 24, "cuda": 1 << 28, "meta": 1 << 28}


@dataclass(frozen=True)
class LogitTransform:
    """What a family does to its head's outputs: it scales them, and then caps them softly."""

    scale: float = 1.0
    soft_cap: float | None = None

    @staticmethod
    def questions(vocab_size: int) -> Tensor:
        return torch.cat([torch.tensor([2.0**-12, 2.0**30]), torch.linspace(-64, 64, vocab_size - 2)])[None, None]

    @classmethod
    def of_answers(cls, logits: Tensor, vocab_size: int) -> "LogitTransform":
        """From what the model has made of `questions`."""
        questions = cls.questions(vocab_size)
        if logits.shape == questions.shape:
            scale, largest = (logits[0, 0, :2] / questions[0, 0, :2]).tolist()
            found = cls(scale, None if largest > scale / 2 else logits[0, 0, 1].item())
            if found(questions).allclose(logits.float(), rtol=1e-5, atol=1e-6):
                return found
        raise ValueError("it does more to its logits than to scale or cap them")

    def __call__(self, outputs: Tensor) -> Tensor:
        if self.soft_cap:
            return outputs.float().mul_(self.scale / self.soft_cap).tanh_().mul_(self.soft_cap)
        return outputs if self.scale == 1 else outputs.float().mul_(self.scale)


@dataclass(frozen=True)
class Head:
    weight: Tensor  # this rank's rows
    weight_gradient: Tensor | None
    bias: Tensor | None  # whole
    transform: LogitTransform
    z_loss: float = 0  # the weight of each token's squared log-sum-exp, which adds to the gradients alone
    on_logits: Callable[[Tensor, Tensor], None] | None = None  # gets those log-sum-exps, and this rank's largest logit


class VocabParallel:
    def __init__(self, size: int, group: ProcessGroup) -> None:
        self._size, self._group = size, group
        self._own = even_share(size, group.size, group.index)

    def embed(self, ids: Tensor, weight: Tensor, pad_id: int | None, total: Callable[[], Tensor] | None) -> Tensor:
        """`total` gives the sum of the weight's gradient, if it is trained."""
        rows, is_own = self._rows_of(ids)
        embedded = weight.detach()[rows]
        if self._group.size > 1:
            embedded = self._group.all_reduce(embedded * is_own[..., None])
        if total is None:
            return embedded
        counts = is_own if pad_id is None else is_own & (ids != pad_id)

        def add_gradient(gradient: Tensor) -> None:
            summed = self._group.all_reduce(gradient.to(gradient.dtype, copy=self._group.size > 1).contiguous())
            total().index_add_(0, rows.flatten(), (summed * counts[..., None].float()).flatten(0, -2))

        result: Tensor = _Embedded.apply(torch.empty(0, requires_grad=True), [embedded], add_gradient)  # type: ignore[no-untyped-call]
        return result

    def cross_entropy(
        self,
        hidden: Tensor,
        targets: Tensor,
        head: Head,
        scale: float | Tensor | None,
        teacher: tuple[Tensor, Head] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each token's loss and, with a `scale` for all or for each, this rank's part of their gradient by `hidden`.

        With a teacher's hidden states and head, the loss is KL(teacher || student).
        """
        at_once = max(1, CHUNK_VALUES[hidden.device.type] // ceil_div(self._size, self._group.size))
        chunks, transform = max(1, ceil_div(len(hidden), at_once)), head.transform
        own = slice(self._own.start, self._own.stop)
        loss, hidden_gradient = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
        for part in (even_share(len(hidden), chunks, number) for number in range(chunks if len(hidden) else 0)):
            tokens = slice(part.start, part.stop)
            logits = self._logits(hidden[tokens], head)
            logs = self._log_probabilities(logits)
            columns, is_own = (tensor[:, None] for tensor in self._rows_of(targets[tokens]))
            own_logs = logs.gather(-1, columns)
            log_sum_exp = logits.gather(-1, columns) - own_logs
            if head.on_logits:
                head.on_logits(log_sum_exp, logits.amax())
            slopes = logits.div_(transform.soft_cap).square_().neg_().add_(1) if transform.soft_cap else None
            del logits
            if teacher:
                taught = self._log_probabilities(self._logits(teacher[0][tokens], teacher[1]))
                shares = taught.exp()
                loss[tokens] = self._group.all_reduce(taught.sub_(logs).mul_(shares).sum(dim=-1))
                del taught
            else:
                loss[tokens] = -self._group.all_reduce(own_logs * is_own)[:, 0]
            if scale is not None:
                gradient = logs.exp_().mul_(1 + 2 * head.z_loss * log_sum_exp) if head.z_loss else logs.exp_()
                gradient = gradient.sub_(shares) if teacher else gradient.scatter_add_(-1, columns, -is_own.float())
                factor = (scale[tokens, None] if isinstance(scale, Tensor) else scale) * transform.scale
                for multiple in (
                    found for found in (slopes, factor) if isinstance(found, Tensor) or found not in (None, 1)
                ):
                    gradient.mul_(multiple)
                if head.bias is not None and head.bias.requires_grad:
                    head.bias.grad = torch.zeros_like(head.bias) if head.bias.grad is None else head.bias.grad
                    head.bias.grad[own] += gradient.sum(dim=0)
                gradient = gradient.to(hidden.dtype)
                hidden_gradient[tokens] = product(gradient, head.weight.T)
                if head.weight_gradient is not None:
                    add_matmul(head.weight_gradient, gradient.T, hidden[tokens].T)
                del gradient
            del logs, slopes
        return loss, hidden_gradient

    def most_likely(self, hidden: Tensor, head: Head) -> Tensor:
        """For a few tokens. Of equally likely ids it gives the lowest, on any layout."""
        if not len(hidden):
            return hidden.new_empty(0, dtype=torch.int64)
        largest, columns = self._logits(hidden, head).max(dim=-1)
        found = torch.stack([largest.double(), (columns + self._own.start).double()])[None]
        found = self._group.start_all_gather(found)() if self._group.size > 1 else found
        return found[:, 1].gather(0, found[:, 0].argmax(dim=0, keepdim=True))[0].long()

    def _logits(self, hidden: Tensor, head: Head) -> Tensor:
        logits = product(hidden, head.weight)
        bias = None if head.bias is None else head.bias.detach()[self._own.start : self._own.stop]
        return head.transform(logits if bias is None else logits.add_(bias))

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        logs = logits.log_softmax(dim=-1, dtype=torch.float32)
        if self._group.size > 1:  # so far they are shares of this rank's tokens only
            own_total = (logits.amax(dim=-1).double() - logs.amax(dim=-1))[None]
            logs += (own_total - self._group.start_all_gather(own_total)().logsumexp(dim=0)).float().T
        return logs

    def _rows_of(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        is_own = (ids >= self._own.start) & (ids < self._own.stop)
        return (ids - self._own.start) * is_own, is_own


class _Embedded(torch.autograd.Function):
    """Starts the graph. Autograd's own embedding would make a gradient of the whole table in each pass."""

    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, values: list[Tensor], add_gradient: Callable[[Tensor], None]) -> Tensor:
        ctx.add_gradient = add_gradient
        return values[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.add_gradient(gradient)
        return None, None, None
