"""A job's run in Weights & Biases."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from everstep.service.trackers.feed import Point
from everstep.service.trackers.settings import WandbSettings, load_library
from everstep.workers.storage.path import StoragePath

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
        self, settings: WandbSettings, name: str, run_id: str, output: StoragePath, environment: Mapping[str, str]
    ) -> None:
        self._settings = settings
        self._name = settings.name or name
        self._id = hashlib.sha256(run_id.encode()).hexdigest()[:16]  # W&B forbids some characters
        self._output = output
        self._environment = environment
        self._scratch: str | None = None
        self._run: Any = None

    def send(self, points: Sequence[Point], rewound_to: int | None) -> None:
        self._run = self._run or self._open()
        for point in points:
            self._run.log({**point.values, "step": point.step, "_timestamp": point.time})

    def finish(self) -> None:
        try:
            if self._run:
                self._run.finish()
        finally:
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _open(self) -> Any:
        wandb, settings = load_library("wandb", self._environment), self._settings
        is_offline = settings.is_offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun")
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
