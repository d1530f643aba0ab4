"""The job spec."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from everstep.service.spec.fields import (
    Auto,
    Count,
    CountOrZero,
    Fraction,
    Number,
    Percentage,
    Positive,
    PositiveOrZero,
    Section,
    Text,
    TokenCount,
)
from everstep.service.spec.sections import DataSpec, TrackingSpec
from everstep.workers.contract.config import Decay, Schedule

Argument = Annotated[str, Field(max_length=100_000, pattern=r"^[^\x00]*$")]
SamplePrompt = (
    Annotated[str, Field(max_length=20_000)] | Annotated[list[dict[str, str]], Field(min_length=1, max_length=100)]
)


class LoraSpec(Section):
    source: Text | None = Field(None, alias="from")
    """A PEFT adapter to go on from: a hub id or a folder. rank, alpha and targets then default to its own."""
    rank: Annotated[int, Field(ge=1, le=4096), Number] | Auto = 16
    """The rank of each LoRA adapter. auto is that of model.lora.from, or else 16."""
    alpha: Positive | Auto = "auto"
    """LoRA's alpha: each adapter's output is scaled by alpha / rank. With auto, alpha is twice the rank."""
    dropout: Fraction = 0.0
    """The share of each adapter's inputs that is dropped in training. The masks do not depend on the layout."""
    targets: Annotated[list[Text], Field(min_length=1)] | Literal["all-linear", "auto"] = "all-linear"
    """The linear layers to adapt, by the ends of their paths, such as q_proj; `experts` adapts MoE experts.
    all-linear adapts every linear layer but the head, the experts and the routers.
    auto is the layers of model.lora.from, or else all-linear."""
    train_modules: list[Text] = []
    """The modules to train in full beside LoRA, such as embed_tokens, lm_head or norm. Tied modules train together."""
    quantize: Literal["none", "nf4"] = "none"
    """How the frozen matrices of the blocks are held. nf4 is QLoRA's 4-bit NormalFloat, at 0.5625 bytes a weight."""

    @model_validator(mode="before")
    @classmethod
    def _follow_the_adapter(cls, given: Any) -> Any:
        return {"rank": "auto", "targets": "auto"} | given if isinstance(given, dict) and given.get("from") else given


class ModelSpec(Section):
    source: Text = Field(alias="from")
    """The model to train: a hub id, or a folder with config.json and any pretrained weights."""
    revision: Text = "main"
    """The branch, tag or commit of a hub model. It is pinned to a commit at the first start."""
    init: Literal["pretrained", "random"] = "pretrained"
    """The initial weights: the model's pretrained ones, or random ones built from its config alone."""
    scaled_init: bool = False
    """Whether random weights are scaled by depth, as Megatron's are: the output projections of attention and of the
    MLP get the config's deviation divided by sqrt(2 x layers)."""
    overrides: dict[str, Any] = {}
    """Values that replace those in the model's config.json, such as rope_theta or num_hidden_layers."""
    tokenizer: Text | None = None
    """The tokenizer: a hub id, a folder with tokenizer.json, or `bytes`. Defaults to the model's own."""
    tokenizer_revision: Text = "main"
    """The revision of a tokenizer that has a hub repository of its own. It is pinned to a commit at the first start."""
    new_tokens: Annotated[list[Text], Field(max_length=10_000)] | Literal["from_tokenizer"] = []
    """Tokens to add to the tokenizer. Their rows of the embedding and the head start from the mean, and train under
    LoRA too. from_tokenizer takes the tokens of model.tokenizer that the model has no rows for."""
    lora: LoraSpec | None = None
    """Settings for LoRA, which trains low-rank adapters and freezes the other weights. {} takes the defaults."""
    freeze: Annotated[list[Text], Field(max_length=1000)] = []
    """The weights to freeze, by patterns for parts of their paths, such as embed_tokens, layers.0-15 or mlp.*_proj."""
    train_only: Annotated[list[Text], Field(max_length=1000)] = []
    """The only weights to train, by the same patterns. All others are frozen."""
    trust_remote_code: bool = False
    """Whether the Python files that come with the model may run."""

    @property
    def adapter(self) -> str | None:
        return self.lora.source if self.lora else None


class BatchRamp(Section):
    start: Count
    """The global batch size of the first step, in rows."""
    steps: Count
    """The number of steps over which the batch grows linearly to global_batch_size."""


class EarlyStoppingSpec(Section):
    patience: Annotated[int, Field(ge=1, le=1_000_000), Number] = 3
    """The number of evaluations in a row with no improvement after which the run ends."""
    min_delta: PositiveOrZero = 0.0
    """An eval loss counts as an improvement only if it is more than this below the last one that did."""


class SamplesSpec(Section):
    prompts: Annotated[list[SamplePrompt], Field(min_length=1, max_length=16)]
    """The prompts, each as text or as a list of messages. Text is the user's turn if the run trains on chats."""
    max_tokens: Annotated[int, Field(ge=1, le=1024), Number] = 64
    """The most tokens that follow each prompt. Each costs a forward pass."""


def _as_samples(value: object) -> object:
    return {"prompts": value} if isinstance(value, list) else value


class TrainSpec(Section):
    steps: Count | None = None
    """The length of the run in optimizer steps. Set steps, epochs or tokens; with none, the run lasts one epoch."""
    epochs: Annotated[float, Field(gt=0, le=1e6), Number] | None = None
    """The length of the run in passes over the training data. It may be fractional."""
    tokens: TokenCount | None = None
    """The length of the run in tokens, such as 300B. Each row counts as data.seq_len, and the last batch is whole."""
    objective: Literal["auto", "next_token", "dpo", "kto", "distill"] = "auto"
    """What the run minimises. auto is distill with a teacher, dpo for pairs, kto for labelled answers, and otherwise
    next_token."""
    beta: Positive = 0.1
    """The beta of DPO and KTO. A higher one keeps the model nearer to its reference."""
    teacher: Text | None = None
    """The model to distill from: a hub id, or a folder. It needs the trained model's vocabulary."""
    global_batch_size: Count = 32
    """The number of rows (sequences) in each optimizer step, over all devices. It never depends on the layout."""
    batch_ramp: BatchRamp | None = None
    """A batch size ramp-up: the run begins with smaller batches."""
    micro_batch_size: Count | Auto = "auto"
    """The rows in one forward and backward pass on a device. Gradient accumulation makes up the global batch.
    With auto, the planner chooses up to 32,768 tokens on a GPU and 2,048 on a CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    """The precision of the forward and backward passes. auto is bf16 on GPUs that have it, and fp32 elsewhere."""
    seed: CountOrZero = 0
    """The random seed for the initial weights and the order of rows."""
    lr: PositiveOrZero | Auto = "auto"
    """The peak learning rate. auto is 6e-4 from random weights, 2e-5 from pretrained ones, and 2e-4 with LoRA.
    For DPO and KTO it is 1e-6, and 1e-5 with LoRA."""
    schedule: Schedule = Schedule.COSINE
    """The learning rate schedule; wsd is warmup-stable-decay. Every schedule begins with a linear warm-up."""
    warmup_steps: CountOrZero | Percentage | Auto = "auto"
    """The length of the learning rate's warm-up, in steps or as a share of the run's. auto is 5% of the steps, up to
    2,000. In a change or a fork, a number can start another warm-up."""
    decay_steps: CountOrZero | Auto = "auto"
    """The length of the learning rate's decay. cosine and linear decay right after the warm-up, and auto is all
    remaining steps. wsd decays at the end of the run, and auto is a fifth of the steps."""
    wsd_decay: Decay = Decay.LINEAR
    """The shape of the wsd schedule's decay."""
    min_lr: PositiveOrZero | Auto = "auto"
    """The learning rate at the end of the decay. auto is a tenth of lr."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """The optimizer. muon updates each matrix of the blocks with Muon and all else with AdamW, at the same lr."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """AdamW's beta1 and beta2."""
    eps: Positive = 1e-8
    """AdamW's epsilon, which is added to the denominator of each update."""
    weight_decay: PositiveOrZero = 0.1
    """The decoupled weight decay. It applies to matrices, and not to norms or biases."""
    no_weight_decay: Annotated[list[Text], Field(max_length=1000)] = []
    """The modules whose weights do not decay, by the ends of their paths, such as embed_tokens."""
    z_loss: PositiveOrZero = 0.0
    """The weight of the z-loss, which is the mean over trained tokens of the logits' squared log-sum-exp."""
    router_z_loss: PositiveOrZero = 0.0
    """The weight of the MoE routers' z-loss, which is the same mean for the routers' logits, averaged over layers."""
    clip_grad_norm: PositiveOrZero | None = 1.0
    """The global norm to which gradients are clipped. 0 or null turns clipping off."""
    eval_every_steps: Count | Percentage | Auto = "auto"
    """The number of steps between evaluations on data.eval, or a share of the run's steps. auto is a tenth of the run
    and at most 1,000 steps, but enough steps to train on three times the held-out rows."""
    early_stopping: EarlyStoppingSpec | None = None
    """Settings for early stopping, which ends the run once its eval loss no longer falls. {} takes the defaults."""
    samples: Annotated[
        SamplesSpec | None, BeforeValidator(_as_samples, json_schema_input_type=SamplesSpec | list[str] | None)
    ] = None
    """Prompts that the model answers at each evaluation. A list in place of this section is short for its prompts."""
    deterministic: bool = False
    """Whether GPUs use deterministic kernels. They are slower, and repeat a step bit for bit after a fault."""


class ParallelSpec(Section):
    tp: Count | Auto = "auto"
    """The tensor parallel (TP) size: how many ranks of one node split each layer."""
    pp: Count | Auto = "auto"
    """The pipeline parallel (PP) size: how many ranks divide the layers among them."""
    cp: Count | Auto = "auto"
    """The context parallel (CP) size: how many ranks split each row's tokens."""
    ep: Count | Auto = "auto"
    """The expert parallel (EP) size: how many ranks divide an MoE layer's experts among them."""
    zero: Annotated[int, Field(ge=0, le=3), Number] | Auto = "auto"
    """The ZeRO stage. 0 is DDP, 1 shards optimizer state, 2 also gradients, and 3 also weights, as FSDP does."""
    schedule: Literal["auto", "gpipe", "1f1b", "interleaved", "zero_bubble", "dualpipe"] = "auto"
    """The pipeline schedule, which orders the micro-batches' forward and backward passes."""
    recompute: Literal["auto", "none", "selective", "full"] = "auto"
    """Activation checkpointing: how much of the forward pass the backward pass recomputes, to save memory."""
    offload: Literal["none", "cpu", "disk"] = "none"
    """Where the master weights and the optimizer state are offloaded, to save device memory."""
    shard_size: Count | Auto = "auto"
    """The HSDP group size: how many ranks shard one copy of the state. The groups are replicas of each other."""
    compile: bool | Auto = "auto"
    """Whether each block is compiled with torch.compile. auto compiles only fp8 on GPUs, which is slow without it."""


class DeviceRange(Section):
    min: Count = 1
    """The fewest devices that the job trains on. The job waits in the queue until it has that many."""
    max: Count | None = None
    """The most devices that the job grows to. Defaults to as many as it can use."""


class ResourcesSpec(Section):
    devices: CountOrZero | DeviceRange | Auto = "auto"
    """The number of devices, or {min, max} for an elastic job. With auto, the job is elastic over the idle devices,
    but a command keeps the size of its first start. With 0, a command runs as one process on a node's CPUs."""
    gpu: Annotated[str, Field(max_length=63)] | None = None
    """The GPU model that the job needs, such as h100-80gb. Defaults to any."""
    labels: dict[str, str] = {}
    """The Ray node labels that each of the job's nodes must have."""
    spot: Literal["allow", "only", "never"] = "allow"
    """Whether the job runs on spot (preemptible) nodes."""
    spares: CountOrZero = 0
    """The number of idle nodes to hold as warm spares, which replace lost nodes."""


class CheckpointSpec(Section):
    every_steps: Count | Percentage | Auto = "auto"
    """The number of steps between checkpoints, or a share of the run's steps. auto follows the cost of a save and
    the rate of faults. The last step is always saved."""
    keep: Count = 3
    """How many of the latest checkpoints are kept. A few older ones are kept as well."""
    keep_every_steps: Count | None = None
    """The number of steps between milestone checkpoints, which are always written and never pruned."""
    keep_best: bool = True
    """Whether the step with the lowest loss on data.eval is saved and kept."""


class HealthSpec(Section):
    hang_timeout: Positive | Auto = "auto"
    """The seconds without progress on any rank that count as a hang. auto learns the limit from recent steps."""
    verify_every_steps: CountOrZero | Auto = "auto"
    """The number of steps between replays, which find silent data corruption. `auto` replays a sample of a step where
    that is cheaper. 0 also turns off each step's checksum."""
    on_spike: Literal["alert", "skip", "rollback", "suspend"] = "alert"
    """What the job does when the loss or the gradient norm spikes."""
    max_rollbacks: Count = 3
    """How often `on_spike: rollback` may go back in one run. The next spike then suspends the job."""
    on_non_finite: Literal["fail", "skip"] = "fail"
    """What the job does with a batch whose loss or gradients are NaN or infinite on every try."""


class ChangeSpec(Section):
    at_step: Count
    """The first step that uses the new values."""
    set: Annotated[dict[str, Any], Field(min_length=1)]
    """The new values by field, such as {train.lr: 1.0e-4}. The learning rate, AdamW's settings, clipping,
    z-losses, length, early stopping, batch size and data may change."""


class ForkSpec(Section):
    output: Text
    """The output folder or URL of the run to fork, or of a DCP checkpoint."""
    step: CountOrZero | None = None
    """The checkpoint step to fork from. Defaults to the latest. Of a DCP checkpoint, 0 takes only the weights."""
    generation: CountOrZero | None = None
    """The generation that saved the checkpoint. It tells a pinned checkpoint that a rollback has abandoned from a later
    one of the same step."""
    format: Literal["everstep", "dcp"] = "everstep"
    """What the folder holds: a run of Everstep's, or a torch.distributed.checkpoint (DCP). Reading a DCP checkpoint
    unpickles its metadata, which can run code."""
    wait: bool = False
    """Whether the fork waits for the job in that output to save the step or, with no step, to succeed."""

    @property
    def is_dcp(self) -> bool:
        return self.format == "dcp"


class WaitSpec(Section):
    output: Text
    """The output of the job to wait for."""
    step: Count | None = None
    """The step to wait for, which that job then saves and keeps. Without one, the wait is for the job's success."""


class Wait(NamedTuple):
    field: str
    output: str
    step: int | None


class EvaluatedSpec(Section):
    output: Text
    """The output of the run to evaluate."""
    step: Count
    """The checkpoint step to evaluate. The job waits for it."""
    generation: CountOrZero | None = None
    """The generation that saved the checkpoint. With one, the job does not wait, and takes no other checkpoint."""


class MilestoneJobSpec(Section):
    command: Annotated[list[Argument], Field(min_length=1)]
    """The program that evaluates the model in $(EVERSTEP_MODEL), and writes JSON files to $(EVERSTEP_RESULTS)."""
    workdir: Text | None = None
    """The folder in which the command runs. Defaults to the spec's folder."""
    env: dict[str, str] = {}
    """Environment variables for the command, beside the run's own env and secrets."""
    devices: CountOrZero = 1
    """The number of devices, on each of which the command runs. With 0, it runs as one process on a node's CPUs."""
    gpu: Annotated[str, Field(max_length=63)] | None = None
    """The GPU model that the command needs, such as l40s. Defaults to any."""
    labels: dict[str, str] = {}
    """The Ray node labels that each of the command's nodes must have."""


def _as_waits(value: object) -> object:
    given = value if isinstance(value, list) else [value]
    return [{"output": one} if isinstance(one, str | int) else one for one in given]


Waits = Annotated[
    list[WaitSpec],
    Field(max_length=100),
    BeforeValidator(_as_waits, json_schema_input_type=list[WaitSpec | str] | WaitSpec | str),
]


def _bare(field: str, section: type[Section]) -> BeforeValidator:
    return BeforeValidator(
        lambda value: {field: value} if isinstance(value, str | list) else value,
        json_schema_input_type=section | str | None,
    )


class JobSpec(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w.+ -]{0,99}$")]
    """The job's name. Use up to 100 letters, digits, spaces and any of ._+-, starting with a letter or digit."""
    output: Text | None = None
    """Where the run is stored: a folder that all nodes reach, or a URL such as s3://b/run. Defaults to runs/<name>."""
    priority: Annotated[int, Field(gt=-(2**31), lt=2**31), Number] = 0
    """The job's priority. A job with a higher one starts first, and may shrink or preempt jobs with a lower one."""
    env: dict[str, str] = {}
    """Environment variables for the trainers. On a service, most variables need the right to run code."""
    secrets: list[str] = []
    """The names of secrets stored with `everstep secret set`. The trainers get them as environment variables."""
    fork_from: ForkSpec | None = None
    """Another run's checkpoint, whose weights, optimizer state and position in the data this run begins with."""
    wait_for: Waits = []
    """The jobs that this one waits for, by their outputs. A string in place of an entry is short for its output."""
    milestone_job: MilestoneJobSpec | None = None
    """A command that evaluates each milestone and the last step, as a job of its own. Its numbers join the curves."""
    evaluates: EvaluatedSpec | None = None
    """The checkpoint that command evaluates, as a milestone's job does."""
    command: Annotated[list[Argument], Field(min_length=1)] | None = None
    """Your own program to run on each device, such as [python, train.py]. It replaces model, data and train."""
    resume_command: Annotated[list[Argument], Field(min_length=1)] | Literal["same"] | None = None
    """The command that restarts your program from its own checkpoint, or `same` to run command again.
    An interruption fails a program that has no resume_command and does not use Loop."""
    ray_train: Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+$")] | None = None
    """Your own Ray Train loop, written as module:function. It replaces model, data and train."""
    workdir: Text | None = None
    """The folder in which command or ray_train runs. Defaults to the spec's folder."""
    given_model: Annotated[ModelSpec | None, _bare("from", ModelSpec)] = Field(None, alias="model")
    """The model to train. A string in place of this section is short for model.from."""
    given_data: Annotated[DataSpec | None, _bare("train", DataSpec)] = Field(None, alias="data")
    """The data to train on. A string or a list in place of this section is short for data.train."""
    train: TrainSpec = TrainSpec()
    """The run's length, batch size, precision and optimizer."""
    changes: Annotated[list[ChangeSpec], Field(max_length=1000)] = []
    """Changes to the run's settings, each in force from a given step on."""
    parallel: ParallelSpec = ParallelSpec()
    """The parallel layout. It changes speed and memory, and never the losses."""
    resources: ResourcesSpec = ResourcesSpec()
    """The devices that the job runs on. A device is a GPU, or one Ray CPU on a cluster with no GPUs."""
    checkpoint: CheckpointSpec = CheckpointSpec()
    """How often checkpoints are written to storage, and which are kept."""
    health: HealthSpec = HealthSpec()
    """How faults are detected, and what the job does with a bad batch."""
    tracking: TrackingSpec = TrackingSpec()
    """The experiment trackers that receive the job's metrics."""

    @property
    def brings_code(self) -> bool:
        return bool(self.command or self.ray_train)

    @property
    def waits(self) -> list[Wait]:
        """All that must happen before the job is prepared."""
        waits, fork = [Wait("wait_for", one.output, one.step) for one in self.wait_for], self.fork_from
        is_awaited = fork and fork.step and not fork.is_dcp and any(wait.output == fork.output for wait in waits)
        if fork and (fork.wait or is_awaited):
            waits.append(Wait("fork_from", fork.output, fork.step))
        if self.evaluates and self.evaluates.generation is None:
            waits.append(Wait("evaluates", self.evaluates.output, self.evaluates.step))
        return waits

    @property
    def needed_steps(self) -> set[tuple[str, int]]:
        """The outputs and steps of the checkpoints that other jobs are to save and keep for it."""
        named: list[Wait | EvaluatedSpec] = [*self.waits, *([self.evaluates] if self.evaluates else [])]
        return {(one.output, one.step) for one in named if one.step}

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
        """The largest global batch size of any step, which the layout must hold."""
        sizes: list[int] = [change.set.get("train.global_batch_size", 0) for change in self.changes]
        return max([self.train.global_batch_size, *sizes])

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
