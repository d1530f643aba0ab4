"""A script that leaves its Loop by `break`, through the real driver, controller, agent and launcher."""

import contextlib
import inspect
import threading

import pytest
from tqdm import tqdm

from everstep.service.domain.events import EntryKind
from everstep.workers.own_code.breaks import is_left_on_purpose
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints
from tests.support.rayless import Rayless
from tests.support.reference import column

SCRIPT = """
import os, pathlib, signal
from everstep.workers.own_code.library import Loop

ranks = int(os.environ["WORLD_SIZE"])
if ranks > 1:
    import torch.distributed
    torch.distributed.init_process_group("gloo")
loop = Loop(sums=(sums := {"total": 0}))
from tqdm import tqdm
bar = tqdm(loop.steps(100))
for step in bar:
    sums["total"] += step
    loop.report(loss=sums["total"])
    if step % 3 == 0:
        break
sums["total"] = -1
if ranks > 1:
    torch.distributed.destroy_process_group()
if os.environ["RANK"] == "0" and not (mark := pathlib.Path("killed")).exists():
    mark.touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.long)])
def test_step_of_a_break_is_saved_once_and_a_fault_after_it_does_not_go_past_it(
    tmp_path, monkeypatch, warm_parent, devices
):
    (tmp_path / "train.py").write_text(SCRIPT)
    with contextlib.closing(Rayless(tmp_path, monkeypatch, parent=warm_parent)) as service:
        for totals, edit in (([1, 3, 6], ""), ([], "# edited"), ([10, 15, 21], "")):
            job = service.submit(resources={"devices": devices})
            status = service.wait_for_end(job)
            assert (status.state, status.loss) == ("succeeded", totals[-1] if totals else 6)
            assert column(service.records(job, EntryKind.STEP), "loss") == totals
            assert list_checkpoints(service.output)[-1].step == status.step
            (tmp_path / "train.py").write_text(SCRIPT + edit)
    assert (tmp_path / "killed").exists()


HEAD = """
from everstep.workers.own_code.library import Loop
loop = Loop(sums={})
"""


@pytest.mark.slow
def test_controller_that_is_lost_during_the_last_save_does_not_train_past_the_break(tmp_path, monkeypatch, warm_parent):
    (tmp_path / "train.py").write_text(HEAD + "for step in loop.steps(8):\n    if step == 3: break")
    write, is_saving, may_save = CheckpointFiles.write_shard, threading.Event(), threading.Event()

    def write_late(files, *arguments):
        is_saving.set()
        may_save.wait(30)
        return write(files, *arguments)

    monkeypatch.setattr(CheckpointFiles, "write_shard", write_late)
    with contextlib.closing(Rayless(tmp_path, monkeypatch, parent=warm_parent)) as service:
        job = service.submit(resources={"devices": 1})
        service.wait_until(is_saving.is_set, "the save")
        service.kill_controller(job)
        may_save.set()
        assert service.wait_for_end(job).state == "succeeded"
        assert column(service.records(job, EntryKind.STEP), "step") == [1, 2, 3]
        assert list_checkpoints(service.output)[-1].step == 3


@pytest.mark.slow
def test_steps_may_be_taken_up_after_a_break_and_a_hidden_break_is_logged(tmp_path, monkeypatch, warm_parent):
    loops = "steps = loop.steps(8)\nnext(steps)\nfor step in steps: break\n"
    hidden = "counted = enumerate(steps)\nfor _, step in counted:\n    if step == 5: break"
    (tmp_path / "train.py").write_text(HEAD + loops + hidden)
    with contextlib.closing(Rayless(tmp_path, monkeypatch, parent=warm_parent)) as service:
        job = service.submit(resources={"devices": 1})
        assert service.wait_for_end(job).state == "succeeded"
        assert column(service.records(job, EntryKind.STEP), "step") == [1, 2, 3, 4]
        assert "has not saved step 5" in str(service.records(job, EntryKind.LOG))


def by_break(steps):
    for _ in steps():
        with contextlib.nullcontext():
            break


def by_return(steps):
    for step in steps():
        return step
    return None


def by_exception(steps):
    for step in steps():
        step / 0


def by_exception_through_finally(steps):
    for step in steps():
        try:
            step / 0
        finally:
            str(step)


def by_exception_with_the_iterator_in_a_variable(steps):
    kept = steps()
    with contextlib.suppress(ZeroDivisionError):
        for step in kept:
            step / 0


def passed_on(steps):
    for step in steps:  # noqa: UP028
        yield step


@pytest.mark.parametrize("wrap", [iter, passed_on, lambda steps: tqdm(steps, disable=True), lambda steps: tqdm(steps)])
@pytest.mark.parametrize(
    "leave",
    [by_break, by_return, by_exception, by_exception_through_finally, by_exception_with_the_iterator_in_a_variable],
)
def test_only_break_and_return_count_as_leaving_on_purpose(leave, wrap):
    found = []

    def steps():
        try:
            yield from (1, 2)
        except GeneratorExit:
            found.append(is_left_on_purpose(inspect.currentframe()))
            raise

    with contextlib.suppress(ZeroDivisionError):
        leave(lambda: wrap(steps()))
    assert found == [leave in (by_break, by_return)]
