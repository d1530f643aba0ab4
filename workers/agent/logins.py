"""Keeps the logins of the account that runs a job's processes from the libraries in them."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from everstep.workers.contract.launch import Login
from everstep.workers.storage.hub_access import environment_for, token_of, unused_path

_WANDB = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")
_MLFLOW = tuple(f"MLFLOW_TRACKING_{name}" for name in ("TOKEN", "USERNAME", "PASSWORD", "AUTH", "CLIENT_CERT_PATH"))
_DATABRICKS = ("DATABRICKS_TOKEN", "DATABRICKS_PASSWORD", "DATABRICKS_CLIENT_SECRET")  # what `mlflow.login` uses
_ADDRESS_WITHOUT_LOGIN = re.compile(r"https?://[^@]+|(file://)?/.*")


def with_own_logins(variables: Mapping[str, str], withheld: Collection[Login]) -> dict[str, str]:
    """What to lay over os.environ for a job whose `env` and secrets are `variables`."""
    hiding = hiding_tracker_logins(withheld)
    if Login.MLFLOW in withheld:
        hiding |= _shadowing_mlflow_file(variables)
    return environment_for(token_of(variables, withheld)) | hiding | dict(variables)


def hiding_tracker_logins(withheld: Collection[Login]) -> dict[str, str]:
    hiding: dict[str, str] = {}
    if Login.WANDB in withheld:
        hiding |= dict.fromkeys(_WANDB, "")
        hiding["WANDB_CONFIG_DIR"] = str(unused_path("wandb"))
        hiding["WANDB_CREDENTIALS_FILE"] = str(unused_path("wandb") / "credentials.json")
    if Login.MLFLOW in withheld:
        hiding |= dict.fromkeys(_MLFLOW, "") | {"MLFLOW_TRACKING_AWS_SIGV4": "false"}
        hiding |= dict.fromkeys(_DATABRICKS, "") | {"DATABRICKS_CONFIG_FILE": str(unused_path("databrickscfg"))}
        if not _ADDRESS_WITHOUT_LOGIN.fullmatch(os.environ.get("MLFLOW_TRACKING_URI", "/")):
            hiding["MLFLOW_TRACKING_URI"] = ""
    if hiding:  # both libraries read it
        hiding["NETRC"] = str(unused_path("netrc"))
    return hiding


def _shadowing_mlflow_file(variables: Mapping[str, str]) -> dict[str, str]:
    """MLflow takes whatever its variables leave empty from ~/.mlflow/credentials, and no variable names another file.

    Only where there is one, since MLflow prefers any name and password to a job's own token.
    """
    home = Path(os.path.expanduser("~"))
    if Path(variables.get("HOME", home)) != home or not os.path.exists(home / ".mlflow/credentials"):
        return {}
    return dict.fromkeys(("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"), "withheld")
