"""A job's run in MLflow."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from everstep.service.trackers.feed import Point
from everstep.service.trackers.settings import MlflowSettings, ignore_mlflow_login_file, load_library

_KEY_TAG = "everstep.run"
_METRICS_IN_A_REQUEST = 1000
_DEFAULTS = {
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # its own retries would hide an outage for minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class MlflowRun:
    title = "MLflow"
    pause_seconds = 5.0

    def __init__(
        self, settings: MlflowSettings, name: str, run_id: str, environment: Mapping[str, str], may_use_login: bool
    ) -> None:
        self._may_use_login = may_use_login
        self._settings = settings
        self._name = settings.name or name
        self._key = hashlib.sha256(run_id.encode()).hexdigest()[:16]  # safe inside a search filter
        self._environment = _DEFAULTS | dict(environment)
        self._mlflow: Any = None
        self._client: Any = None
        self._id: str | None = None

    def send(self, points: Sequence[Point], rewound_to: int | None) -> None:
        self._id = self._id or self._open()
        metrics = [
            self._mlflow.entities.Metric(name, value, round(point.time * 1000), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        for start in range(0, len(metrics), _METRICS_IN_A_REQUEST):
            self._client.log_batch(self._id, metrics[start : start + _METRICS_IN_A_REQUEST], synchronous=True)

    def finish(self) -> None:
        if self._id:
            self._client.set_terminated(self._id)

    def _open(self) -> str:
        self._mlflow, settings = load_library("mlflow", self._environment), self._settings
        if not self._may_use_login:
            ignore_mlflow_login_file()
        uri = settings.uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not uri:  # MLflow would make a store in whatever folder the controller runs in
            raise ValueError("neither tracking.mlflow.uri nor MLFLOW_TRACKING_URI is set")
        client = self._client = self._mlflow.MlflowClient(uri)
        experiment = client.get_experiment_by_name(settings.experiment)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(settings.experiment)
        if earlier := client.search_runs([experiment_id], f"tags.`{_KEY_TAG}` = '{self._key}'", max_results=1):
            client.update_run(earlier[0].info.run_id, status="RUNNING")
            return str(earlier[0].info.run_id)
        tags = dict(settings.tags) | {_KEY_TAG: self._key}
        return str(client.create_run(experiment_id, tags=tags, run_name=self._name).info.run_id)
