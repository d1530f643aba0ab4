"""A run whose output, data and model lie on a real S3 server."""

import dataclasses
import json
import sys

import numpy as np
import pytest

from everstep.api.cli.main import main
from everstep.service.controller import journal as journals
from everstep.service.controller.journal import Journal, journal_path, read_journal, remove_journal
from everstep.service.controller.runtime import Runtime
from everstep.service.runs.inputs import read_locations
from everstep.service.runs.resolving import record_run, resolve
from everstep.workers.agent.node_setup import prepare_node
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import LogLine
from everstep.workers.data.batches import Batches
from everstep.workers.data.sources import list_files
from everstep.workers.models.export import export_model
from everstep.workers.models.pretrained import Pretrained
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.state.reader import read_parts, read_piece
from everstep.workers.state.sharding import state_of, weights_of
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.json_lines import read_lines
from everstep.workers.storage.output import Output
from everstep.workers.storage.paths import storage_path
from everstep.workers.storage.remote_path import RemotePath
from everstep.workers.storage.store_errors import store_error
from tests.support.interrupted_save import save
from tests.support.local_training import LocalJob, ending_at, start_warm_parent, train
from tests.support.s3 import record_requests
from tests.support.specs import tiny_spec, wait_for, write_spec

pytestmark = pytest.mark.slow
TEXT = b"Some text to train on. " * 200


def start_run(spec):
    resolved = resolve(spec, ())
    storage_path(spec.output).make_folder()
    record_run(spec, resolved)
    return resolved.config


@pytest.fixture
def folder(s3):
    return storage_path(s3.new_folder())


@pytest.fixture
def fields(folder):
    (folder / "data/a.txt").overwrite(TEXT)
    return {"output": f"{folder}/run", "data": {"train": f"{folder}/data"}, "train": {"steps": 6}}


@pytest.fixture
def config(tmp_path, fields):
    return start_run(tiny_spec(tmp_path, **fields))


@pytest.fixture
def everstep(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["everstep", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return call


def test_training_resumes_from_the_store_bit_for_bit_and_its_export_starts_another_run(config, folder, tmp_path):
    parent, layout = start_warm_parent(), Layout(micro_batch_size=8)  # the shared one may be older than the server
    try:
        unbroken = train(config, parent, layout)
        with LocalJob(ending_at(config, 3), parent) as job:
            job.launch(layout, snapshots=True).finish()
            checkpoint = job.save()
        resumed = train(config, parent, layout, checkpoint)
        export_model(config, checkpoint, folder / "model")
        model = {"from": f"{folder}/model", "init": "pretrained", "tokenizer": None}
        spec = tiny_spec(tmp_path, model=model, data={"train": f"{folder}/data/*.txt"}, train={"steps": 1})
        (first,) = train(start_run(spec), parent, layout)
    finally:
        parent.close()
    assert [step["loss"] for step in resumed] == [step["loss"] for step in unbroken[3:]]
    assert first["loss"] < unbroken[0]["loss"]
    assert f"{folder}/model/model.safetensors" in read_locations(spec)

    export_model(config, checkpoint, tmp_path / "model")
    shape, source = config.model.architecture, config.model.source
    sources = (dataclasses.replace(source, location=f"{root}/model") for root in (tmp_path, folder))
    near, far = ([Pretrained.open(dataclasses.replace(config.model, source=one))] for one in sources)
    for held in weights_of(shape, Layout(dp=2, tp=2), 3):
        assert np.array_equal(read_piece(held.piece, near, ""), read_piece(held.piece, far, ""))


def test_same_names_give_the_same_files_in_a_folder_and_in_a_store(folder, tmp_path):
    roots = storage_path(tmp_path), folder
    names = ["a.txt", "a/b.txt", "a/c/d.jsonl", "a-b.txt", ".hidden", "a/.git/e.txt", "v [2]/f.txt", "run/run.json"]
    for file in (root / name for root in roots for name in names):
        file.parent.make_folder(parents=True)
        file.overwrite(b"text")
    for pattern in ("", "/a", "/a.txt", "/*.txt", "/*", "/a*/*", "/**/*.txt", "/[av]*", "/v [2]", "/v [2]/*", "/.h*"):
        near, far = (
            [str(file).removeprefix(str(root)) for file in list_files(f"{root}{pattern}", Output(root / "run"))]
            for root in roots
        )
        assert near == far, pattern
    with pytest.raises(InputError, match="does not exist or is empty"):
        list_files(f"{folder}/*.csv")


def test_data_that_changed_is_refused_by_name(config, folder, fields, tmp_path, monkeypatch):
    save(config, 1)
    (folder / "data/a.txt").overwrite(TEXT.upper())
    with pytest.raises(InputError, match=f"{folder}/data/a.txt has changed. Restore"):
        resolve(tiny_spec(tmp_path, **fields), ())
    monkeypatch.setenv("EVERSTEP_CACHE", str(tmp_path / "of a new node"))
    with pytest.raises(InputError, match=f"{folder}/data/a.txt has changed since the run began"):
        prepare_node(config)


def test_trainer_on_a_prepared_node_finds_its_tokens_without_the_store(config, monkeypatch):
    prepare_node(config)
    requests = record_requests(monkeypatch)
    assert (len(Batches.of_run(config).of_step(1)), requests) == (config.train.global_batch_size, [])


def test_node_that_sees_no_run_or_another_is_refused(config, fields, folder, tmp_path):
    spec = tiny_spec(tmp_path, **fields)
    record_run(spec, resolve(spec, ()))
    for output, words in [(config.output, "not shared"), (f"{folder}/none", "not shared"), ("s3://absent", "bucket")]:
        with pytest.raises(InputError, match=words):
            prepare_node(dataclasses.replace(config, output=output))


def test_rank_reads_only_its_own_bytes_and_in_one_request(config, monkeypatch):
    save(config, 5)
    output = Output(config.output)
    shards = CheckpointFiles(output, list_checkpoints(output)[0]).open()
    wanted = {
        held.piece.name: held.piece for held in state_of(config.model.architecture, Layout(dp=2), 1) if held.primary
    }
    requests = record_requests(monkeypatch)
    for shard in shards:
        shard.expect(wanted)
    assert all((values == 5).all() for _, values in read_parts(list(wanted.values()), shards, ""))
    _header, values = (options["end"] - options["start"] for method, _, options in requests if method == "cat_file")
    assert values == sum(piece.size_bytes for piece in wanted.values())


def test_store_that_fails_at_any_write_of_a_save_leaves_a_checkpoint(tmp_path, fields, monkeypatch):
    config = start_run(tiny_spec(tmp_path, **fields, model={"overrides": {"num_hidden_layers": 1}}))
    output, call, writes_left = Output(config.output), RemotePath._call, [0]
    save(config, 1)

    def failing(path, method, *arguments, **options):
        writes_left[0] -= method in ("pipe_file", "open", "rm_file")
        if writes_left[0] < 0:
            raise store_error(str(path), "the store cannot be reached")
        return call(path, method, *arguments, **options)

    saved = []
    for step in range(2, 40):
        writes_left[0] = step - 1  # the first is the claim
        with monkeypatch.context() as outage:
            outage.setattr(RemotePath, "_call", failing)
            save(config, step)
        newest = list_checkpoints(output)[-1]
        for shard in CheckpointFiles(output, newest).open():
            shard.verify()
        saved.append(newest.step == step)
        if saved.count(True) == 4:
            break
    assert saved.count(False) >= 4
    save(config, 50)
    assert len(output.checkpoints.files()) == 5, "nothing of the failed saves is left"


def test_journal_waits_to_fill_a_segment_and_drops_what_was_handed_over(folder, monkeypatch):
    monkeypatch.setattr(journals, "_FLUSH_SECONDS", 0.01)
    output = Output(folder)
    path = journal_path(output, "job", 1)
    journal = Journal(Runtime(output), path, Generations(output))
    for number in range(journals._STORE_FLUSH_ENTRIES):
        journal.log(LogLine(0, 0, str(number)))
    wait_for(output.logs.exists, "a full segment")
    assert len(output.logs.files()) == 1
    journal.entries_after(journal.last_number)
    journal.event("fault", 1, "Written at once.")
    wait_for(output.events.exists, "the event")
    journal.log(LogLine(0, 0, "last"))
    journal.close()
    assert [line["text"] for line in read_lines(output.logs)][-3:] == ["499", "fault: Written at once.", "last"]
    assert read_journal(path, after=0) == journal.entries_after(500)
    remove_journal(output, "job", 1)
    remove_journal(Output("s3://absent"), "job", 1)
    assert output.journals.files() == []


def test_commands_work_on_urls(everstep, folder, fields, tmp_path):
    spec, run = write_spec(tmp_path, **fields), fields["output"]
    assert everstep("validate", spec)[0] == 0
    assert json.loads(everstep("data", "show", spec, "--json")[1])["steps"][0]["step"] == 1
    assert (folder / "run").files() == []
    save(start_run(tiny_spec(tmp_path, **fields)), 5)
    assert "resumes the run" in everstep("validate", spec)[1]
    assert f"{run}/checkpoints/step-00000005" in everstep("checkpoint", "list", run, "--json")[1]
    assert everstep("checkpoint", "verify", run)[0] == 0
    for destination in (tmp_path / "model", folder / "model"):
        assert everstep("export", run, destination)[0] == 0
        assert "is not empty" in everstep("export", run, destination)[1]
    assert {file.name: file.read_bytes() for file in (folder / "model").files()} == {
        file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()
    }

    (shard,) = Output(run).checkpoints.glob("*/*shard00001*")
    content = shard.read_bytes()
    for damaged in (content[:2000] + content[2000:].replace(b"\xa0", b"\xa1", 1), content[:-1], b""):
        shard.overwrite(damaged)
        for command in (("checkpoint", "verify", run), ("export", run, folder / "other")):
            status, printed = everstep(*command)
            assert (status, str(shard) in printed) == (1, True)
    assert (folder / "other").files() == []

    absent = "s3://absent/x"
    settings = (("validate", spec, "--set", f"{field}={absent}") for field in ("output", "data"))
    new_run = ("validate", spec, "--set", "output=new", "--set", f"model={absent}")
    for command in (*settings, new_run, ("checkpoint", "list", absent), ("export", run, absent)):
        status, printed = everstep(*command)
        assert (status, absent in printed, "the bucket does not exist" in printed) == (2, True, True), command
