"""What the REST API answers. These types are its OpenAPI schemas, and the client returns them as plain dictionaries."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

State = Literal["queued", "starting", "running", "recovering", "suspended", "succeeded", "failed", "cancelled"]
Role = Literal["viewer", "user", "admin"]
Login = Literal["huggingface", "wandb", "mlflow"]


class _Answer(TypedDict):
    pass


_Answer.__pydantic_config__ = {"use_attribute_docstrings": True}  # type: ignore[attr-defined]  # the client loads no pydantic


class _Split(_Answer):
    dp: int
    tp: int
    pp: int
    cp: int
    ep: int
    zero: int
    micro_batch_size: int
    schedule: str
    recompute: str


class Layout(_Split):
    offload: str
    compile: bool
    shard_size: int | None
    row_shares: list[int]


class TimeParts(_Answer):
    compute: float
    communication: float
    bubble: float
    data: float
    checkpoint: float


class SavedStep(_Answer):
    step: int
    time: float
    seconds: float


class Act(_Answer):
    id: str
    kind: str
    user: str
    step: int | None
    settings: dict[str, Any] | None
    skip: list[list[int]]
    steps: int
    revives: bool


class Checkpoint(_Answer):
    step: int
    pinned: bool
    time: float | None
    generation: int
    abandoned: bool
    """Whether a rollback has set it aside. It is then listed while it is pinned, and can only be forked."""


class Job(_Answer):
    id: str
    name: str
    owner: str
    priority: int
    state: State
    wish: Literal["run", "suspend", "pause", "cancel"]
    """The state that was last asked of the job. The job may take until the end of a step to reach it."""
    reason: str | None
    output: str
    created_at: float
    ended_at: float | None
    step: int
    total_steps: int | None
    seconds_left: float | None
    layout: Layout | None
    devices: int
    held_devices: int
    """The devices that are reserved for the job. That includes its spares, and those that it keeps while it waits."""
    standbys: int
    """How many standby trainers are ready to take over a device."""
    spares: list[str]
    """The ids of the nodes that are warm, and ready to stand in."""
    generation: int
    loss: float | None
    eval_loss: float | None
    """The held-out loss at the last evaluation."""
    best_step: int | None
    """The trained step with the lowest held-out loss."""
    best_eval_loss: float | None
    tokens_per_second: float | None
    step_seconds: float | None
    mfu: float | None
    goodput: float | None
    peak_memory_bytes: int | None
    """The peak memory of the fullest device."""
    step_parts: TimeParts | None
    """Where a recent step's seconds went, as a mean over the ranks."""
    time_spent: TimeParts
    """Where the seconds of all steps went, as a mean over the ranks."""
    recovery_seconds: float
    faults: dict[str, int]
    """The number of faults of each cause."""
    checkpoint: SavedStep | None
    """The last checkpoint that this job made, and that has not been set aside."""
    acts: list[Act]
    """The operations that users have asked for, and that are not done yet."""
    run_id: str | None
    """The run that the job trains, as run.json and an export's everstep.json name it."""
    taken_over_by: str | None
    """The job that took over this job's output."""


class Step(_Answer):
    step: int
    batch: int
    time: float
    loss: float | None  # null only where a job's own code does not report it
    grad_norm: float | None
    lr: float | None
    tokens: int
    generation: int
    seconds: float
    verified_step: NotRequired[int]
    mfu: NotRequired[float | None]
    peak_memory_bytes: NotRequired[int | None]
    eval_loss: NotRequired[float]
    balance_loss: NotRequired[float]
    expert_load: NotRequired[float]
    loss_scale: NotRequired[float]
    milestone: NotRequired[bool]
    best: NotRequired[bool]
    tokens_trained: NotRequired[int]
    z_loss: NotRequired[float]
    router_z_loss: NotRequired[float]
    max_logit: NotRequired[float]
    noise_scale: NotRequired[float]
    source_losses: NotRequired[dict[str, float]]
    eval_losses: NotRequired[dict[str, float]]
    weight_norms: NotRequired[dict[str, float]]
    grad_norms: NotRequired[dict[str, float]]
    chosen_reward: NotRequired[float]
    rejected_reward: NotRequired[float]
    reward_margin: NotRequired[float]
    reward_accuracy: NotRequired[float]
    kl: NotRequired[float]
    eval_rewards: NotRequired[dict[str, float]]
    metrics: NotRequired[dict[str, float]]


class Event(_Answer):
    """Only the commonest of the fields that depend on its kind are named."""

    time: float
    kind: str
    step: int
    message: str
    cause: NotRequired[str]
    rank: NotRequired[int | None]
    node_id: NotRequired[str | None]
    device: NotRequired[str | None]
    evidence: NotRequired[dict[str, Any]]
    layout: NotRequired[Layout]
    because: NotRequired[str]
    unasked: NotRequired[bool]
    source: NotRequired[str | None]
    seconds: NotRequired[float]
    steps_lost: NotRequired[int | None]
    act: NotRequired[str]
    user: NotRequired[str | None]


class LogLine(_Answer):
    time: float
    rank: int | None
    text: str


class Worker(_Answer):
    rank: int
    node_id: str
    device: str
    pid: int
    dp: int
    tp: int
    pp: int
    cp: int
    peak_memory_bytes: int | None
    utilisation: float | None
    temperature_celsius: float | None


class Node(_Answer):
    id: str
    address: str
    devices: list[str]
    state: str
    """One of ready, cordoned, draining, drained, preempted and quarantined."""
    quarantined: dict[str, str]
    """The reason for each quarantined device."""
    holders: dict[str, str]
    """The id of the job that holds each device."""
    strikes: dict[str, int]
    """The number of strikes that count against each device. The node's own are under the empty name."""
    gpu: str | None
    zone: str | None
    rack: str | None
    spot: bool
    labels: dict[str, str]


class NodeEvent(_Answer):
    id: int
    time: float
    kind: Literal["strike", "quarantine", "retest", "cordon", "drain", "uncordon"]
    node_id: str
    """The node's id at that time."""
    device: str
    """Empty for the whole node."""
    status: Literal["counts", "cleared", "expired", "pending", "passed", "failed"] | None
    """What has become of a strike or a retest."""
    message: str
    cause: str | None
    """The cause of the job's fault."""
    job: str | None
    user: str | None


class Rights(TypedDict, total=False):
    role: Role
    max_devices: int | None
    max_priority: int | None
    max_upload_bytes: int | None
    may_run_code: bool
    may_read_logs: bool
    shared_logins: list[Login]


class User(_Answer):
    name: str
    role: Role
    max_devices: int | None
    max_priority: int | None
    max_upload_bytes: int | None
    may_run_code: bool
    may_read_logs: bool
    shared_logins: list[Login]


class Volume(_Answer):
    location: str
    total_bytes: int
    free_bytes: int


class UserUploads(_Answer):
    user: str
    size_bytes: int
    quota_bytes: int | None


class Disk(_Answer):
    volumes: list[Volume]
    uploads: list[UserUploads]
    caches: dict[str, int]
    """The bytes in each part of the service's own cache. Only admins get them."""
    database_bytes: int | None


class JobUsage(_Answer):
    job: str
    name: str
    owner: str
    state: State | Literal["deleted"]
    output: str
    checkpoint_bytes: int
    abandoned_bytes: int
    """In checkpoints that no resume takes, as after a rollback."""
    export_bytes: int
    log_bytes: int
    """In the output and in the database."""
    other_bytes: int
    problem: str | None
    """Why the output could not be measured."""


class Removal(_Answer):
    kind: Literal["checkpoint", "upload", "export", "log", "cache", "output"]
    location: str
    size_bytes: int
    job: str | None


class Cleaning(_Answer):
    dry_run: bool
    removed: list[Removal]
    problems: list[str]
    """A sentence for each place that is left, and why."""


class Token(_Answer):
    id: str
    user: str
    created_at: float


class NewToken(_Answer):
    id: str
    token: str
    created_at: float
    user: User


class Secret(_Answer):
    name: str
    updated_at: float


class PlannedLayout(_Split):
    shard_size: int
    devices: int
    memory_bytes: int
    memory_parts: dict[str, int]
    step_seconds: float
    step_parts: dict[str, float]
    tokens_per_second: float
    mfu: float
    days: float | None
    dollars: float | None
    runs_in_everstep: bool


class PlannedProtection(_Answer):
    summary: str
    """Where the job recovers from."""
    host_bytes: int
    """The host memory that its snapshots take on the fullest node."""
    budget_bytes: int
    """The most that they may take."""
    next_level: str | None
    """What more host memory would give."""
    next_level_host_bytes: int | None
    """The host memory that a node needs for that, in all."""
    standby_bytes: int
    """The memory of a standby trainer on each device, or 0 if there is none."""


class PlanReport(_Answer):
    parameters: int
    cluster: str
    precision: str
    tokens: int | None
    price: float
    """Dollars for one device and hour."""
    layouts: list[PlannedLayout]
    """The layouts that fit, fastest first."""
    why: str
    """Why the first layout wins, or why none fits."""
    notes: list[str]
    changes: list[str]
    """Changes that would each let Everstep run the job, smallest first."""
    protection: PlannedProtection | None
    """The protection that the first layout gets."""
