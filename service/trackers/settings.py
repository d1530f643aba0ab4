"""Checks a spec's trackers, resolves their settings, and loads their libraries."""

import importlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from everstep.service.spec.sections import TrackingSpec
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.launch import Login
from everstep.workers.storage.paths import storage_path

# Set last, so that no job turns them back on.
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}


def load_library(package: str, environment: Mapping[str, str]) -> Any:
    """The job's other variables stay out: they would change how the controller itself reaches storage and Ray."""
    own = {name: value for name, value in environment.items() if name.startswith(f"{package.upper()}_")}
    os.environ.update(own | _NO_TELEMETRY)
    return importlib.import_module(package)


def ignore_mlflow_login_file() -> None:
    """MLflow prefers ~/.mlflow/credentials to a token, and has no public way to name another file."""
    credentials: Any = importlib.import_module("mlflow.utils.credentials")
    credentials._get_credentials_path = lambda: os.devnull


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


_SERVER = re.compile(r"https?://[^/@\s]+(/\S*)?")
_NO_PASSWORD = "with no user or password in it: those belong in secrets"


def check_tracking(spec: TrackingSpec, output: str | None = None) -> None:
    wandb, mlflow = spec.wandb, spec.mlflow
    for package, section in (("wandb", wandb), ("mlflow", mlflow)):
        if section and find_spec(package) is None:
            raise InputError(
                f"tracking.{package} needs a package that is not installed. Run: pip install 'everstep[{package}]'"
            )
    if wandb and wandb.base_url and not _SERVER.fullmatch(wandb.base_url):
        raise InputError(f"tracking.wandb.base_url must be an http(s) URL, {_NO_PASSWORD}.")
    if wandb and wandb.mode == "offline" and output and storage_path(output).is_remote:
        raise InputError("tracking.wandb.mode is offline, which needs an output on a file system. Make it online.")
    if mlflow and mlflow.uri and not (_SERVER.fullmatch(mlflow.uri) or mlflow.uri.startswith(("/", "file:///"))):
        raise InputError(f"tracking.mlflow.uri must be a folder's absolute path, or an http(s) URL {_NO_PASSWORD}.")


def needs_code_right(spec: TrackingSpec) -> list[str]:
    """The fields in use that have the controller contact a host, or write a path, of the user's choosing."""
    addresses = {
        "tracking.wandb.base_url": spec.wandb and spec.wandb.base_url,
        "tracking.mlflow.uri": spec.mlflow and spec.mlflow.uri,
    }
    return [field for field, address in addresses.items() if address]
