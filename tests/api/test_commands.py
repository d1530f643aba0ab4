"""The commands that start no cluster."""

import io
import json
import signal
import sys
import time

import pytest

from everstep.api import client
from everstep.api.rest.server import bind
from everstep.service.domain.events import Entry, EntryKind
from everstep.service.spec.loading import load_spec
from everstep.workers.storage import output_lock
from everstep.workers.storage.json_lines import append_lines
from everstep.workers.storage.output import Output
from tests.support.commands import without_modules
from tests.support.specs import start_run, write_spec


@pytest.fixture
def spec(tmp_path):
    """Three rows, in two steps."""
    (tmp_path / "a.jsonl").write_text('{"text": "abcd"}\n{"text": "efgh"}\n')
    return write_spec(tmp_path, data={"train": "a.jsonl", "seq_len": 4}, train={"steps": None, "global_batch_size": 2})


def test_help_needs_no_slow_import():
    done = without_modules(["torch", "ray", "fastapi", "pydantic", "sqlalchemy", "numpy", "httpx"], "--help")
    assert (done.returncode, done.stderr) == (0, "")
    assert "validate" in done.stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--set train.stesp=1", "Did you mean train.steps?"),
        ("--set data=empty.txt", "which is empty"),
        ("--set data=late.jsonl", "line 501 is not valid JSON"),
        ("--set parallel.tp=2 --nodes 2 --devices-per-node 1", "must fit in one node"),
        ("--set resources.devices=4 --devices-per-node 2", "needs 4 devices, and 2 can be had"),
        ("--set output=taken --set train.seed=1", "holds another run: its train.seed"),
        ("--set output=busy", "is in use by a running job"),
    ],
)
def test_run_refuses_bad_input_before_ray_is_imported(spec, tmp_path, request, options, words):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "late.jsonl").write_text('{"text": "a"}\n' * 500 + "{")
    for output in ("taken", "busy"):
        start_run(load_spec(spec, [f"output={output}"]))
    append_lines(tmp_path / "taken/steps.jsonl", [{"step": 1, "generation": 1}])
    request.addfinalizer(output_lock.OutputLock(Output(tmp_path / "busy"), first=True).release)
    # FastAPI is imported before a cluster is started, so input that slips through still starts none.
    done = without_modules(["ray", "torch", "fastapi"], "run", spec, *options.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["validate", "data show", "submit"])
def test_missing_spec_exits_2_with_one_json_document(everstep, tmp_path, command):
    done = everstep(*command.split(), tmp_path / "absent.yaml", "--json")
    assert (done.status, done.err) == (2, f"error: {json.loads(done.out)['error']}\n")
    assert "absent.yaml cannot be read" in done.err


def test_validate_gives_the_layout_and_writes_nothing(everstep, spec, tmp_path):
    assert "starts a new run" in everstep("validate", spec).out
    done = everstep("validate", spec, "--nodes", 2, "--devices-per-node", 2, "--set", "parallel.tp=2", "--json")
    layout = json.loads(done.out)["layout"]
    assert (done.status, layout["dp"], layout["tp"]) == (0, 2, 2)
    assert not (tmp_path / "out").exists()


def test_data_show_gives_the_exact_batches(everstep, spec):
    steps = json.loads(everstep("data", "show", spec, "--step", 1, "--steps", 2, "--json").out)["steps"]
    assert [(step["step"], step["position_ids"]) for step in steps] == [(1, [[0, 1, 2, 3]] * 2), (2, [[0, 1, 2, 3]])]
    rows = {bytes(ids): labels for step in steps for ids, labels in zip(step["input_ids"], step["labels"], strict=True)}
    assert rows == {b"abcd": [*b"bcd\0"], b"\0efg": [*b"efgh"], b"h\0\0\0": [0, -100, -100, -100]}
    assert json.loads(everstep("data", "show", spec, "--step", 2, "--json").out)["steps"] == steps[1:]
    too_far = everstep("data", "show", spec, "--step", 3)
    assert (too_far.status, "the job has 2 steps" in too_far.err) == (2, True)


def test_data_show_marks_the_trained_tokens(everstep, spec):
    lines = everstep("data", "show", spec, "--steps", 2).out.splitlines()
    assert {"a⟦bcd<|endoftext|>⟧", "<|endoftext|>⟦efgh⟧", "h⟦<|endoftext|>⟧"} <= set(lines)


def test_data_show_works_on_a_terminal_without_unicode(spec):
    done = without_modules(["ray", "torch"], "data", "show", spec, PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture
def job_id(everstep, served, spec):
    return everstep("submit", spec, "--set", "name=mine").out.strip()


def test_submitted_job_is_listed_and_shown(everstep, job_id):
    job = json.loads(everstep("status", job_id, "--json").out)
    assert (job["name"], json.loads(everstep("list", "--json").out)) == ("mine", {"items": [job], "next": None})
    assert everstep("list").out.splitlines()[1].split()[:3] == [job_id, "mine", "queued"]
    assert job["reason"] in everstep("status", job_id).out
    assert everstep("nodes").out.splitlines()[1].split() == ["node-0", "127.0.0.1", "2", "ready"]


def test_commands_steer_a_job(everstep, jobs, job_id, move):
    for typed, devices in ("2", 2), ("2-4", {"min": 2, "max": 4}), ("2-", {"min": 2, "max": None}), ("auto", "auto"):
        assert everstep("resize", job_id, typed).status == 0
        assert jobs.get(job_id).spec.plain()["resources"]["devices"] == devices
    assert (everstep("suspend", job_id).status, jobs.get(job_id).wish) == (0, "suspend")
    move(job_id, "suspended")
    assert json.loads(everstep("resume", job_id, "--json").out)["state"] == "queued"
    assert (everstep("cancel", job_id).status, jobs.get(job_id).wish) == (0, "cancel")


def test_following_the_log_prints_each_line_once_until_the_job_ends(everstep, job_id, move, monkeypatch):
    lines = [Entry(n, EntryKind.LOG, {"time": 0, "rank": n % 2 or None, "text": f"line {n}"}) for n in range(1, 6)]
    move(job_id, "running", lines[:3])
    moves = iter([("running", []), ("succeeded", lines[3:])])
    monkeypatch.setattr(client, "_PAGE", 2)
    monkeypatch.setattr(time, "sleep", lambda _: move(job_id, *next(moves)))
    printed = [line.split("  ")[1] for line in everstep("logs", job_id, "-f").out.splitlines()]
    assert printed == ["[rank 1] line 1", "line 2", "[rank 1] line 3", "line 4", "[rank 1] line 5"]
    assert json.loads(everstep("logs", job_id, "--json").out)["items"] == [line.record for line in lines]


@pytest.mark.parametrize(("state", "status"), [("succeeded", 0), ("failed", 1), ("suspended", 1)])
def test_wait_exits_0_only_on_success(everstep, job_id, move, state, status):
    move(job_id, state, [Entry(1, EntryKind.EVENT, {"time": 0, "kind": state, "step": 0, "message": "It ended."})])
    done = everstep("wait", job_id, "--json")
    assert (done.status, json.loads(done.out)["state"], "It ended." in done.err) == (status, state, True)


def test_refusal_of_the_service_exits_2_in_its_own_words(everstep, job_id, spec, monkeypatch):
    for arguments, words in [
        *((("status", unknown), "there is no job") for unknown in ("absent", ".", "a?b", "")),
        (("submit", spec), "is in use by job"),
        (("resize", job_id, "many"), "resources.devices cannot be many"),
    ]:
        done = everstep(*arguments)
        assert (done.status, words in done.err) == (2, True), done.err
    monkeypatch.setenv("EVERSTEP_TOKEN", "wrong")
    assert "token is missing or wrong" in everstep("list").err


@pytest.mark.parametrize(("scheme", "status", "words"), [("http://", 1, "Start `everstep serve`"), ("", 2, "http://")])
def test_service_that_cannot_be_reached_is_named(everstep, monkeypatch, scheme, status, words):
    with bind("127.0.0.1", 0) as not_listening:
        monkeypatch.setenv("EVERSTEP_URL", f"{scheme}127.0.0.1:{not_listening.getsockname()[1]}")
        done = everstep("list")
    assert (done.status, words in done.err) == (status, True)


def test_tokens_users_and_secrets_are_managed_by_command(everstep, served, jobs, monkeypatch):
    token = everstep("token", "create", "ann", "--max-devices", 4, "--max-priority", "unlimited").out.strip()
    assert everstep("user", "set", "ann", "--allow-code").status == 0
    assert everstep("user", "list").out.splitlines()[2].split() == [
        "ann",
        "user",
        "4",
        "unlimited",
        "yes",
        "own",
        "none",
    ]
    assert "whole number" in everstep("user", "set", "ann", "--max-devices", "many").err
    monkeypatch.setenv("EVERSTEP_TOKEN", token)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfa value\r\n")))
    assert everstep("secret", "set", "MY_KEY").status == 0
    assert jobs.vault.values("ann", ["MY_KEY"]) == {"MY_KEY": "a value"}
    for arguments in (["A=hunter2"], ["A", "hunter2"]):
        done = everstep("secret", "set", *arguments)
        assert (done.status, "hunter2" in done.err) == (2, False)
    assert "MY_KEY" in everstep("secret", "list").out
    assert (everstep("secret", "remove", "MY_KEY").status, jobs.vault.names("ann")) == (0, {})
    assert "takes the role admin" in everstep("token", "create", "bob").err
    (own,) = json.loads(everstep("token", "list", "--json").out)["items"]
    assert (everstep("token", "revoke", own["id"]).status, everstep("list").status) == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--tls-key", "a"], "without --tls-cert"),
        (["--tls-cert", "absent"], "No such file"),
        (["--webhook", "hooks/hunter2"], "http://"),
        (["--root", "s3://a:hunter2@b/c"], "password"),
        (["--worker-groups", '[{"devices": 8}]'], "0.max_nodes is missing"),
        (["--join-as-node"], "--ray-address is missing"),
        (["--db", "postgresql://a:hunter2@b:port/c"], "not the URL of a database"),
    ],
)
def test_serve_refuses_bad_options_and_shows_no_password(everstep, arguments, words, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    done = everstep("serve", "--port", 0, *arguments)
    assert (done.status, words in done.err, "hunter2" in done.err) == (2, True, False), done.err
