"""The `data` and `tracking` sections of a spec."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue, Strict

from everstep.service.spec.fields import Auto, Count, CountOrZero, Number, PositiveOrZero, Section, Text, TokenCount

MAX_TEMPLATE_CHARACTERS = 1 << 18


class ColumnsSpec(Section):
    prompt: Text | None = None
    """The column that holds the user's question."""
    completion: Text | None = None
    """The column that holds the assistant's answer."""
    system: Text | None = None
    """The column that holds the system message."""
    input: Text | None = None
    """The column whose text follows the question after an empty line, as Alpaca's input does."""
    messages: Text | None = None
    """The column that holds the list of messages."""
    chosen: Text | None = None
    """The column that holds a pair's chosen answer."""
    rejected: Text | None = None
    """The column that holds a pair's rejected answer."""
    label: Literal[False] | Text | None = None
    """The column that says whether the answer is desirable, for KTO. With false, a column named `label` is not read."""


class SourceSpec(Section):
    path: Text
    """The source's location: a file, a folder or a glob, on a disk or in an object store; or a hub data set."""
    weight: PositiveOrZero | None = None
    """The source's share of the tokens, relative to the other weights. Without weights, sources mix by size."""
    name: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    """The name of the source's loss curve. Defaults to the end of its path."""
    max_epochs: Annotated[float, Field(gt=0, le=1e6), Number] | None = None
    """The most passes over a training source. It then leaves the mixture, and the other sources take its share."""
    text_column: Text | None = None
    """The column or field that holds the source's text. All others are then ignored. Defaults to `text`."""
    columns: ColumnsSpec | None = None
    """The columns that hold the parts of a chat, such as {prompt: question, completion: answer}."""
    dtype: Literal["uint8", "uint16", "uint32", "uint64", "int32", "int64"] | None = None
    """The type of the token ids in files that have no header, such as OLMo's .npy."""
    config: Text | None = None
    """The config to read, for a folder or hub data set whose card lists several."""
    split: Text | None = None
    """The split of a folder or hub data set. Defaults to train or, for data.eval, to validation or test."""
    revision: Text | None = None
    """The revision of a hub data set. It is pinned to a commit at the first start."""


Sources = Annotated[list[Text | SourceSpec], Field(min_length=1, max_length=1000)]
Share = Annotated[float, Field(gt=0, lt=1), Number]


def _unquoted_share(value: object) -> object:
    return float(value) if isinstance(value, str) and re.fullmatch(r"0?\.\d+", value) else value


class DataSpec(Section):
    train: Text | SourceSpec | Sources
    """The training data: a file, a folder, a glob, a hub data set or sample:python-stdlib.
    A list of those, or of {path, weight}, is a mixture."""
    eval: Annotated[
        Share | Annotated[Text, Strict()] | SourceSpec | Sources | None, BeforeValidator(_unquoted_share)
    ] = None
    """The held-out (validation) data: sources written as for data.train, or the fraction of data.train to hold out."""
    eval_tokens: TokenCount | Auto | Literal["all"] = "auto"
    """The most tokens that one evaluation reads, as a fixed sample of data.eval. auto is 10M, or a fork's parent's."""
    format: Literal["auto", "text", "chat", "tokens"] = "auto"
    """What the sources hold. With auto, the first record of each source decides."""
    chat_template: Annotated[str, Field(min_length=1, max_length=MAX_TEMPLATE_CHARACTERS)] | None = None
    """The chat template, as Jinja text or the path of a file. Defaults to the tokenizer's own."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Arguments for the chat template, such as enable_thinking. A record's own take precedence."""
    train_on: Literal["all_turns", "last_turn"] = "all_turns"
    """Which of the assistant's turns in a chat are trained."""
    seq_len: Count = 1024
    """The sequence length: the number of tokens in each row of a batch. Each side of a DPO pair may have that many."""
    pack: bool = True
    """Whether several documents or chats are packed into one row (sequence packing)."""
    separate_documents: bool = False
    """Whether packed text documents are masked from each other's attention. Packed chats always are."""
    too_long: Literal["cut", "drop", "fail"] = "cut"
    """What happens to a chat that is longer than seq_len: it is truncated or dropped, or the job fails.
    DPO and KTO never truncate, so `cut` refuses such an example."""
    skip: Annotated[list[tuple[Count, Count]], Field(max_length=10_000)] = []
    """The batch numbers to leave out of training, as inclusive ranges: [[first, last], ...]."""


class WandbSpec(Section):
    project: Text = "everstep"
    """The W&B project that holds the run."""
    entity: Text | None = None
    """The W&B team or user that owns the run. Defaults to that of the API key."""
    name: Text | None = None
    """The run's name in W&B. Defaults to the job's name."""
    group: Text | None = None
    """The W&B group in which the run is shown with others."""
    tags: list[Text] = []
    """The run's tags in W&B."""
    mode: Literal["online", "offline"] = "online"
    """Whether W&B gets the run live. offline writes output/wandb for `wandb sync`, and cannot use an object store."""
    base_url: Text | None = None
    """The URL of your own W&B server."""


class MlflowSpec(Section):
    uri: Text | None = None
    """The MLflow server's URL, or the absolute path of a folder. Defaults to MLFLOW_TRACKING_URI."""
    experiment: Text = "everstep"
    """The MLflow experiment that holds the run. It is created if it is missing."""
    name: Text | None = None
    """The run's name in MLflow. Defaults to the job's name."""
    tags: dict[str, str] = {}
    """The run's tags in MLflow."""


class TrackingSpec(Section):
    tensorboard: bool = True
    """Whether TensorBoard files are written to output/tensorboard: each second, or every 30 s to an object store."""
    norms_every_steps: CountOrZero = 100
    """The number of steps between measurements of each layer's norms and of the gradient noise scale. 0 is never."""
    wandb: WandbSpec | None = None
    """Settings for W&B; {} takes the defaults. W&B needs everstep[wandb], and WANDB_API_KEY among the secrets."""
    mlflow: MlflowSpec | None = None
    """Settings for MLflow, which needs everstep[mlflow]."""
