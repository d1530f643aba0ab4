"""Each milestone is evaluated by a job of its own, whose numbers join the run's curves."""

import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from everstep.api.client import Client
from everstep.api.rest.app import create_app
from everstep.api.rest.server import bind, serving
from everstep.service.domain.events import Scores, service_event
from everstep.service.domain.job_state import JobState
from everstep.service.domain.settings import Settings
from everstep.service.domain.users import ADMIN, Roots
from everstep.service.leader.follow_ups import FollowUps
from everstep.service.operations import steering
from everstep.service.planner.hardware import cpu_node
from everstep.service.runs.demand import code_demand
from everstep.service.runs.records import record_code
from everstep.service.runs.scores import read_scores
from everstep.service.scheduler.allocation import Claim, allocate
from everstep.service.scheduler.autoscaling import wanted_devices
from everstep.service.scheduler.claims import Shares
from everstep.service.spec.loading import parse_spec
from everstep.service.spec.sections import TrackingSpec
from everstep.service.store.database import open_database
from everstep.service.store.store import Store
from everstep.workers.contract.errors import InputError
from everstep.workers.models.export import export_model
from everstep.workers.own_code.evaluation import evaluate
from everstep.workers.processes.calls import call
from everstep.workers.records.run_record import require_record
from everstep.workers.state.checkpoints import find_checkpoint
from everstep.workers.storage.output import Output
from everstep.workers.storage.paths import storage_path
from tests.support import pre_training_guide
from tests.support.problems import detail
from tests.support.random_checkpoints import random_checkpoint
from tests.support.rayless import Rayless
from tests.support.reference import column
from tests.support.specs import start_run, tiny_document, tiny_spec, wait_for

SCRIPT = """
import json, os, pathlib, sys
from safetensors.numpy import load_file

if os.environ["EVERSTEP_STEP"] == os.environ["BAD_STEP"]:
    sys.exit("no such task")
norm = load_file(sys.argv[1].removeprefix("pretrained=") + "/model.safetensors")["model.norm.weight"]
pathlib.Path(os.environ["EVERSTEP_RESULTS"], "all.json").write_text(json.dumps({"norm": {"sum": float(norm.sum())}}))
"""
SMALL = {"model": {"overrides": {"num_hidden_layers": 1}}, "resources": {"devices": 1}}


@pytest.fixture
def settings(tmp_path):
    return Settings(Roots(str(tmp_path / "users"), (str(tmp_path),)))


def evaluations(jobs):
    return [job for job in reversed(jobs.store.jobs_page(None, 100).items) if job.spec.evaluates]


def curve(jobs, run):
    points = jobs.store.chart(jobs.get(run), None, None, 1000)
    return {one["step"]: one["curves"]["scores/norm/sum"][1] for one in points if "scores/norm/sum" in one["curves"]}


@pytest.mark.slow
def test_each_milestone_is_evaluated_once_and_its_scores_reach_curves_and_trackers(tmp_path, monkeypatch, warm_parent):
    def expected(*steps):
        for step in steps:
            export_model(require_record(output).config, find_checkpoint(output, step), tmp_path / "model")
            yield step, float(load_file(tmp_path / "model/model.safetensors")["model.norm.weight"].sum())

    def settle():
        service.wait_until(lambda: not jobs.store.has_work(), "the evaluations")

    (tmp_path / "score.py").write_text(SCRIPT)
    (tmp_path / "scratch").mkdir()
    command = ["python", "score.py", "pretrained=$(EVERSTEP_MODEL)"]
    evaluation = {"command": command, "devices": 0, "env": {"TMPDIR": str(tmp_path / "scratch")}}
    fields = {"train": {"steps": 7}, "checkpoint": {"keep_every_steps": 3}, "env": {"BAD_STEP": "6"}}
    with contextlib.closing(Rayless(tmp_path, monkeypatch, devices=1, parent=warm_parent)) as service:
        jobs, output = service.jobs, service.output
        run = jobs.submit(tiny_spec(tmp_path, milestone_job=evaluation, **SMALL, **fields)).id
        for count in (1, 3):
            service.wait_until(lambda count=count: len(evaluations(jobs)) >= count, "an evaluation")
            service.restart()
        service.wait_for_start(evaluations(jobs)[0].id, 1)
        assert not any(service.held.get(job.id) for job in evaluations(jobs))
        service.restart()
        settle()
        states = [(job.spec.evaluates.step, job.status.state) for job in evaluations(jobs)]
        assert states == [(3, "succeeded"), (6, "failed"), (7, "succeeded")]
        assert curve(jobs, run) == dict(expected(3, 7))
        told = [(event["step"], event["kind"]) for event in service.records(run) if "scores" in event["kind"]]
        assert sorted(told) == [(3, "scores"), (6, "no_scores"), (7, "scores")]
        assert (service.status_of(run).state, jobs.get(run).tally.faults) == ("succeeded", {})
    shown = EventAccumulator(str(output.tensorboard)).Reload().Tensors("scores/norm/sum")
    assert {one.step: one.tensor_proto.float_val[0] for one in shown} == pytest.approx(dict(expected(3, 7)))
    assert list((tmp_path / "scratch").rglob("*.safetensors")) == []


@pytest.mark.slow
def test_running_job_logs_scores_itself_and_a_rollback_has_its_milestone_evaluated_again(
    tmp_path, monkeypatch, warm_parent
):
    def finish(job, value):
        """As its driver would, had its command written that."""
        record_code(job.spec)
        (results := Output(job.spec.output).results).make_folder()
        (results / "all.json").write_text(json.dumps({"norm": {"sum": value}}))

    def end(job):
        jobs.store.update(job, dataclasses.replace(job.status, state=JobState.SUCCEEDED))
        service.wait_until(lambda: job.id in column(told(), "job"), "its event")

    def told():
        return [event for event in service.records(run) if "scores" in event["kind"]]

    def of_step(step, count):
        found = service.wait_until(
            lambda: [job for job in evaluations(jobs) if job.spec.evaluates.step == step][count - 1 :], "its job"
        )
        service.wait_until(lambda: jobs.get(found[0].id).run_id, "its preparation")
        return found[0]

    evaluation = {"command": ["true"], "labels": {"kind": "absent"}}  # so that it stays in the queue
    fields = {"train": {"steps": 1_000_000, "global_batch_size": 2}, "checkpoint": {"keep_every_steps": 40}}
    with contextlib.closing(Rayless(tmp_path, monkeypatch, parent=warm_parent)) as service:
        jobs = service.jobs
        run = jobs.submit(tiny_spec(tmp_path, milestone_job=evaluation, **SMALL, **fields)).id
        finish(first := of_step(40, 1), 1.0)
        finish(abandoned := of_step(80, 1), 2.0)
        end(first)
        assert (curve(jobs, run), jobs.get(run).unlogged_scores) == ({40: 1.0}, ())
        steering.roll_back(jobs, run, 40, (), ADMIN)
        finish(again := of_step(80, 2), 3.0)
        end(again)
        end(abandoned)
        jobs.cancel(run)
        service.wait_for_end(run)
        assert (curve(jobs, run), "has abandoned that checkpoint" in told()[-1]["message"]) == ({40: 1, 80: 3}, True)
        assert [job.spec.evaluates.step for job in evaluations(jobs)].count(40) == 1
    shown = EventAccumulator(str(service.output.tensorboard)).Reload().Tensors("scores/norm/sum")
    assert [(one.step, one.tensor_proto.float_val[0]) for one in shown] == [(40, 1), (80, 3)]


def test_next_leader_starts_the_evaluations_that_are_missing_and_no_others(jobs, move, tmp_path):
    def lead():
        follow_ups = FollowUps(jobs)
        wait_for(lambda: follow_ups.advance() or not jobs.store.jobs_to_follow_up(), "the follow-up")
        return [job.spec.evaluates.step for job in evaluations(jobs)]

    run = jobs.submit(tiny_spec(tmp_path, milestone_job={"command": ["true"]}, checkpoint={"keep_every_steps": 5}))
    jobs.store.update(run, run_id=(config := start_run(run.spec)).run_id, has_controller=True)
    for step in (4, 5, 10):
        random_checkpoint(config, step)
    move(run.id, "running", service_event("checkpoint", 5, "The event of step 10 was lost."))
    assert lead() == [5, 10]
    random_checkpoint(config, 20)
    move(run.id, "succeeded")
    assert lead() == [5, 10, 20]


@pytest.mark.slow
def test_run_in_an_object_store_is_evaluated_on_the_nodes_disk(tmp_path, s3, monkeypatch):
    def command(words, variables):
        assert not stale.exists()
        assert words == ["score", f"--at={variables['EVERSTEP_MODEL']},$(OTHER),$EVERSTEP_STEP"]
        norm = load_file(Path(variables["EVERSTEP_MODEL"], "model.safetensors"))["model.norm.weight"]
        (folder := Path(variables["EVERSTEP_RESULTS"], "a model")).mkdir()
        (folder / "r.json").write_text(json.dumps({"first": float(norm[0])}))
        return 0

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    config = start_run(tiny_spec(tmp_path, output=f"{s3.new_folder()}/run", **SMALL))
    weights = random_checkpoint(config, 2)[1]
    document = {"name": "e", "output": f"{config.output}/e", "evaluates": {"output": config.output, "step": 2}}
    document["command"] = ["score", "--at=$(EVERSTEP_MODEL),$(OTHER),$EVERSTEP_STEP"]
    code = record_code(parse_spec(document, tmp_path))
    evaluate(code, lambda *_: 1)
    (stale := next(tmp_path.glob("everstep-evaluations-*")) / "of a killed job").mkdir()
    assert evaluate(code, command) == 0
    assert read_scores(Output(code.output).results) == {"first": weights["model.norm.weight"][0]}
    assert [path.name for path in stale.parent.iterdir() if path.is_dir()] == []


def test_scores_are_the_numbers_of_json_files_and_of_a_harness_only_its_results(tmp_path):
    task = {"alias": "arc_easy", "acc,none": 0.25, "acc_stderr,none": 0.01, "exact_match,strict-match": 1}
    harness = {"results": {"arc_easy": task}, "config": {"batch_size": 8}, "date": 1.7e9}
    (tmp_path / "a__model").mkdir()
    (tmp_path / "a__model/results_2027.json").write_text(json.dumps(harness))
    (tmp_path / "a__model/samples.jsonl").write_text('{"doc_id": 1}\n{"doc_id": 2}\n')
    own = {"pass@1": 0.5, "../<b>": 2, "ok": True, "nan": float("nan"), "huge": 10**400, "all": [1]}
    (tmp_path / "own.JSON").write_text(json.dumps(own), "utf-16")
    expected = {"arc_easy/acc": 0.25, "arc_easy/exact_match_strict-match": 1, "pass_1": 0.5, "_/_b_": 2}
    assert read_scores(storage_path(tmp_path)) == expected


@pytest.mark.slow
def test_mlflow_takes_any_score_into_the_run_that_has_ended(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps({"pass@1": 1, "..": {"/é:": 2}, "": 3}))
    scores, uri = Scores("e", 5, read_scores(storage_path(tmp_path))), str(tmp_path / "store")
    tracking = TrackingSpec(tensorboard=False, mlflow={"uri": uri})
    function = "everstep.service.trackers.trackers:log_to_ended_run"
    assert call(function, tracking, (), "a", "id", uri, {}, [scores], timeout_seconds=120, environment={}) == []
    logged = (
        file.read_text().split()[1:3] for file in tmp_path.glob("store/*/*/metrics/scores/**/*") if file.is_file()
    )
    assert sorted(logged) == [["1.0", "5"], ["2.0", "5"], ["3.0", "5"]]


BAD_RESULTS = {
    "is not JSON": "{'a': 1}",
    "r.json is not JSON": "[" * 100_000,
    "wrote no number": "0.5",
    "1,001 numbers": json.dumps(dict.fromkeys(map(str, range(1001)), 1)),
    "over 200 bytes": json.dumps({"a" * 201: 1}),
    "over 16 MiB": " " * (17 << 20),
}


@pytest.mark.parametrize("words", BAD_RESULTS)
def test_results_that_cannot_be_charted_are_refused_with_the_cause(tmp_path, words):
    (tmp_path / "r.json").write_text(BAD_RESULTS[words])
    with pytest.raises(InputError, match=words):
        read_scores(storage_path(tmp_path))


def test_milestone_job_is_checked_at_validation_and_its_arguments_are_private(user, tmp_path):
    def document(**fields):
        job = {"command": [sys.executable, "--key=k3y"], "workdir": str(tmp_path), "env": {"A": "k3y"}} | fields
        return tiny_document(tmp_path, milestone_job=job)

    ann, bob = user("ann", may_run_code=True, max_devices=2), user("bob")
    assert "milestone_job: command could make" in detail(bob.post("/v1/validate", json=document()), 403)
    for words, status, fields in (
        ("milestone_job: workdir leads to /etc", 403, {"workdir": "/etc"}),
        ("milestone_job: devices needs 3, and ann's quota is 2", 403, {"devices": 3}),
        ("milestone_job: command runs absent.py", 422, {"command": ["python", "absent.py"]}),
        ("milestone_job: command begins with accelerate", 422, {"command": ["accelerate", "launch"]}),
        ("milestone_job: devices cannot be 0 beside gpu", 422, {"devices": 0, "gpu": "h100"}),
    ):
        assert words in detail(ann.post("/v1/validate", json=document(**fields)), status)
    path = f"/v1/jobs/{ann.post('/v1/jobs', json=document()).json()['id']}/spec"
    assert ("k3y" in ann.get(path).text, "k3y" in bob.get(path).text) == (True, False)


@pytest.mark.parametrize("announces", [False, True])
def test_webhooks_are_told_of_checkpoints_and_scores_if_asked(database, tmp_path, announces):
    store = Store(open_database(database), [address := "http://127.0.0.1/hook"], announces_checkpoints=announces)
    saved = service_event("checkpoint", 5, "Step 5 is saved.", path="out/checkpoints/step-5", seconds=1)
    store.update(store.add_job(tiny_spec(tmp_path), None), entries=saved + Scores("e", 5, {"acc": 0.5}).entries())
    told = []
    while oldest := store.deliveries.oldest(address):
        told.append(oldest[1]["event"].get("path") or oldest[1]["event"]["scores"])
        store.deliveries.remove(oldest[0])
    assert told == ["out/checkpoints/step-5", {"acc": 0.5}] * announces


def test_commands_without_devices_run_beside_others_one_to_a_node_and_stay_there(tmp_path):
    def claim(name, devices=0, **fields):
        spec = parse_spec({"name": name, "command": ["true"], "resources": {"devices": devices}}, tmp_path)
        return Claim(name, code_demand(spec), **fields)

    def places(claims, holdings=None):
        grants = allocate(claims, nodes, holdings or {})
        return [[node.id for node in grant.nodes] for grant in grants.values()]

    gpus = {"devices": ("GPU-0",), "gpu_memory_bytes": 1 << 36}
    nodes = [dataclasses.replace(cpu_node(name, "127.0.0.1", 1, 1 << 34), **gpus) for name in "xy"]
    running = claim("a", in_use=frozenset({("y", "cpu:host")}), started_at=1, queued_at=9)
    claims = [claim("run", 2), claim("c", queued_at=2), claim("b", queued_at=1), running]
    assert places(claims) == [["x", "y"], [], ["x"], ["y"]]
    (host,) = allocate(claims, nodes, {})["b"].nodes
    assert (host.devices, host.resource) == (("cpu:host",), "CPU")
    assert places([claim("b")], {"cordoned": frozenset({("x", "GPU-0")})}) == [["y"]]
    assert places([dataclasses.replace(running, unreachable={"y"})]) == [["x"]]
    assert (wanted_devices([claim("b")], nodes, Shares()), len(wanted_devices([claim("b")], [], Shares()))) == ([], 1)


@pytest.mark.slow
@pytest.mark.long
def test_commands_of_the_pre_training_guide_run_its_three_phases_on_one_node(tmp_path, monkeypatch, warm_parent):
    pre_training_guide.write_files(tmp_path, most_devices=1)
    with (
        contextlib.closing(Rayless(tmp_path, monkeypatch, devices=2, parent=warm_parent)) as service,
        bind("127.0.0.1", 0) as listener,
        serving(create_app(service.jobs, "secret"), listener) as url,
        pre_training_guide.start_commands(tmp_path, url, "secret") as shell,
    ):
        client = Client(url, "secret")
        try:
            wait_for(lambda: service.reconcile() or pre_training_guide.is_over(tmp_path, client, shell), "all", 400)
            pre_training_guide.assert_all_is_done(tmp_path, client, shell)
        finally:
            shell.kill()
