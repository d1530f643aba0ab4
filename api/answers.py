"""The types of what the client returns. They are plain dictionaries, as the REST API gives them."""

from typing import Any, Literal, NotRequired, TypedDict

State = Literal["queued", "starting", "running", "recovering", "suspended", "succeeded", "failed", "cancelled"]
Role = Literal["viewer", "user", "admin"]
Login = Literal["huggingface", "wandb", "mlflow"]


class _Split(TypedDict):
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


class TimeParts(TypedDict):
    compute: float
    communication: float
    bubble: float
    data: float
    checkpoint: float


class SavedStep(TypedDict):
    step: int
    time: float
    seconds: float


class Act(TypedDict):
    id: str
    kind: str
    user: str
    step: int | None
    settings: dict[str, Any] | None
    skip: list[list[int]]
    steps: int
    revives: bool


class Checkpoint(TypedDict):
    step: int
    pinned: bool
    time: float | None


class Job(TypedDict):
    id: str
    name: str
    owner: str
    priority: int
    state: State
    wish: str
    reason: str | None
    output: str
    created_at: float
    ended_at: float | None
    step: int
    total_steps: int | None
    seconds_left: float | None
    layout: Layout | None
    devices: int
    spares: list[str]
    generation: int
    loss: float | None
    tokens_per_second: float | None
    step_seconds: float | None
    mfu: float | None
    goodput: float | None
    peak_memory_bytes: int | None
    step_parts: TimeParts | None
    time_spent: TimeParts
    recovery_seconds: float
    faults: dict[str, int]
    checkpoint: SavedStep | None
    acts: list[Act]
    run_id: str | None
    taken_over_by: str | None


class Step(TypedDict):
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
    metrics: NotRequired[dict[str, float]]


class Event(TypedDict):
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
    source: NotRequired[str]
    seconds: NotRequired[float]
    steps_lost: NotRequired[int]
    act: NotRequired[str]
    user: NotRequired[str]


class LogLine(TypedDict):
    time: float
    rank: int | None
    text: str


class Worker(TypedDict):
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


class Node(TypedDict):
    id: str
    address: str
    devices: list[str]
    state: str
    quarantined: dict[str, str]
    holders: dict[str, str]
    gpu: str | None
    zone: str | None
    rack: str | None
    spot: bool
    labels: dict[str, str]


class Rights(TypedDict, total=False):
    role: Role
    max_devices: int | None
    max_priority: int | None
    may_run_code: bool
    may_read_logs: bool
    shared_logins: list[Login]


class User(TypedDict):
    name: str
    role: Role
    max_devices: int | None
    max_priority: int | None
    may_run_code: bool
    may_read_logs: bool
    shared_logins: list[Login]


class Token(TypedDict):
    id: str
    user: str
    created_at: float


class NewToken(TypedDict):
    id: str
    token: str
    created_at: float
    user: User


class Secret(TypedDict):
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


class PlanReport(TypedDict):
    parameters: int
    cluster: str
    precision: str
    tokens: int | None
    price: float
    layouts: list[PlannedLayout]
    why: str
    notes: list[str]
    changes: list[str]
