"""Loads a tracker's library, which is an extra and reads its switches from the environment."""

import importlib
import os
from collections.abc import Mapping
from typing import Any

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
