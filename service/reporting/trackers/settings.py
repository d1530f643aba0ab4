"""What a controller is told about a job's trackers."""

from dataclasses import dataclass

from everstep.service.spec.tracking_schema import TrackingSpec
from everstep.workers.contract.logins import Login


@dataclass(frozen=True)
class WandbSettings:
    project: str
    entity: str | None
    name: str | None
    group: str | None
    tags: tuple[str, ...]
    is_offline: bool
    base_url: str | None


@dataclass(frozen=True)
class MlflowSettings:
    uri: str | None
    experiment: str
    name: str | None
    tags: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class TrackingSettings:
    tensorboard: bool = True
    wandb: WandbSettings | None = None
    mlflow: MlflowSettings | None = None
    withheld_logins: tuple[Login, ...] = ()


def tracking_settings(spec: TrackingSpec, withheld_logins: tuple[Login, ...] = ()) -> TrackingSettings:
    wandb = mlflow = None
    if run := spec.wandb:
        is_offline = run.mode == "offline"
        wandb = WandbSettings(run.project, run.entity, run.name, run.group, tuple(run.tags), is_offline, run.base_url)
    if store := spec.mlflow:
        mlflow = MlflowSettings(store.uri, store.experiment, store.name, tuple(store.tags.items()))
    return TrackingSettings(spec.tensorboard, wandb, mlflow, withheld_logins)
