"""Keeps the logins of the account that runs a job's processes from the libraries in them."""

import os
import re
from collections.abc import Collection, Mapping

from everstep.workers.contract.logins import Login
from everstep.workers.storage.hub_access import environment_for, token_of, unused_path

_WANDB = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")
_MLFLOW = tuple(f"MLFLOW_TRACKING_{name}" for name in ("TOKEN", "USERNAME", "PASSWORD", "AUTH", "CLIENT_CERT_PATH"))
_ADDRESS_WITHOUT_LOGIN = re.compile(r"https?://[^@]+|(file://)?/.*")


def with_own_logins(variables: Mapping[str, str], withheld: Collection[Login]) -> dict[str, str]:
    """What to lay over os.environ for a job whose `env` and secrets are `variables`."""
    return environment_for(token_of(variables, withheld)) | hiding_tracker_logins(withheld) | dict(variables)


def hiding_tracker_logins(withheld: Collection[Login]) -> dict[str, str]:
    hiding: dict[str, str] = {}
    if Login.WANDB in withheld:
        hiding |= dict.fromkeys(_WANDB, "")
        hiding["WANDB_CONFIG_DIR"] = str(unused_path("wandb"))
        hiding["WANDB_CREDENTIALS_FILE"] = str(unused_path("wandb") / "credentials.json")
    if Login.MLFLOW in withheld:
        hiding |= dict.fromkeys(_MLFLOW, "") | {"MLFLOW_TRACKING_AWS_SIGV4": "false"}
        if not _ADDRESS_WITHOUT_LOGIN.fullmatch(os.environ.get("MLFLOW_TRACKING_URI", "/")):
            hiding["MLFLOW_TRACKING_URI"] = ""
    if hiding:  # both libraries read it
        hiding["NETRC"] = str(unused_path("netrc"))
    return hiding
