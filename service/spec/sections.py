"""The `data` and `tracking` sections of a spec."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue, Strict

from everstep.service.spec.fields import Count, Number, PositiveOrZero, Section, Text

MAX_TEMPLATE_CHARACTERS = 1 << 18


class SourceSpec(Section):
    path: Text
    """A file, a folder or a glob, also on a store; or a data set on the hub."""
    weight: PositiveOrZero | None = None
    """Its share of the tokens, relative to the other weights. Without weights, sources mix by their sizes."""
    config: Text | None = None
    """The config of a folder or hub data set whose card lists several."""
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
    """A file, a folder, a glob or a hub data set; a list of them, or of {path, weight}; or sample:python-stdlib."""
    eval: Annotated[
        Share | Annotated[Text, Strict()] | SourceSpec | Sources | None, BeforeValidator(_unquoted_share)
    ] = None
    """Held-out data: like train, or the fraction of train to hold out."""
    format: Literal["auto", "text", "chat", "tokens"] = "auto"
    """With auto, each source's first record shows it."""
    chat_template: Annotated[str, Field(min_length=1, max_length=MAX_TEMPLATE_CHARACTERS)] | None = None
    """Jinja text, or a file of it. By default the tokenizer's own."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Arguments for the chat template, such as enable_thinking. A record's own take precedence."""
    seq_len: Count = 1024
    """Tokens in a row."""
    pack: bool = True
    """With false, no two documents or chats share a row."""
    separate_documents: bool = False
    """With true, the texts that share a row do not attend to each other. Chats never do."""
    too_long: Literal["cut", "drop", "fail"] = "cut"
    """What becomes of a chat that is longer than seq_len."""
    skip: Annotated[list[tuple[Count, Count]], Field(max_length=10_000)] = []
    """[[first, last], ...] batch numbers to leave out."""


class WandbSpec(Section):
    project: Text = "everstep"
    """That the run goes into."""
    entity: Text | None = None
    """The team. By default that of the API key."""
    name: Text | None = None
    """Of the run. By default the job's."""
    group: Text | None = None
    """Of runs that are shown together."""
    tags: list[Text] = []
    """Of the run."""
    mode: Literal["online", "offline"] = "online"
    """With offline, the run is kept in the output's wandb folder, for `wandb sync`. Not on an object store."""
    base_url: Text | None = None
    """Of a server of your own."""


class MlflowSpec(Section):
    uri: Text | None = None
    """A server's URL, or the absolute path of a folder. By default MLFLOW_TRACKING_URI."""
    experiment: Text = "everstep"
    """It is made if it is missing."""
    name: Text | None = None
    """Of the run. By default the job's."""
    tags: dict[str, str] = {}
    """Of the run."""


class TrackingSpec(Section):
    tensorboard: bool = True
    """Writes event files to the output's tensorboard folder: each second, or every 30 s to an object store."""
    wandb: WandbSpec | None = None
    """Needs everstep[wandb], and WANDB_API_KEY among the secrets. {} turns it on with the defaults."""
    mlflow: MlflowSpec | None = None
    """Needs everstep[mlflow]."""
