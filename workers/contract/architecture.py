"""The shape of a model, and the names and shapes of its parameters."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FINAL_NORM = "model.norm.weight"
_MLP_NAMES = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_EXPERTS = "block_sparse_moe"
MIXTRAL_MLP_NAMES = dict(zip(("w1", "w3", "w2"), _MLP_NAMES, strict=True))


@dataclass(frozen=True)
class Rope:
    """Rotary position settings. Which of them count depends on `kind`: default, linear, llama3 or yarn."""

    kind: str
    theta: float
    factor: float = 1.0
    original_positions: int = 0
    # Frequencies that turn fewer than `slow_turns` times over the original context are stretched in full,
    # and those that turn more than `fast_turns` times are left alone.
    slow_turns: float = 1.0
    fast_turns: float = 1.0
    amplitude: float = 1.0


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    tp_dim: int | None  # the dimension that tensor parallelism splits
    layer: int | None = None
    expert: int | None = None
    is_trained: bool = True

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_adapter(self) -> bool:
        return self.module.endswith((".lora_A", ".lora_B"))


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    mlp_size: int
    normalises_weights: bool  # of a token's experts, to a sum of one
    balance_weight: float
    dense_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Lora:
    """A name stands for each module whose path ends with it."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    train_modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Foreign:
    """A model that transformers builds, as it described itself at the first start."""

    parameters: tuple[Parameter, ...]
    blocks: tuple[str, ...]
    linears: tuple[str, ...]
    embedding: str
    head: str  # the name that its weight has, or would have if it were not tied
    base_prefix: str  # which some files leave out of their tensors' names
    are_linears_transposed: bool = False
    has_dropout: bool = False
    max_positions: int | None = None  # of a model that has a table of them
    code_files: tuple[str, ...] = ()  # its own, if it brings any
    idle_parameters: int = 0  # of the experts that a token is not sent to


def is_named(module: str, names: Iterable[str]) -> bool:
    return any(module == name or module.endswith(f".{name}") for name in names)


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    init_std: float
    tied: bool
    pad_token_id: int | None
    rope: Rope
    # The defaults are Llama's, which is what a stored run without these fields is.
    model_class: str = "LlamaForCausalLM"  # in transformers
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: int | None = None  # the tokens that a query of a windowed layer sees, its own included
    windowed_layers: tuple[int, ...] = ()
    experts: Experts | None = None
    lora: Lora | None = None
    foreign: Foreign | None = None  # if set, the sizes above serve only for estimates

    @property
    def embedding(self) -> str:
        return self.foreign.embedding if self.foreign else EMBEDDING

    @property
    def head(self) -> str:
        return self.foreign.head if self.foreign else HEAD

    def parameters(self, layers: range | None = None) -> Iterator[Parameter]:
        """Those of the pipeline stage that holds `layers`, by default of the whole model; with LoRA's."""
        for parameter in self.base_parameters(layers):
            yield from self._adapted(parameter, self.lora) if self.lora else [parameter]

    def base_parameters(self, layers: range | None = None) -> Iterator[Parameter]:
        if self.foreign:
            yield from self.foreign.parameters
            return
        layers = range(self.layers) if layers is None else layers
        first, last = layers.start == 0, layers.stop == self.layers
        vocabulary = (self.vocab_size, self.hidden_size)
        if first or (last and self.tied):
            yield Parameter(EMBEDDING, vocabulary, 0)
        for layer in layers:
            yield from (replace(parameter, layer=layer) for parameter in self._block_parameters(layer))
        if last:
            yield Parameter(FINAL_NORM, (self.hidden_size,), None)
            if not self.tied:
                yield Parameter(HEAD, vocabulary, 0)

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer not in self.experts.dense_layers

    def can_adapt(self, parameter: Parameter) -> bool:
        """Experts and their router are left out, as transformers holds them in a form that PEFT does not adapt."""
        if self.foreign:
            return parameter.name.endswith(".weight") and parameter.module in self.foreign.linears
        return parameter.name.endswith("_proj.weight") and parameter.expert is None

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
        return _counts(self).active_in_blocks // self.layers

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, counted as in the PaLM paper: no lookup, and attention without its causal saving."""
        multiplied = _counts(self).active_in_blocks + self.vocab_size * self.hidden_size
        attended = self.layers * seq_len - len(self.windowed_layers) * max(0, seq_len - (self.window or seq_len))
        return (
            4 * multiplied
            + 2 * (self.trained_count() if self.lora else multiplied)
            + (12 * self.heads * self.head_size * attended)
        )

    def _adapted(self, parameter: Parameter, lora: Lora) -> Iterator[Parameter]:
        modules = [parameter.module]
        if self.tied and parameter.name == self.embedding:
            modules.append(self.head.rpartition(".")[0])
        is_trained = parameter.is_trained and any(is_named(module, lora.train_modules) for module in modules)
        yield replace(parameter, is_trained=is_trained)
        if not is_trained and is_named(parameter.module, lora.targets) and self.can_adapt(parameter):
            outputs, inputs = parameter.shape[:: -1 if self.foreign and self.foreign.are_linears_transposed else 1]
            split_a, split_b = (dim if parameter.tp_dim == dim else None for dim in (1, 0))
            yield Parameter(f"{parameter.module}.lora_A.weight", (lora.rank, inputs), split_a, parameter.layer)
            yield Parameter(f"{parameter.module}.lora_B.weight", (outputs, lora.rank), split_b, parameter.layer)

    def _block_parameters(self, layer: int) -> Iterator[Parameter]:
        block = f"model.layers.{layer}"
        hidden, queries, keys = self.hidden_size, self.heads * self.head_size, self.kv_heads * self.head_size
        yield Parameter(f"{block}.input_layernorm.weight", (hidden,), None)
        yield from _split_by_outputs(f"{block}.self_attn.q_proj", queries, hidden, self.qkv_bias)
        yield from _split_by_outputs(f"{block}.self_attn.k_proj", keys, hidden, self.qkv_bias)
        yield from _split_by_outputs(f"{block}.self_attn.v_proj", keys, hidden, self.qkv_bias)
        yield from _split_by_inputs(f"{block}.self_attn.o_proj", hidden, queries, self.attention_output_bias)
        if self.qk_norm:
            yield Parameter(f"{block}.self_attn.q_norm.weight", (self.head_size,), None)
            yield Parameter(f"{block}.self_attn.k_norm.weight", (self.head_size,), None)
        yield Parameter(f"{block}.post_attention_layernorm.weight", (hidden,), None)
        if not (self.experts and self.has_experts(layer)):
            yield from self._mlp_parameters(f"{block}.mlp", _MLP_NAMES, self.mlp_size)
            return
        is_mixtral = self.model_class == "MixtralForCausalLM"
        module, names = (MIXTRAL_EXPERTS, MIXTRAL_MLP_NAMES) if is_mixtral else ("mlp", _MLP_NAMES)
        yield Parameter(f"{block}.{module}.gate.weight", (self.experts.count, hidden), None)
        for expert in range(self.experts.count):
            for parameter in self._mlp_parameters(f"{block}.{module}.experts.{expert}", names, self.experts.mlp_size):
                yield replace(parameter, expert=expert)

    def _mlp_parameters(self, mlp: str, names: Iterable[str], size: int) -> Iterator[Parameter]:
        gate, up, down = names
        yield from _split_by_outputs(f"{mlp}.{gate}", size, self.hidden_size, self.mlp_bias)
        yield from _split_by_outputs(f"{mlp}.{up}", size, self.hidden_size, self.mlp_bias)
        yield from _split_by_inputs(f"{mlp}.{down}", self.hidden_size, size, self.mlp_bias)


@dataclass(frozen=True)
class _Counts:
    base: int
    trained: int
    in_blocks: int
    active_in_blocks: int


@functools.lru_cache
def _counts(shape: Architecture) -> _Counts:
    """A search asks thousands of times."""
    base = list(shape.base_parameters())
    in_blocks = [parameter for parameter in base if parameter.layer is not None]
    per_token = shape.experts.per_token if shape.experts else 1
    return _Counts(
        base=sum(parameter.size for parameter in base),
        trained=sum(parameter.size for parameter in shape.parameters() if parameter.is_trained),
        in_blocks=sum(parameter.size for parameter in in_blocks),
        active_in_blocks=sum(parameter.size for parameter in in_blocks if (parameter.expert or 0) < per_token)
        - (shape.foreign.idle_parameters if shape.foreign else 0),
    )


def _split_by_outputs(linear: str, outputs: int, inputs: int, has_bias: bool) -> Iterator[Parameter]:
    yield Parameter(f"{linear}.weight", (outputs, inputs), 0)
    if has_bias:
        yield Parameter(f"{linear}.bias", (outputs,), 0)


def _split_by_inputs(linear: str, outputs: int, inputs: int, has_bias: bool) -> Iterator[Parameter]:
    yield Parameter(f"{linear}.weight", (outputs, inputs), 1)
    if has_bias:
        yield Parameter(f"{linear}.bias", (outputs,), None)
