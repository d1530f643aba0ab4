"""All the trackers of one job."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from time import time as wall_time

from everstep.service.domain.events import Scores
from everstep.service.spec.sections import TrackingSpec
from everstep.service.trackers.feed import Feed, Point, Tracker
from everstep.service.trackers.hosted import MlflowRun, WandbRun
from everstep.service.trackers.tensorboard_files import TensorBoardFiles
from everstep.workers.agent.logins import hiding_tracker_logins
from everstep.workers.contract.launch import Login
from everstep.workers.storage.output import Output

_CLOSE_SECONDS = 15.0
_ENDED_RUN_SECONDS = 90.0  # in which to connect too
_CREDENTIAL = re.compile(r"(WANDB|MLFLOW)_\w*(KEY|TOKEN|PASSWORD)")


class Trackers:
    """No method raises, and only `close` waits. `on_problem` is called from any thread.

    W&B and MLflow read the process's environment, which therefore gets the WANDB_ and MLFLOW_ part of `environment`.
    """

    def __init__(
        self,
        settings: TrackingSpec,
        withheld_logins: tuple[Login, ...],
        name: str,
        run_id: str,
        output: Output,
        environment: Mapping[str, str],
        on_problem: Callable[[str], None],
    ) -> None:
        self._on_problem = on_problem
        variables = {**os.environ, **environment}
        self._credentials = [value for key, value in variables.items() if value and _CREDENTIAL.fullmatch(key)]
        os.environ.update(hiding_tracker_logins(withheld_logins))
        trackers: list[Tracker] = []
        if settings.tensorboard:
            trackers.append(TensorBoardFiles(output.tensorboard))
        if settings.wandb:
            trackers.append(WandbRun(settings.wandb, name, run_id, output.root, environment))
        if settings.mlflow:
            may_use_login = Login.MLFLOW not in withheld_logins
            trackers.append(MlflowRun(settings.mlflow, name, run_id, environment, may_use_login))
        self._trackers = trackers
        self._feeds = [Feed(tracker, self._tell) for tracker in trackers]

    def log(self, step: int, time: float, values: Mapping[str, float]) -> None:
        for feed, tracker in zip(self._feeds, self._trackers, strict=True):
            named = _flat if isinstance(tracker, MlflowRun) else str
            feed.add(Point(step, time, {named(name): value for name, value in values.items()}))

    def log_scores(self, scores: Scores, time: float) -> None:
        self.log(scores.step, time, {f"scores/{name}": value for name, value in scores.values.items()})

    def rewind(self, step: int) -> None:
        """The steps after `step` are abandoned, and will be logged again."""
        for feed in self._feeds:
            feed.rewind(step)

    def close(self, timeout_seconds: float = _CLOSE_SECONDS) -> None:
        deadline = monotonic() + timeout_seconds
        for feed in self._feeds:
            feed.close()
        for feed in self._feeds:
            feed.wait(max(0.0, deadline - monotonic()))

    def _tell(self, problem: str) -> None:
        for credential in self._credentials:  # a server's answer may quote the request
            problem = problem.replace(credential, "***")
        with contextlib.suppress(Exception):
            self._on_problem(problem)


def _flat(name: str) -> str:
    """To MLflow a name may be a path, and then it refuses `a/b` beside `a`. A script's own metrics keep their names."""
    group, slash, rest = name.partition("/")
    return name if group == "train" else group + slash + rest.replace("/", ".")


def log_to_ended_run(
    settings: TrackingSpec,
    withheld_logins: tuple[Login, ...],
    name: str,
    run_id: str,
    output: str,
    environment: Mapping[str, str],
    all_scores: Sequence[Scores],
) -> list[str]:
    """For a run that has no controller, in a process of its own. Returns the trackers' problems."""
    problems: list[str] = []
    trackers = Trackers(settings, withheld_logins, name, run_id, Output(output), environment, problems.append)
    for scores in all_scores:
        trackers.log_scores(scores, wall_time())
    trackers.close(_ENDED_RUN_SECONDS)
    return problems
