"""The job spec."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from everstep.service.spec.fields import (
    Auto,
    Count,
    CountOrZero,
    Fraction,
    Number,
    Positive,
    PositiveOrZero,
    Section,
    Text,
)
from everstep.service.spec.sections import DataSpec, TrackingSpec
from everstep.workers.contract.config import Schedule

Argument = Annotated[str, Field(max_length=100_000, pattern=r"^[^\x00]*$")]


class LoraSpec(Section):
    rank: Annotated[int, Field(ge=1, le=4096), Number] = 16
    """Of each adapter."""
    alpha: Positive | Auto = "auto"
    """The adapters' output is scaled by alpha / rank. With auto, twice the rank."""
    targets: Annotated[list[Text], Field(min_length=1)] | Literal["all-linear"] = "all-linear"
    """Ends of linear layers' paths, such as q_proj, or `experts`. all-linear omits the head, experts and routers."""
    train_modules: list[Text] = []
    """Modules that are trained in full, such as embed_tokens, lm_head or norm. Tied ones are trained together."""


class ModelSpec(Section):
    source: Text = Field(alias="from")
    """A hub id, or a folder with config.json (and weights)."""
    revision: Text = "main"
    """Of a hub model. It is pinned to a commit at the first start."""
    init: Literal["pretrained", "random"] = "pretrained"
    """With random, the config alone is used."""
    overrides: dict[str, Any] = {}
    """Replaces values of config.json."""
    tokenizer: Text | None = None
    """A hub id, a folder with tokenizer.json, or bytes. By default the model's own."""
    tokenizer_revision: Text = "main"
    """The revision of a tokenizer that has a hub repository of its own. It is pinned to a commit at the first start."""
    lora: LoraSpec | None = None
    """Trains low-rank adapters, and leaves the other weights as they are."""
    trust_remote_code: bool = False
    """Lets the model's own Python files run."""


class BatchRamp(Section):
    start: Count
    """Rows in the first step."""
    steps: Count
    """The batch grows evenly, and is whole after this many steps."""


class TrainSpec(Section):
    steps: Count | None = None
    """Or epochs; with neither, one epoch."""
    epochs: Annotated[float, Field(gt=0, le=1e6), Number] | None = None
    """It may be fractional."""
    global_batch_size: Count = 32
    """Rows in a step. It never depends on the layout."""
    batch_ramp: BatchRamp | None = None
    """Begins with smaller batches."""
    micro_batch_size: Count | Auto = "auto"
    """Rows in one pass. With auto, the planner chooses, up to 32,768 tokens on a GPU and 2,048 on a CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    """With auto, bf16 on GPUs that have it, and fp32 elsewhere."""
    seed: CountOrZero = 0
    """For the initial weights and the order of rows."""
    lr: PositiveOrZero | Auto = "auto"
    """AdamW's peak rate. With auto, 6e-4 from random weights, 2e-5 from pretrained ones, and 2e-4 with LoRA."""
    schedule: Schedule = Schedule.COSINE
    """Of the learning rate. Each begins with a linear warm-up."""
    warmup_steps: CountOrZero | Auto = "auto"
    """With auto, 5% of the steps, up to 2,000."""
    decay_steps: CountOrZero | Auto = "auto"
    """With cosine and linear, those after the warm-up: by default all. With wsd, the last: by default a fifth."""
    min_lr: PositiveOrZero | Auto = "auto"
    """Where the decay ends. With auto, a tenth of lr."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """AdamW's decay of its two moments."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: PositiveOrZero = 0.1
    """On matrices; none on norms."""
    clip_grad_norm: PositiveOrZero | None = 1.0
    """0 or null turns clipping off."""
    eval_every_steps: Count | Auto = "auto"
    """How often the loss on data.eval is measured. With auto, a tenth of the run and at most 1,000 steps, but far
    enough apart to train on three times the held-out rows."""
    deterministic: bool = False
    """Deterministic GPU kernels: slower, and bit for bit after a fault."""


class ParallelSpec(Section):
    tp: Count | Auto = "auto"
    """Tensor parallelism: the ranks of a node that share each layer."""
    pp: Count | Auto = "auto"
    """Pipeline parallelism: the ranks that share the layers."""
    cp: Count | Auto = "auto"
    """Context parallelism: the ranks that share each row."""
    ep: Count | Auto = "auto"
    """Expert parallelism: the ranks that share the experts."""
    zero: Annotated[int, Field(ge=0, le=3), Number] | Auto = "auto"
    """ZeRO's stage: 1 shards the moments, 2 also the gradients, and 3 also the weights."""
    schedule: Literal["auto", "gpipe", "1f1b", "interleaved", "zero_bubble", "dualpipe"] = "auto"
    """The order of a pipeline's passes."""
    recompute: Literal["auto", "none", "selective", "full"] = "auto"
    """What the backward pass computes again, to save memory."""
    offload: Literal["none", "cpu", "disk"] = "none"
    """Where the master weights and the moments go, to leave the device."""
    shard_size: Count | Auto = "auto"
    """The ranks across which ZeRO cuts one copy of the state. Several such groups are replicas of each other."""
    compile: bool = False
    """Compiles each block with torch.compile."""


class DeviceRange(Section):
    min: Count = 1
    """The job waits until it has as many."""
    max: Count | None = None
    """By default as many as it can use."""


class ResourcesSpec(Section):
    devices: Count | DeviceRange | Auto = "auto"
    """A number, or a range for an elastic job. With auto, elastic over what is idle; a command keeps its first size."""
    gpu: Annotated[str, Field(max_length=63)] | None = None
    """The model of GPU, such as h100-80gb. By default any."""
    labels: dict[str, str] = {}
    """Ray node labels that its nodes must have."""
    spot: Literal["allow", "only", "never"] = "allow"
    """Whether it runs on nodes that may be taken back."""
    spares: CountOrZero = 0
    """Further nodes that are held and kept warm, if they are idle."""


class CheckpointSpec(Section):
    every_steps: Count | Auto = "auto"
    """With auto, it follows the cost of a save and the rate of faults. The last step is always saved."""
    keep: Count = 3
    """How many of the newest stay, beside some older ones."""
    keep_every_steps: Count | None = None
    """Milestones: these are always written, and never pruned."""


class HealthSpec(Section):
    hang_timeout: Positive | Auto = "auto"
    """Seconds without progress on any rank."""
    verify_every_steps: CountOrZero | Auto = "auto"
    """How often a step is replayed to find silent corruption. 0 also turns off each step's check of the state."""
    on_spike: Literal["alert", "skip", "suspend"] = "alert"
    """What to do when the loss or the gradient norm leaps."""
    on_non_finite: Literal["fail", "skip"] = "fail"
    """What to do with a batch whose loss or gradients are NaN or infinite each time."""


class ChangeSpec(Section):
    at_step: Count
    """The first step that it holds for."""
    set: Annotated[dict[str, Any], Field(min_length=1)]
    """New values, such as {train.lr: 1.0e-4}: of the learning rate, length, batch size or data.train."""


class ForkSpec(Section):
    output: Text
    """That of the run to go on from."""
    step: CountOrZero | None = None
    """Of one of its checkpoints. By default the newest."""


def _bare(field: str, section: type[Section]) -> BeforeValidator:
    return BeforeValidator(
        lambda value: {field: value} if isinstance(value, str | list) else value,
        json_schema_input_type=section | str | None,
    )


class JobSpec(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w.+ -]{0,99}$")]
    """Use up to 100 letters, digits, spaces and any of ._+-, starting with a letter or digit."""
    output: Text | None = None
    """A folder that all nodes reach, or a URL such as s3://bucket/run. By default runs/<name>."""
    priority: Annotated[int, Field(gt=-(2**31), lt=2**31), Number] = 0
    """Higher starts first, and may shrink or suspend lower."""
    env: dict[str, str] = {}
    """Environment variables of the trainers. On a service, most need the right to run code."""
    secrets: list[str] = []
    """Names of values stored with `everstep secret set`. The trainers get them as environment variables."""
    fork_from: ForkSpec | None = None
    """Begins with the weights, optimizer and place in the data of another run's checkpoint."""
    command: Annotated[list[Argument], Field(min_length=1)] | None = None
    """A program to run on each device, such as [python, train.py], in place of model, data and train."""
    resume_command: Annotated[list[Argument], Field(min_length=1)] | Literal["same"] | None = None
    """How to start command again: same, or a command that resumes. Without it or Loop, an interrupted job stops."""
    ray_train: Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+$")] | None = None
    """A Ray Train loop, as module:function, in place of model, data and train."""
    workdir: Text | None = None
    """Where either runs. By default the spec's folder."""
    given_model: Annotated[ModelSpec | None, _bare("from", ModelSpec)] = Field(None, alias="model")
    """Text alone is short for model.from."""
    given_data: Annotated[DataSpec | None, _bare("train", DataSpec)] = Field(None, alias="data")
    """Text alone, or a list, is short for data.train."""
    train: TrainSpec = TrainSpec()
    """The length, the batch and the optimizer."""
    changes: Annotated[list[ChangeSpec], Field(max_length=1000)] = []
    """Each is in force from its step on."""
    parallel: ParallelSpec = ParallelSpec()
    """The layout. It changes speed and memory, and never the losses."""
    resources: ResourcesSpec = ResourcesSpec()
    """A device is a GPU, or one Ray CPU on a cluster with no GPUs."""
    checkpoint: CheckpointSpec = CheckpointSpec()
    """What is written to storage."""
    health: HealthSpec = HealthSpec()
    """How faults are found, and what follows a bad batch."""
    tracking: TrackingSpec = TrackingSpec()
    """Where the curves go."""

    @property
    def brings_code(self) -> bool:
        return bool(self.command or self.ray_train)

    @property
    def restart_command(self) -> tuple[str, ...]:
        """`resume_command`, spelt out. Empty if there is none."""
        return tuple((self.command if self.resume_command == "same" else self.resume_command) or ())

    @property
    def model(self) -> ModelSpec:
        assert self.given_model, "a job that brings code has none"
        return self.given_model

    @property
    def data(self) -> DataSpec:
        assert self.given_data, "a job that brings code has none"
        return self.given_data

    @property
    def largest_batch_size(self) -> int:
        """The layout must hold it."""
        sizes: list[int] = [change.set.get("train.global_batch_size", 0) for change in self.changes]
        return max([self.train.global_batch_size, *sizes])

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
