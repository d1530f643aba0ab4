"""A laptop's files go to the service, and its model comes back."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from everstep.api import Client
from everstep.service.domain.settings import Settings
from everstep.service.domain.users import Roots
from everstep.service.runs.resolving import resolve
from everstep.service.spec.loading import load_spec
from everstep.workers.contract.config import Precision
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.models.export import export_model
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.output import Output
from tests.support.commands import without_modules
from tests.support.problems import detail
from tests.support.random_checkpoints import random_checkpoint
from tests.support.specs import TINY, merged, start_run, write_spec
from tests.workers.test_adapter_start import with_adapter

NAMES = ["b/10.txt", "b/9.txt", "a [1].jsonl", "b.txt"]


@pytest.fixture
def settings(request, tmp_path):
    on_a_store = getattr(request, "param", None) == "S3"
    folder = request.getfixturevalue("s3").new_folder() if on_a_store else tmp_path / "users"
    return Settings(Roots(str(folder)), max_upload_bytes=100_000)


@pytest.fixture
def spec(tmp_path):
    for name in NAMES:
        file = tmp_path / "laptop/data" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"text": f"the text of {name}"}))
    return write_spec(tmp_path / "laptop", output=None, data={"train": "data", "seq_len": 4})


@pytest.fixture
def ann(served, monkeypatch):
    """Her jobs may not use the laptop's folder, so to them it is as good as absent."""
    monkeypatch.setenv("EVERSTEP_TOKEN", Client().create_token("ann")["token"])
    return Client()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("settings", ["folder", pytest.param("S3", marks=pytest.mark.slow)], indirect=True)
def test_uploaded_job_is_the_same_run_without_the_laptop(jobs, ann, spec, settings):
    local = resolve(load_spec(spec), ())
    done = without_modules(["torch", "ray", "sqlalchemy", "fastapi"], "submit", spec)
    assert (done.returncode, "Uploading data.train: " in done.stderr) == (0, True), done.stderr
    shutil.rmtree(spec.parent)
    stored = jobs.get(done.stdout.strip()).spec
    remote = resolve(stored, ())
    assert stored.output == f"{settings.roots.users_folder}/ann/runs/tiny"
    assert [file.sha256 for file in remote.config.data.files] == [file.sha256 for file in local.config.data.files]
    assert (remote.config.train, remote.config.model.settings) == (local.config.train, local.config.model.settings)


def test_adapter_to_go_on_from_is_uploaded_and_cannot_be_named_outside_the_roots(jobs, ann, spec):
    model = with_adapter(spec.parent, TINY | {"num_hidden_layers": 1})
    write_spec(spec.parent, output=None, model=model, data={"train": "data", "seq_len": 4})
    stored = jobs.get(ann.submit_file(spec)["id"]).spec
    assert stored.model.adapter != str(spec.parent / "adapter")
    assert resolve(stored, ()).config.model.adapter.sha256 == resolve(load_spec(spec), ()).config.model.adapter.sha256
    outside = merged(
        stored.plain(), {"name": "other", "output": None, "model": {"lora": {"from": f"{spec.parent}/adapter"}}}
    )
    with pytest.raises(InputError, match=r"model\.lora\.from .*(outside|roots)"):
        ann.submit(outside)


def test_only_new_content_is_sent_and_the_same_files_get_the_same_place(jobs, ann, spec):
    def submit(output):
        sent = {}
        job = ann.submit_file(spec, [f"output={output}"], lambda deed, done, _: sent.update({deed: done}))
        return jobs.get(job["id"]).spec, {deed: done for deed, done in sent.items() if deed.startswith("Uploading")}

    first, _ = submit("first")
    again, sent = submit("again")
    assert (again.data, again.model, sent) == (first.data, first.model, {})
    (spec.parent / "data/new.txt").write_text("12345")
    more, sent = submit("more")
    assert (more.data == first.data, sent) == (False, {"Uploading data.train": 5})


def test_files_that_the_service_sees_stay_where_they_are(jobs, served, spec, tmp_path):
    assert jobs.get(Client().submit_file(spec)["id"]).spec == load_spec(spec)
    assert not (tmp_path / "users").exists()


def test_file_of_the_same_name_on_the_service_is_not_taken_for_the_laptops(http, spec):
    status = spec.stat()
    versions = f"{status.st_mtime_ns}-{status.st_ctime_ns}", f"{status.st_mtime_ns}-1"
    answers = [http.post("/v1/uploads/lookup", json={"files": {str(spec): version}}).json() for version in versions]
    assert answers == [{"shared": True}, {"shared": False}]


def put(http, content, kind="files", digest=None):
    return http.put(f"/v1/uploads/{kind}/{digest or hashlib.sha256(content).hexdigest()}", content=content)


def test_upload_that_is_wrong_or_too_large_leaves_nothing(http, tmp_path):
    assert "SHA-256 is" in detail(put(http, b"other", digest="0" * 64), 422)
    assert "--max-upload-gb" in detail(put(http, b" " * 100_001), 413)
    assert "--max-upload-gb" in detail(put(http, iter([b" " * 60_000] * 2), digest="0" * 64), 413)
    assert [path for path in (tmp_path / "users").rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    ("name", "words"), [("../a", "no path"), ("/a", "no path"), ("a\0", "no path"), ("a", "not been")]
)
def test_folder_takes_only_the_callers_own_files_and_keeps_them_within_it(http, user, name, words):
    put(http, b"the admin's")
    ann, listing = user("ann"), json.dumps({"version": 1, "files": {name: hashlib.sha256(b"the admin's").hexdigest()}})
    put(ann, listing.encode())
    assert words in detail(put(ann, listing.encode(), "folders"), 422)


def test_uploads_cannot_pose_as_a_run(ann, spec, everstep):
    done = everstep("submit", spec, "--set", "output=uploads/run")
    assert (done.status, "not among the uploads" in done.err) == (2, True)


@pytest.mark.slow
def test_download_gives_what_export_does(jobs, move, served, spec, everstep, user, warm_parent, tmp_path, monkeypatch):
    from tests.support.local_training import LocalJob

    job_id = Client().submit_file(spec, ["train.steps=2"])["id"]
    assert "no checkpoint yet" in everstep("download", job_id, tmp_path / "early").err
    config = start_run(jobs.get(job_id).spec)
    with LocalJob(config, warm_parent) as job:
        job.launch(Layout(), None).finish()
        job.save()
    output = Output(config.output)
    monkeypatch.setattr("everstep.workers.models.export.MAX_FILE_VALUES", 20_000)
    export_model(config, list_checkpoints(output)[-1], output.model)

    done = without_modules(["torch", "ray", "numpy"], "download", job_id, tmp_path / "live", "--json")
    assert json.loads(done.stdout) == {"step": 2, "path": f"{tmp_path}/live"}, done.stderr
    assert contents(tmp_path / "live") == contents(output.model)
    for arguments, words in (([tmp_path / "live"], "is not empty"), ([tmp_path / "new", "--step", 1], "Use one of 2")):
        done = everstep("download", job_id, *arguments)
        assert (done.status, words in done.err) == (2, True), done.err
    assert "is admin's" in detail(user("bob").get(f"/v1/jobs/{job_id}/model"), 403)

    (shard,) = output.checkpoints.glob("*/*.safetensors")
    shard.write_bytes(bytes(byte ^ (index > 50_000) for index, byte in enumerate(shard.read_bytes())))
    done = everstep("download", job_id, tmp_path / "new")
    assert (done.status, "broke off" in done.err, (tmp_path / "new").exists()) == (1, True, False)

    move(job_id, "succeeded", step=2)
    assert everstep("download", job_id, tmp_path / "final").status == 0
    assert contents(tmp_path / "final") == contents(output.model)


def test_download_and_export_take_an_average_and_a_dtype(jobs, move, served, spec, everstep, tmp_path):
    job_id = Client().submit_file(spec)["id"]
    config = start_run(jobs.get(job_id).spec)
    checkpoints = [random_checkpoint(config, step)[0] for step in (1, 2, 3)]
    export_model(config, checkpoints[2], Output(config.output).model)
    export_model(config, checkpoints[2], tmp_path / "expected", Precision.BF16, checkpoints[:1])
    move(job_id, "succeeded", step=3)
    for command, source in (("export", config.output), ("download", job_id)):
        done = everstep(command, source, tmp_path / command, "--average", "3,1", "--dtype", "bfloat16")
        assert done.out.startswith("The mean of steps 3,1 is in"), done.err
        assert contents(tmp_path / command) == contents(tmp_path / "expected")
        for options, words in {
            "--step 1 --step=2": "write --average",
            "--step 1 --average 1,2": "are both given",
            "--average 1,1": "a step twice",
            "--average 1-3": "such as 10,20,30",
            "--average 1,4": "Use one of 1, 2, 3",
            "--dtype int8": "Use fp32, bf16 or fp16",
        }.items():
            done = everstep(command, source, tmp_path / "new", *options.split())
            assert (done.status, words in done.err) == (2, True), done.err
    for options in ("--format dcp --average 1,2", "--format dcp --dtype bf16", "--names torchtitan"):
        done = everstep("export", config.output, tmp_path / "new", *options.split())
        assert (done.status, "--format dcp" in done.err) == (2, True), done.err
