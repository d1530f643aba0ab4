"""A shrunken model as transformers runs it: each sequence alone, with eager attention."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from everstep.workers.contract.architecture import OWN_ATTENTION, Support
from everstep.workers.contract.config import ModelSource
from everstep.workers.data.batches import UNTRAINED, Batch
from everstep.workers.kernels.torch_private import initialise_module
from everstep.workers.models.build import build_from, replace_tensors, stored_tensors
from everstep.workers.models.describe import check_is_causal
from everstep.workers.models.structure import block_paths, unused_names
from everstep.workers.parallel.tensor import hidden_argument, hidden_in
from everstep.workers.probe.shrink import VOCABULARY, WINDOW, one_of_each_kind, pass_over
from everstep.workers.trainer.sequences import take_attention

# The lengths of each row's sequences. Some cross the chunks of a ring, and one is shorter than a window.
_SEQUENCES = ((13, 4, 7), (24,), (4, 20))
_MOST_PARAMETERS = 100_000_000


def _batch() -> Batch:
    positions = np.array([np.concatenate([np.arange(length) for length in row]) for row in _SEQUENCES])
    ids, labels = np.random.default_rng(0).integers(3, VOCABULARY - 8, (2, *positions.shape))
    ids[:, 5] = 0, 1, 2  # one of which may be the padding token
    labels[:, 1::3] = UNTRAINED
    return Batch(ids, labels, positions)


class Reference:
    def __init__(self, settings: Mapping[str, Any], code_source: ModelSource | None) -> None:
        self.settings, self.code_source, self.batch = settings, code_source, _batch()
        self._model = model = build_from(settings, code_source, "eager")
        check_is_causal(model)
        self._all_blocks = block_paths(model)
        self.blocks, self.block_outputs = one_of_each_kind(model, self._all_blocks), 0
        self.streams: tuple[int, ...] = ()
        model.get_submodule(self.blocks[0]).register_forward_hook(self._note_outputs)
        self.pass_over_others(model)
        skipped = tuple(f"{path}." for path in self._all_blocks if path not in self.blocks)
        unused = set(unused_names(model))
        kept = {id(tensor) for name, tensor in model.state_dict(keep_vars=True).items() if not name.startswith(skipped)}
        self.weights = self._draw(
            {name: one for name, one in stored_tensors(model).items() if id(one) in kept and name not in unused}
        )
        with self._noting_calls() as self._called:
            self.loss = sum(self._loss_of(row, slice(*span)) for row, span in self._sequences())
        self.gradients = {name: weight.grad for name, weight in self.weights.items() if weight.grad is not None}
        if not np.isfinite(self.loss + sum(float(gradient.sum()) for gradient in self.gradients.values())):
            raise ValueError("its loss or a gradient is not finite")

    def pass_over_others(self, model: nn.Module) -> None:
        for path in set(self._all_blocks).difference(self.blocks):
            pass_over(model.get_submodule(path), lambda: self.block_outputs)

    def observed(self) -> Support:
        """What the model shows of itself. It has Everstep's attention function afterwards."""
        linears = {
            inner: module
            for path in self.blocks
            for inner, module in self._model.get_submodule(path).named_modules()
            if isinstance(module, nn.Linear) and module not in self._called
        }
        support = Support(bypassed=tuple(sorted(linears)), block_outputs=self.block_outputs, streams=self.streams)
        with contextlib.suppress(Exception):  # then it cannot have that function
            attending, mixing = self._mixers()
            return replace(support, mixers=tuple(sorted(attending | mixing)), recurrent=tuple(sorted(mixing)))
        return support

    def has_unseen_window(self) -> bool:
        """Whether it asks for a mask whose reach was not shrunk, so that no comparison would show its absence."""
        sizes: list[int] = []
        transformers.AttentionMaskInterface.register(
            OWN_ATTENTION, lambda **given: sizes.append(given.get("local_size") or 0)
        )
        with torch.no_grad(), contextlib.suppress(Exception):
            self._model(input_ids=torch.from_numpy(self.batch.input_ids[1:2]), use_cache=False)
        return max(sizes, default=0) > WINDOW

    def _draw(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Large enough that attention and routing are far from uniform, and with no norm of 1 or bias of 0."""
        if sum(tensor.numel() for tensor in tensors.values()) > _MOST_PARAMETERS:
            raise ValueError("it stays too large")
        made = {
            id(one): nn.Parameter(torch.zeros(one.shape), one.requires_grad) for one in tensors.values() if one.is_meta
        }
        replace_tensors(self._model, lambda tensor: made.get(id(tensor), tensor))
        weights = {name: made.get(id(tensor), tensor) for name, tensor in tensors.items()}
        torch.manual_seed(0)
        with torch.no_grad():
            for module in self._model.modules():
                if any(weight.ndim < 2 and not weight.is_meta for weight in module.parameters(recurse=False)):
                    initialise_module(self._model, module)
            for weight in (weight for weight in weights.values() if isinstance(weight, nn.Parameter)):
                if weight.ndim < 2:
                    weight.add_(torch.randn_like(weight), alpha=0.1)
                else:
                    weight.normal_(std=max(weight.shape[-2:]) ** -0.5)
        return weights

    def _note_outputs(self, _block: nn.Module, _inputs: object, outputs: Any) -> None:
        self.block_outputs = len(outputs) if isinstance(outputs, tuple | list) else 0
        *streams, width = hidden_in(outputs).shape[2:]
        self.streams = *streams, width // self._model.get_input_embeddings().weight.shape[1]

    @contextlib.contextmanager
    def _noting_calls(self) -> Iterator[set[nn.Module]]:
        called: set[nn.Module] = set()
        with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)):
            yield called

    def _sequences(self) -> Iterator[tuple[int, tuple[int, int]]]:
        for row, lengths in enumerate(_SEQUENCES):
            yield from ((row, span) for span in itertools.pairwise(itertools.accumulate(lengths, initial=0)))

    def _loss_of(self, row: int, span: slice) -> float:
        ids, labels = (torch.from_numpy(array[row, span]) for array in (self.batch.input_ids, self.batch.labels))
        loss = functional.cross_entropy(
            self._model(input_ids=ids[None], use_cache=False).logits[0], labels, reduction="sum"
        )
        loss.backward()
        return loss.item()

    def _mixers(self) -> tuple[set[str], set[str]]:
        """The classes of the blocks' modules that call attention, and of those that mix tokens though it mixes none."""
        attending, mixing, entered = set[str](), set[str](), list[str]()

        def own_values(queries: Tensor, _keys: Tensor, values: Tensor, *_: object) -> Tensor:
            attending.add(entered[-1])
            return values.repeat_interleave(queries.shape[1] // values.shape[1], dim=1).transpose(1, 2)

        def look(module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], outputs: Any) -> None:
            given, made = arguments[0] if arguments else named.get("hidden_states"), hidden_in(outputs)
            if all(
                isinstance(one, Tensor) and one.requires_grad and one.shape[:2] == ids.shape for one in (given, made)
            ):
                last = made[:, -1]
                (gradient,) = torch.autograd.grad(
                    last, hidden_argument(arguments, named), torch.randn_like(last), True, allow_unused=True
                )
                mixing.update([type(module).__name__] * bool(gradient is not None and gradient[:, :-1].any()))

        ids = torch.from_numpy(self.batch.input_ids[1:2, :7])
        take_attention(self._model, own_values)
        with contextlib.ExitStack() as hooks:
            for module in (child for path in self.blocks for child in self._model.get_submodule(path).children()):
                hooks.enter_context(module.register_forward_pre_hook(lambda one, _: entered.append(type(one).__name__)))
                hooks.enter_context(module.register_forward_hook(look, with_kwargs=True))
            self._model(input_ids=ids, use_cache=False)
        return attending, mixing
