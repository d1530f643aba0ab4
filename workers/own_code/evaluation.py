"""Gives a command that evaluates a checkpoint its model on this node, and stores what the command writes."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from everstep.workers.contract.config import CodeConfig
from everstep.workers.models.export import export_model
from everstep.workers.records.run_record import require_record
from everstep.workers.state.pins import holding
from everstep.workers.storage.output import Output
from everstep.workers.storage.paths import copy_files, storage_path


def evaluate(config: CodeConfig, run: Callable[[Sequence[str], Mapping[str, str]], int]) -> int:
    """`run` takes the command and its further variables. Both return its exit status."""
    assert config.evaluates
    source, checkpoint = Output(config.evaluates.output), config.evaluates.checkpoint
    with _scratch(config.run_id) as folder:
        model, results = folder / "model", tempfile.mkdtemp(dir=folder)
        with FileLock(folder / "export.lock"):  # one rank exports for all of its node
            if not model.exists():
                with holding(source, checkpoint):
                    export_model(require_record(source).config, checkpoint, model)
        variables = {"EVERSTEP_MODEL": str(model), "EVERSTEP_RESULTS": results, "EVERSTEP_STEP": str(checkpoint.step)}
        command = [re.sub(r"\$\((\w+)\)", lambda name: variables.get(name[1], name[0]), one) for one in config.command]
        if (status := run(command, variables)) == 0:
            copy_files(storage_path(results), Output(config.output).results)
        return status


@contextlib.contextmanager
def _scratch(name: str) -> Iterator[Path]:
    """A folder that lasts while any rank has it. What killed ranks leave goes at the node's next evaluation."""
    root = Path(tempfile.gettempdir(), f"everstep-evaluations-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    os.chmod(root, 0o700)  # which fails if it is another user's
    try:
        with contextlib.ExitStack() as stack:
            with FileLock(root / ".lock"):
                _remove_unused(root)
                (root / name).mkdir(exist_ok=True)
                stack.enter_context(_locked(root / name, fcntl.LOCK_SH))
            yield root / name
    finally:
        with FileLock(root / ".lock"):
            _remove_unused(root)


def _remove_unused(root: Path) -> None:
    for folder in filter(Path.is_dir, root.iterdir()):
        with contextlib.suppress(BlockingIOError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
