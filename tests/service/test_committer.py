import dataclasses
import itertools
import multiprocessing
import shutil
import signal

import pytest

from everstep.service.controller.committer import CheckpointCommitter
from everstep.service.controller.journal import Journal, journal_path, read_journal
from everstep.service.controller.runtime import Runtime
from everstep.service.recovery.cadence import RetentionPolicy
from everstep.workers.contract.reports import CheckpointPart, FileChecksum
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.generations import Generations, SupersededError
from everstep.workers.storage.json_lines import read_lines
from everstep.workers.storage.output import Output
from tests.support.interrupted_save import save
from tests.support.specs import start_run, tiny_spec


@pytest.fixture
def config(tmp_path):
    config = start_run(tiny_spec(tmp_path, model={"overrides": {"num_hidden_layers": 1}}))
    save(config, 5)
    return config


def newest_step_read_whole(output):
    checkpoint = list_checkpoints(output)[-1]
    for shard in CheckpointFiles(output, checkpoint).open():
        assert all((shard.read(piece, piece) == checkpoint.step).all() for piece in shard.pieces)
    return checkpoint.step


@pytest.mark.slow
def test_kill_after_any_file_operation_of_a_save_leaves_a_checkpoint_and_the_step_can_be_saved_again(config, tmp_path):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tests.support.interrupted_save", "pytest"])
    survivors = []
    for calls in itertools.count():
        copy = dataclasses.replace(config, output=shutil.copytree(config.output, tmp_path / str(calls)))
        process, output = processes.Process(target=save, args=[copy, 10, calls]), Output(copy.output)
        process.start()
        process.join()
        survivors.append(newest_step_read_whole(output))
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        save(copy, survivors[-1] + 5)
        assert newest_step_read_whole(output) == survivors[-1] + 5
        assert len(list(output.checkpoints.glob("*/*"))) == 5, "nothing of the killed save is left"
    assert survivors.count(5) > 20
    assert survivors.count(10) > 5


def test_last_verified_checkpoint_is_never_pruned(config):
    kept = []
    for step, verified_step in ((10, 7), (15, 7), (20, 17), (25, 25)):
        save(config, step, verified_step=verified_step)
        kept.append([checkpoint.step for checkpoint in list_checkpoints(Output(config.output))])
    assert kept == [[5, 10], [5, 15], [15, 20], [25]]


def test_controller_that_was_replaced_cannot_claim_commit_prune_or_log(config):
    output = Output(config.output)
    generations = Generations(output)
    journal = Journal(Runtime(output), journal_path(output, "job", 9), generations)
    committer = CheckpointCommitter(Runtime(output), RetentionPolicy(1), generations, journal)
    save(config, 7)  # its successor
    before = {path: path.read_bytes() for path in output.root.rglob("*") if path.is_file()}

    (output.checkpoints / "step-00000010").mkdir()
    committer.add_part(CheckpointPart(CheckpointId(10, 1), FileChecksum("index", 0), (0,), 1, 0.1))
    journal.event("fault", 10, "Too late.")
    committer.close()
    journal.close()
    with pytest.raises(SupersededError):
        generations.claim(5)
    assert {path: path.read_bytes() for path in output.root.rglob("*") if path.is_file()} == before


def test_journal_keeps_what_it_cannot_write_and_hands_each_entry_over_once(config):
    output = Output(config.output)
    path = journal_path(output, "job", 9)
    journal = Journal(Runtime(output), path, Generations(output))
    output.events.unlink()
    output.events.mkdir()  # so that it cannot be appended to
    journal.event("first", 1, "One.")
    with pytest.raises(IsADirectoryError):
        journal.flush()
    output.events.rmdir()
    journal.event("second", 2, "Two.")
    journal.close()
    assert [event["kind"] for event in read_lines(output.events)] == ["first", "second"]
    assert [entry.number for entry in journal.entries_after(2)] == [3, 4]
    assert read_journal(path, after=2) == journal.entries_after(2)
