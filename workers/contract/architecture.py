"""A model as transformers builds it: its sizes, its parameters, and the techniques that it can train with."""

import functools
import hashlib
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from enum import StrEnum

OWN_ATTENTION = "everstep"  # its name in transformers' AttentionInterface
BALANCE_SETTINGS = ("router_aux_loss_coef", "aux_loss_coef")
NF4_BLOCK_VALUES, NF4_BLOCK_BYTES = 64, 36  # four bits for each value, and an fp32 scale
UNTRIED = "no shrunken copy of it could be run, to try that"


class Role(StrEnum):
    OTHER = "other"
    LINEAR = "linear"  # a block's matrix, as (outputs, inputs)
    TRANSPOSED_LINEAR = "transposed"
    SELECTION_BIAS = "selection bias"  # of a router. The experts' load moves it, and no gradient does


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    tp_dim: int | None = None  # the dimension that tensor parallelism splits
    layer: int | None = None
    is_trained: bool = True
    role: Role = Role.OTHER
    is_expert: bool = False  # its first dimension counts the experts
    # A fused gate and up projection has a dimension of 2 here, so that a TP rank's part of both is one box.
    halves_dim: int | None = None
    tp_joins: bool = False  # its module takes and gives whole features, though its weight is split
    keeps_fp32: bool = False
    initial: tuple[float, ...] = ()  # the mean and deviation of random weights. If empty, only torch can draw them
    uses_muon: bool = False  # where it is trained, and so do its adapters
    is_quantised: bool = False  # in NF4

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_adapter(self) -> bool:
        return self.module.endswith((".lora_A", ".lora_B"))

    @property
    def shard_dim(self) -> int:
        """What ZeRO cuts: the rows of each expert, since there may be fewer experts than shards."""
        return self.is_expert + (self.halves_dim == 1)

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """That of each expert's, if it has several."""
        return self.in_module(self.shape)[-2:]

    def in_module(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """That of the whole or of a part, with the halves joined as transformers has them."""
        dim = self.halves_dim
        return shape if dim is None else (*shape[:dim], shape[dim] * shape[dim + 1], *shape[dim + 2 :])


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    mlp_size: int
    layers: tuple[int, ...]
    balance_weight: float | None = None  # None if the family has no load-balancing loss


@dataclass(frozen=True)
class Lora:
    """A name stands for each module whose path ends with it."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    train_modules: tuple[str, ...] = ()
    quantises: bool = False  # the frozen matrices of the blocks
    dropout: float = 0


class Technique(StrEnum):
    ZERO3 = "ZeRO 3"
    TP = "TP"
    PP = "PP"
    CP = "CP"
    EP = "EP"
    SELECTIVE = "selective recomputation"
    FULL = "full recomputation"


@dataclass(frozen=True)
class Refusal:
    technique: Technique
    reason: str


@dataclass(frozen=True)
class Support:
    """What the probe found. The defaults use no seam."""

    attention: str = ""  # OWN_ATTENTION, eager, or by default the family's own choice
    packs: bool = False  # or each sequence of a packed row is run as a row of its own
    groups_experts: bool = False
    watches_routers: bool = False
    chunks_loss: bool = False
    mixers: tuple[str, ...] = ()  # the classes of a block's modules in which tokens see each other
    recurrent: tuple[str, ...] = ()  # those in which they do so without the attention function
    bypassed: tuple[str, ...] = ()  # linear layers that are never called, by their paths within a block
    block_outputs: int = 0  # the length of the tuple that a block gives; 0 for a tensor
    streams: tuple[int, ...] = (1,)  # a token's shape between blocks, with the last dimension in hidden sizes
    refusals: tuple[Refusal, ...] = ()

    def refusal_of(self, technique: Technique) -> str | None:
        return next((refusal.reason for refusal in self.refusals if refusal.technique == technique), None)


def is_named(module: str, names: Collection[str]) -> bool:
    return module in names or ("." in module and is_named(module.partition(".")[2], names))


@dataclass(frozen=True, eq=False)
class Architecture:
    model_class: str  # in transformers
    weights: tuple[Parameter, ...]  # without adapters
    blocks: tuple[str, ...]
    embedding: str
    head: str  # the name that its weight has, or would have if it were not tied
    base_prefix: str  # which some files leave out of their tensors' names
    tied: bool
    vocab_size: int
    hidden_size: int
    # These four serve estimates.
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    init_std: float
    support: Support = Support()
    tp_divisor: int = 1  # of which TP's size must be a factor
    qk_norm: bool = False
    window: int | None = None  # the tokens that a query of a windowed layer sees, its own included
    windowed_layers: tuple[int, ...] = ()
    has_dropout: bool = False
    max_positions: int | None = None  # of a model that has a table of them
    code_files: tuple[str, ...] = ()  # its own, if it brings any
    idle_parameters: int = 0  # of the experts that a token is not sent to
    experts: Experts | None = None
    lora: Lora | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Architecture) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    @functools.cached_property
    def _digest(self) -> bytes:
        """The planner's caches would otherwise compare thousands of parameters in each look-up."""
        return hashlib.sha256(repr([getattr(self, field.name) for field in fields(self)]).encode()).digest()

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @functools.cached_property
    def uses_muon(self) -> bool:
        return any(parameter.uses_muon for parameter in self.weights)

    @functools.cached_property
    def leading_frozen_layers(self) -> int:
        """The blocks that come before all that is trained, and so have no backward pass."""
        before = itertools.takewhile(lambda parameter: not parameter.is_trained, self.parameters())
        first = next((parameter.layer for parameter in self.parameters() if parameter.is_trained), None)
        return len({parameter.layer for parameter in before} - {None, first}) if self.trained_count() else 0

    def allows(self, technique: Technique) -> bool:
        return self.support.refusal_of(technique) is None

    def parameters(self, layers: range | None = None) -> Iterator[Parameter]:
        """Those of the pipeline stage that holds `layers`, by default of the whole model; with LoRA's."""
        for parameter in self.weights:
            if layers is None or self._is_held(parameter, layers):
                yield from self._adapted(parameter, self.lora) if self.lora else [parameter]

    def is_at_both_ends(self, parameter: Parameter) -> bool:
        """Of a pipeline. Only the embedding and the head are known to be used at one end alone."""
        is_tied = self.tied and parameter.name == self.embedding
        return parameter.layer is None and (is_tied or parameter.name not in (self.embedding, self.head))

    def lies_in(self, parameter: Parameter, modules: Iterable[str]) -> bool:
        """Whether it is a weight of one of those modules, or of one within them. A tied weight has both its paths."""
        return any(f".{module}." in f".{name}" for module in modules for name in self.names_of(parameter))

    def names_of(self, parameter: Parameter) -> list[str]:
        return [parameter.name, *[self.head] * (self.tied and parameter.name == self.embedding)]

    def has_a_row_for_each_token(self, parameter: Parameter) -> bool:
        """The embedding, the head, and the head's bias."""
        is_bias = parameter.layer is None and parameter.shape == (self.vocab_size,) and parameter.name.endswith("bias")
        return is_bias or parameter.name in (self.embedding, self.head)

    def is_router(self, linear: Parameter) -> bool:
        """Or the gate of a shared expert. A projection may happen to have an output for each expert too."""
        has_score_for_each = bool(self.experts and linear.shape[0] == self.experts.count and not linear.is_expert)
        return linear.shape[0] == 1 or (has_score_for_each and bool(re.search(r"(router|gate)(\.|$)", linear.module)))

    def parameter_count(self) -> int:
        return _counts(self).base

    def trained_count(self) -> int:
        return _counts(self).trained

    @property
    def block_parameter_count(self) -> int:
        """Of an average block."""
        return _counts(self).in_blocks // self.layers

    @property
    def active_block_parameter_count(self) -> int:
        """Those of an average block that one token is multiplied with."""
        return (_counts(self).in_blocks - self.idle_parameters) // self.layers

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, counted as in the PaLM paper: no lookup, and attention without its causal saving."""
        multiplied = _counts(self).in_blocks - self.idle_parameters + self.vocab_size * self.hidden_size
        attended = self.layers * seq_len - len(self.windowed_layers) * max(0, seq_len - (self.window or seq_len))
        trained = self.trained_count() if self.lora else multiplied - _counts(self).frozen_multiplied
        return 2 * (2 * multiplied - self.leading_frozen_layers * self.active_block_parameter_count + trained) + (
            12 * self.heads * self.head_size * attended
        )

    def _is_held(self, parameter: Parameter, layers: range) -> bool:
        if parameter.layer is not None:
            return parameter.layer in layers
        is_first, is_last = layers.start == 0, layers.stop == self.layers
        if self.is_at_both_ends(parameter):
            return is_first or is_last
        return is_first if parameter.name == self.embedding else is_last

    def _adapted(self, parameter: Parameter, lora: Lora) -> Iterator[Parameter]:
        modules = [parameter.module]
        if self.tied and parameter.name == self.embedding:
            modules.append(self.head.rpartition(".")[0])
        is_trained = parameter.is_trained and any(is_named(module, lora.train_modules) for module in modules)
        stays_whole = is_trained or not can_adapt(parameter) or parameter.keeps_fp32 or self.is_router(parameter)
        yield replace(parameter, is_trained=is_trained, is_quantised=lora.quantises and not stays_whole)
        if (
            parameter.is_trained
            and not is_trained
            and can_adapt(parameter)
            and is_named(parameter.module, lora.targets)
        ):
            yield from _adapters(parameter, lora.rank)


def can_adapt(parameter: Parameter) -> bool:
    return parameter.role in (Role.LINEAR, Role.TRANSPOSED_LINEAR)


def adapter_names(weight: str) -> tuple[str, str]:
    module = weight.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def _adapters(weight: Parameter, rank: int) -> Iterator[Parameter]:
    """Each expert has its own."""
    lead, has_halves = weight.shape[: weight.is_expert], weight.halves_dim is not None
    inputs_dim = len(lead) if weight.role is Role.TRANSPOSED_LINEAR else len(weight.shape) - 1
    outputs = tuple(size for dim, size in enumerate(weight.shape) if dim >= len(lead) and dim != inputs_dim)
    splits_inputs, (down, up) = weight.tp_dim == inputs_dim, adapter_names(weight.name)
    inputs = weight.shape[inputs_dim]
    adapter = functools.partial(Parameter, layer=weight.layer, is_expert=bool(lead), uses_muon=weight.uses_muon)
    # With the variance that PEFT gives it.
    yield adapter(
        down, (*lead, rank, inputs), len(lead) + 1 if splits_inputs else None, initial=(0, (3 * inputs) ** -0.5)
    )
    split = None if splits_inputs or weight.tp_dim is None else len(lead) + has_halves
    yield adapter(up, (*lead, *outputs, rank), split, halves_dim=1 if has_halves else None, initial=(0, 0))


@dataclass(frozen=True)
class _Counts:
    base: int
    trained: int
    in_blocks: int
    frozen_multiplied: int  # of the matrices that one token is multiplied with


@functools.lru_cache
def _counts(shape: Architecture) -> _Counts:
    """A search asks thousands of times."""
    share = shape.experts.per_token / shape.experts.count if shape.experts else 1
    head = shape.embedding if shape.tied else shape.head
    frozen = (one for one in shape.weights if not one.is_trained and (can_adapt(one) or one.name == head))
    return _Counts(
        frozen_multiplied=int(sum(one.size * (share if one.is_expert else 1) for one in frozen)),
        base=sum(parameter.size for parameter in shape.weights),
        trained=sum(parameter.size for parameter in shape.parameters() if parameter.is_trained),
        in_blocks=sum(parameter.size for parameter in shape.weights if parameter.layer is not None),
    )
