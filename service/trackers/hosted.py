"""A job's run in Weights & Biases and in MLflow. Their libraries are loaded only for a job that uses them."""

import collections
import hashlib
import importlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from everstep.service.spec.sections import MlflowSpec, WandbSpec
from everstep.service.trackers.feed import Point, RefusedNamesError
from everstep.workers.storage.path import StoragePath

_REFUSED_BY_MLFLOW = re.compile(r"[^\w. :/-]")  # in a metric's name, which may hold a source's glob
# Set last, so that no job turns them back on.
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}


def _load_library(package: str, environment: Mapping[str, str]) -> Any:
    """The job's other variables stay out: they would change how the controller itself reaches storage and Ray."""
    own = {name: value for name, value in environment.items() if name.startswith(f"{package.upper()}_")}
    os.environ.update(own | _NO_TELEMETRY)
    return importlib.import_module(package)


def _key_of(run_id: str) -> str:
    """W&B forbids some characters in an id, and MLflow's search filters would need them escaped."""
    return hashlib.sha256(run_id.encode()).hexdigest()[:16]


# The process is the controller: its console, code and machine are not the job's, and its probes call other hosts.
_ONLY_NUMBERS = {
    "console": "off",
    "silent": True,
    "symlink": False,
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "sagemaker_disable": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}
_WAITS = {"init_timeout": 30, "login_timeout": 1, "finish_timeout": 10, "finish_timeout_raises": True}


class WandbRun:
    title = "Weights & Biases"
    pause_seconds = 1.0

    def __init__(
        self, settings: WandbSpec, name: str, run_id: str, output: StoragePath, environment: Mapping[str, str]
    ) -> None:
        self._settings = settings
        self._name = settings.name or name
        self._id = _key_of(run_id)
        self._output = output
        self._environment = environment
        self._scratch: str | None = None
        self._run: Any = None

    def send(self, points: Sequence[Point], rewound_to: int | None) -> None:
        self._run = self._run or self._open()
        for point in points:
            rows = [[sample.prompt, sample.text] for sample in point.samples]
            table = {"samples": importlib.import_module("wandb").Table(["prompt", "text"], rows)} if rows else {}
            self._run.log({**point.values, **table, "step": point.step, "_timestamp": point.time})

    def finish(self) -> None:
        try:
            if self._run:
                self._run.finish()
        finally:
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _open(self) -> Any:
        wandb, settings = _load_library("wandb", self._environment), self._settings
        is_offline = settings.mode == "offline" or os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        server = {"base_url": settings.base_url} if settings.base_url else {}
        run = wandb.init(
            id=self._id,
            resume=None if is_offline else "allow",
            mode="offline" if is_offline else None,
            reinit="create_new",
            dir=self._folder(is_offline),
            project=settings.project,
            entity=settings.entity,
            name=self._name,
            group=settings.group,
            tags=settings.tags or None,
            settings=wandb.Settings(**_ONLY_NUMBERS, **_WAITS, **server),
        )
        # A link that leads out of the output would have the resume refused to a user with roots.
        (Path(run.dir).parent / "logs" / "debug-core.log").unlink(missing_ok=True)
        # W&B drops a row whose own step goes back, so the training's step is a value and the charts' axis.
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        return run

    def _folder(self, is_offline: bool) -> str:
        if not is_offline:
            self._scratch = self._scratch or tempfile.mkdtemp(prefix="everstep-wandb-")
            return self._scratch
        if self._output.is_remote:
            raise ValueError("offline mode needs an output on a file system")
        return str(self._output)


_KEY_TAG = "everstep.run"
_METRICS_IN_A_REQUEST = 1000
_MOST_NAME_BYTES = 250
_MOST_NAMED = 5
_DEFAULTS = {
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # its own retries would hide an outage for minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def _name_for_mlflow(name: str) -> str:
    """MLflow takes a relative path in its normal form, of up to 250 characters."""
    parts = _REFUSED_BY_MLFLOW.sub("_", name).split("/")
    path = re.sub(r"^\.\.", "__", "/".join(part if part.strip(".") else "_" * max(1, len(part)) for part in parts))
    if len(encoded := path.encode()) <= _MOST_NAME_BYTES:
        return path
    ending = f"_{_key_of(name)}"
    return encoded[: _MOST_NAME_BYTES - len(ending)].decode(errors="ignore") + ending


class MlflowRun:
    title = "MLflow"
    pause_seconds = 5.0

    def __init__(
        self, settings: MlflowSpec, name: str, run_id: str, environment: Mapping[str, str], may_use_login: bool
    ) -> None:
        self._may_use_login = may_use_login
        self._settings = settings
        self._name = settings.name or name
        self._key = _key_of(run_id)
        self._environment = _DEFAULTS | dict(environment)
        self._mlflow: Any = None
        self._client: Any = None
        self._id: str | None = None
        self._refused: set[str] = set()

    def send(self, points: Sequence[Point], rewound_to: int | None) -> None:
        self._id = self._id or self._open()
        by_name, refused_before = collections.defaultdict[str, list[Any]](list), set(self._refused)
        for point in points:
            if point.samples:
                self._log_samples(point)
            for name in point.values.keys() - self._refused:
                figures = point.values[name], round(point.time * 1000), point.step
                by_name[name].append(self._mlflow.entities.Metric(_name_for_mlflow(name), *figures))
        # One name that MLflow refuses fails a whole request.
        if not self._is_taken([metric for metrics in by_name.values() for metric in metrics]):
            self._refused.update(name for name in by_name if not self._is_taken(by_name[name]))
        if refused := sorted(self._refused - refused_before):
            raise RefusedNamesError(", ".join(refused[:_MOST_NAMED]))

    def _log_samples(self, point: Point) -> None:
        """An artifact goes to another store than the metrics, whose trouble must not hold those up."""
        try:
            self._client.log_dict(self._id, list(map(vars, point.samples)), f"samples/step-{point.step:06}.json")
        except Exception:
            self._refused.add("samples")

    def _is_taken(self, metrics: Sequence[Any]) -> bool:
        try:
            for start in range(0, len(metrics), _METRICS_IN_A_REQUEST):
                self._client.log_batch(self._id, metrics[start : start + _METRICS_IN_A_REQUEST], synchronous=True)
        except self._mlflow.MlflowException as error:
            # A store in a folder has a file for each name, and so cannot hold both `a` and `a/b`.
            is_clash = isinstance(error.__context__, FileExistsError | IsADirectoryError | NotADirectoryError)
            if error.error_code == "INVALID_PARAMETER_VALUE" or is_clash:
                return False
            raise
        return True

    def finish(self) -> None:
        if self._id:
            self._client.set_terminated(self._id)

    def _open(self) -> str:
        self._mlflow, settings = _load_library("mlflow", self._environment), self._settings
        if not self._may_use_login:  # MLflow prefers ~/.mlflow/credentials to a token, and cannot be told otherwise
            credentials: Any = importlib.import_module("mlflow.utils.credentials")
            credentials._get_credentials_path = lambda: os.devnull
        uri = settings.uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not uri:  # MLflow would make a store in whatever folder the controller runs in
            raise ValueError("neither tracking.mlflow.uri nor MLFLOW_TRACKING_URI is set")
        client = self._client = self._mlflow.MlflowClient(uri)
        experiment = client.get_experiment_by_name(settings.experiment)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(settings.experiment)
        if earlier := client.search_runs([experiment_id], f"tags.`{_KEY_TAG}` = '{self._key}'", max_results=1):
            client.update_run(earlier[0].info.run_id, status="RUNNING")
            return str(earlier[0].info.run_id)
        tags = settings.tags | {_KEY_TAG: self._key}
        return str(client.create_run(experiment_id, tags=tags, run_name=self._name).info.run_id)
