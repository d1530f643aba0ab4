"""The `tracking` section of a spec."""

from typing import Literal

from everstep.service.spec.fields import Section, Text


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
