"""All the trackers of one job."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from time import time as wall_time
from typing import Any

from everstep.service.domain.events import Scores
from everstep.service.spec.sections import TrackingSpec
from everstep.service.trackers.feed import Feed, Point, Tracker
from everstep.service.trackers.hosted import MlflowRun, WandbRun
from everstep.service.trackers.tensorboard_files import TensorBoardFiles
from everstep.workers.agent.logins import hiding_tracker_logins
from everstep.workers.contract.launch import Login
from everstep.workers.contract.reports import Sample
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
        may_use_login = Login.MLFLOW not in withheld_logins
        self._openers: dict[str, Callable[[Any], Tracker]] = {
            "tensorboard": lambda _: TensorBoardFiles(output.tensorboard),
            "wandb": lambda own: WandbRun(own, name, run_id, output.root, environment),
            "mlflow": lambda own: MlflowRun(own, name, run_id, environment, may_use_login),
        }
        self._settings = TrackingSpec(tensorboard=False)
        self._feeds: dict[str, Feed] = {}
        self._closing: dict[str, Feed] = {}
        self.follow(settings)

    def follow(self, settings: TrackingSpec, step: int | None = None) -> None:
        """Replaces only the trackers whose settings differ. `step` is the last that the run has made."""
        for kind, open_tracker in self._openers.items():
            if (own := getattr(settings, kind)) == getattr(self._settings, kind):
                continue
            if earlier := self._feeds.pop(kind, None):
                earlier.close()
                self._closing[kind] = earlier
            if own:
                self._feeds[kind] = Feed(open_tracker(own), self._tell, self._closing.pop(kind, None))
                if step is not None:  # it may have been on before a rollback
                    self._feeds[kind].rewind(step)
        self._settings = settings

    def log(self, step: int, time: float, values: Mapping[str, float]) -> None:
        for feed in self._feeds.values():
            named = _flat if isinstance(feed.tracker, MlflowRun) else str
            feed.add(Point(step, time, {named(name): value for name, value in values.items()}))

    def log_samples(self, step: int, time: float, samples: Sequence[Sample]) -> None:
        for feed in self._feeds.values():
            feed.add(Point(step, time, {}, samples))

    def log_scores(self, scores: Scores, time: float) -> None:
        self.log(scores.step, time, {f"scores/{name}": value for name, value in scores.values.items()})

    def rewind(self, step: int) -> None:
        """The steps after `step` are abandoned, and will be logged again."""
        for feed in self._feeds.values():
            feed.rewind(step)

    def close(self, timeout_seconds: float = _CLOSE_SECONDS) -> None:
        deadline = monotonic() + timeout_seconds
        for feed in self._feeds.values():
            feed.close()
        for feed in (*self._feeds.values(), *self._closing.values()):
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
