"""A run's resolved configuration: everything that its results depend on, with no `auto` left."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from everstep.workers.contract.architecture import Architecture, Parameter, Role
from everstep.workers.contract.data_config import DataConfig, Inherited
from everstep.workers.contract.snapshots import CheckpointId


class Precision(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"  # in the blocks' matmuls, and bf16 elsewhere


class Objective(StrEnum):
    NEXT_TOKEN = "next_token"
    DPO = "dpo"
    KTO = "kto"
    DISTILL = "distill"

    @property
    def is_preference(self) -> bool:
        return self in (Objective.DPO, Objective.KTO)

    @property
    def sides(self) -> int:
        """The answers in each row."""
        return 2 if self is Objective.DPO else 1


class Names(StrEnum):
    """Whose names the parameters have in a DCP checkpoint."""

    TRANSFORMERS = "transformers"
    TORCHTITAN = "torchtitan"


class Schedule(StrEnum):
    COSINE = "cosine"
    CONSTANT = "constant"
    LINEAR = "linear"
    WSD = "wsd"


class Decay(StrEnum):
    LINEAR = "linear"
    COSINE = "cosine"
    ONE_MINUS_SQRT = "1-sqrt"

    def left_at(self, done: float) -> float:
        if self is Decay.COSINE:
            return (1 + math.cos(math.pi * done)) / 2
        return 1 - (done if self is Decay.LINEAR else math.sqrt(done))


@dataclass(frozen=True)
class ModelSource:
    """A folder, or a hub id with a commit."""

    location: str
    revision: str | None = None


@dataclass(frozen=True)
class StoredPart:
    """A box of a parameter, and the box of a tensor in the model's files that holds its values."""

    parameter: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    tensor: str
    tensor_shape: tuple[int, ...]
    tensor_offset: tuple[int, ...]
    tensor_dims: tuple[int | None, ...]  # along which each of the box's dimensions runs; None for one of length 1
    count: int = 1  # above 1, it stands for so many experts in a row, and `tensor` has {} for each one's number


@dataclass(frozen=True)
class AdapterSource:
    """The PEFT adapter with which LoRA begins."""

    place: ModelSource
    sha256: str  # of a folder's weights
    base: str  # the model that it says it was trained on


@dataclass(frozen=True)
class NewRows:
    """The rows of the embedding and the head that begin as the mean of those in the model's files."""

    stored: int  # how many the files have. All later ones are new
    reused: tuple[int, ...]  # spare rows among those, which new tokens take


@dataclass(frozen=True)
class ModelConfig:
    source: ModelSource
    pretrained: bool
    settings: dict[str, Any]  # config.json with the overrides applied
    architecture: Architecture
    base_sha256: tuple[str, ...] = ()  # of a folder's weight files
    base_versions: tuple[str, ...] = ()  # their sizes and times when they were hashed
    stored_parts: tuple[StoredPart, ...] = ()  # of the parameters that the files do not hold whole under their names
    unused_tensors: tuple[str, ...] = ()  # such as a vision tower's, which go from the files to the export as they are
    adapter: AdapterSource | None = None
    new_rows: NewRows | None = None

    @property
    def code_source(self) -> ModelSource | None:
        """Of a model that brings its own code."""
        return self.source if self.architecture.code_files else None


@dataclass(frozen=True)
class WarmupStart:
    """The step after which a warm-up begins, and the rate from which it rises."""

    step: int = 0
    lr: float = 0


@dataclass(frozen=True)
class RatePhase:
    first_step: int
    steps: int  # the run's length, as it was then
    lr: float
    schedule: Schedule
    warmup_steps: int
    decay_steps: int
    min_lr: float
    decay_after: int = 0  # the step at which a cool-down was forked
    wsd_decay: Decay = Decay.LINEAR
    warmup_start: WarmupStart = WarmupStart()

    @property
    def warmup_end(self) -> int:
        return self.warmup_start.step + self.warmup_steps

    def rate(self, step: int) -> float:
        """Steps count from 1. The last step of the warm-up has `lr`, and the last of the decay `min_lr`."""
        if (start := self.warmup_start).step <= step <= self.warmup_end and self.warmup_steps:
            return start.lr + (self.lr - start.lr) * (step - start.step) / self.warmup_steps
        decay_start, decay_steps = max(self.warmup_end, self.decay_after), self.decay_steps
        if self.schedule is Schedule.WSD:
            # The decay ends with the run, and never begins inside the warm-up.
            decay_steps = min(decay_steps, self.steps - decay_start)
            decay_start = self.steps - decay_steps
        if self.schedule is Schedule.CONSTANT or decay_steps <= 0 or step <= decay_start:
            return self.lr
        decay = self.wsd_decay if self.schedule is Schedule.WSD else Decay(self.schedule)
        return self.min_lr + (self.lr - self.min_lr) * decay.left_at(min(1.0, (step - decay_start) / decay_steps))


@dataclass(frozen=True)
class OptimizerPhase:
    """What decides an update, beside the learning rate."""

    first_step: int
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    clip_grad_norm: float | None
    z_loss: float
    router_z_loss: float


@dataclass(frozen=True)
class EarlyStopping:
    patience: int
    min_delta: float


@dataclass(frozen=True)
class StoppingPhase:
    first_step: int
    rule: EarlyStopping | None


@dataclass(frozen=True)
class TrainConfig:
    """The fields that a phase has too are those that the run began with."""

    steps: int  # after all changes
    global_batch_size: int  # the largest ever
    precision: Precision
    seed: int
    lr: float
    schedule: Schedule
    warmup_steps: int
    decay_steps: int
    min_lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    clip_grad_norm: float | None
    deterministic: bool
    eval_every_steps: int | None = None  # None without held-out data
    rates: tuple[RatePhase, ...] = ()  # from step 1 on, if the run has changes or is a fork
    wsd_decay: Decay = Decay.LINEAR
    z_loss: float = 0
    router_z_loss: float = 0
    no_weight_decay: tuple[str, ...] = ()  # ends of modules' paths
    optimizer_phases: tuple[OptimizerPhase, ...] = ()  # those that `changes` begin
    stopping_phases: tuple[StoppingPhase, ...] = ()
    objective: Objective = Objective.NEXT_TOKEN
    beta: float = 0.1

    def rate_phase(self, step: int) -> RatePhase:
        begun = [phase for phase in self.rates if phase.first_step <= step] or self.rates[:1]
        if begun:
            return begun[-1]
        lengths = self.warmup_steps, self.decay_steps
        return RatePhase(1, self.steps, self.lr, self.schedule, *lengths, self.min_lr, wsd_decay=self.wsd_decay)

    def early_stopping(self, step: int) -> EarlyStopping | None:
        return next((phase.rule for phase in reversed(self.stopping_phases) if phase.first_step <= step), None)

    def optimizer_phase(self, step: int) -> OptimizerPhase:
        first = self.betas, self.eps, self.weight_decay, self.clip_grad_norm, self.z_loss, self.router_z_loss
        begun = (phase for phase in reversed(self.optimizer_phases) if phase.first_step <= step)
        return next(begun, OptimizerPhase(1, *first))


@dataclass(frozen=True)
class Revision:
    """The commit that a revision of a model or data set on the hub stood for, when the run first read it."""

    name: str
    asked: str
    commit: str


@dataclass(frozen=True)
class SourcePlace:
    contents: str
    order: int | None
    taken: int  # in all its epochs
    rows: int  # of one epoch
    digest: str = ""  # of the rows that it holds for. Without one, it holds in proportion for any of those contents
    shuffles_blocks: bool = False
    inherited: Inherited | None = None
    head_start_rows: int = 0
    shift_rows: int = 0


@dataclass(frozen=True)
class CoolDown:
    after_step: int
    parent_lr: float  # the parent's `lr`
    rate: float  # what its schedule had left of that


@dataclass(frozen=True)
class Fork:
    """All that a run keeps of its parent, apart from the checkpoint."""

    step: int
    places: tuple[SourcePlace, ...]
    drawn: int  # rows, since the parent's mixture began
    counted: int  # rows that count towards `train.epochs`
    warmup_steps: int
    cool_down: CoolDown | None = None
    trained_spans: str | None = None  # a file under data/, with what its ancestors trained and its sources do not tell
    unlisted_sources: tuple[str, ...] | None = None  # of its ancestors, which that file lacks. None before format 4
    warmup_start: WarmupStart = WarmupStart()
    lr: float | None = None  # the parent's, at that step. None before format 4
    row_tokens: int | None = None  # which count towards `train.tokens`. None before format 4
    longest_seq_len: int = 0  # of its ancestors
    is_from_dcp: bool = False  # then only `step` and `unlisted_sources` count


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Samples:
    prompts: tuple[Prompt, ...]
    max_tokens: int
    stop_ids: tuple[int, ...]


@dataclass(frozen=True)
class RunConfig:
    run_id: str
    output: str
    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    revisions: tuple[Revision, ...] = ()
    fork: Fork | None = None
    transformers_version: str = ""  # that read its model and its data
    teacher: ModelConfig | None = None  # all of whose weights are frozen
    samples: Samples | None = None

    @property
    def parent_course(self) -> Fork | None:
        """None for a run whose batches and rates follow from its own spec alone, as after a DCP checkpoint."""
        return None if self.fork and self.fork.is_from_dcp else self.fork

    @property
    def of_teacher(self) -> "RunConfig":
        """The same run with the teacher as its model, which never computes in fp8."""
        assert self.teacher
        precision = Precision.BF16 if self.train.precision is Precision.FP8 else self.train.precision
        return replace(self, model=self.teacher, teacher=None, train=replace(self.train, precision=precision))

    @property
    def longest_seq_len(self) -> int:
        return max(self.data.seq_len, self.fork.longest_seq_len if self.fork else 0)


@dataclass(frozen=True)
class Evaluated:
    """The checkpoint that a command evaluates."""

    output: str
    run_id: str
    checkpoint: CheckpointId


@dataclass(frozen=True)
class CodeConfig:
    """Of a job that brings its own code. It has either a `command` or a `ray_train`."""

    run_id: str
    output: str
    workdir: str
    command: tuple[str, ...] = ()
    ray_train: str | None = None
    evaluates: Evaluated | None = None


AnyConfig = RunConfig | CodeConfig


def architecture_of(config: AnyConfig) -> Architecture | None:
    return config.model.architecture if isinstance(config, RunConfig) else None


def decays(found: Parameter, shape: Architecture, exempt_modules: Iterable[str]) -> bool:
    """Whether weight decay applies to it."""
    is_matrix = len(found.shape) > 1 and not found.name.endswith("bias") and found.role is not Role.SELECTION_BIAS
    return is_matrix and not shape.lies_in(found, exempt_modules)


def learning_rate(train: TrainConfig, step: int) -> float:
    return train.rate_phase(step).rate(step)
