"""What the service says of jobs and nodes is so, and what it refuses changes nothing."""

import contextlib
import dataclasses
import itertools
import time

import pytest

from everstep.service.cluster.embedded import EmbeddedRay
from everstep.service.domain.events import EntryKind, service_event
from everstep.service.domain.job_state import DesiredState, JobState
from everstep.service.domain.settings import Settings, WorkerGroup
from everstep.service.domain.users import ADMIN, Roots
from everstep.service.operations import steering
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.kept_acts import KeepingStore, steered
from everstep.service.planner.hardware import cpu_node
from everstep.service.runs.resolving import resolve
from everstep.service.store.cluster_records import ClusterView, Holding
from everstep.service.store.database import open_database
from everstep.service.store.store import Store
from everstep.workers.contract.reports import TrainerExit
from everstep.workers.records.run_record import require_record
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output
from tests.api.test_steering import carry_out, trained  # noqa: F401
from tests.support.problems import detail
from tests.support.rayless import Rayless
from tests.support.reference import column
from tests.support.specs import tiny_document
from tests.support.state_events import EVENTS_OF_STATE, names_its_cause
from tests.support.steering import course, pretend_checkpoint, pretend_step, recorded, steerable_spec


@pytest.fixture
def settings(tmp_path):
    return Settings(Roots(str(tmp_path / "users")), webhooks=("http://127.0.0.1/never-sent",))


def announced(jobs):
    deliveries, texts = jobs.store.deliveries, []
    while oldest := deliveries.oldest(deliveries.addresses[0]):
        texts.append(oldest[1]["text"].partition("), ")[2])
        deliveries.remove(oldest[0])
    return texts


def test_verdict_says_that_a_job_would_wait_and_names_the_closed_nodes(http, tmp_path):
    def wait(**resources):
        document = tiny_document(tmp_path, resources=resources)
        return http.post("/v1/validate", json=document).json()["would_wait"]

    assert wait(devices=6) is None
    assert "can never fit this one: resources.devices needs 7 devices, and 6 can be had" in wait(devices=7)
    assert "no node matches resources.gpu" in wait(gpu="h100")
    closed = "It would wait for nodes that are closed to jobs, as it needs 4 devices."
    for action, words in (("cordon", "cordoned"), ("drain", "drained")):
        for node in ("node-1", "node-2"):
            http.post(f"/v1/nodes/{node}/{action}")
        assert (wait(devices=2), wait(devices=4)) == (None, f"{closed} Nodes node-1 and node-2 are {words}.")
    assert "needs 7 devices, and 6 can be had" in wait(devices=7)


def test_node_is_draining_until_it_is_empty_and_stays_so_when_its_embedded_cluster_restarts(http, jobs, monkeypatch):
    def start_cluster(prefix, holdings=()):
        nodes = []
        monkeypatch.setattr(EmbeddedRay, "_start_head", lambda cluster: cluster._folder.rmdir())
        monkeypatch.setattr(EmbeddedRay, "_keep", lambda _, __, options, ___: nodes.append(options["labels"]))
        EmbeddedRay.start(jobs.nodes, tied=True)
        nodes = tuple(cpu_node(f"{prefix}-{at}", "127.0.0.1", 2, 1 << 34, labels) for at, labels in enumerate(nodes))
        jobs.store.cluster.publish(ClusterView(nodes, (), holdings))
        return states()

    def states():
        return column(http.get("/v1/nodes").json()["items"], "state")

    start_cluster("old", (Holding("job", "old-1", ("cpu:0",)),))
    for path in ("old-1/drain", "old-2/cordon"):
        http.post(f"/v1/nodes/{path}")
    assert (states(), start_cluster("new")) == (["ready", "draining", "cordoned"], ["ready", "drained", "cordoned"])
    for path in ("new-1/cordon", "new-2/uncordon"):
        http.post(f"/v1/nodes/{path}")
    assert (states(), len(jobs.store.cluster.restrictions())) == (["ready", "cordoned", "ready"], 1)


def test_last_checkpoint_follows_a_rollback_a_recovery_and_damage(http, jobs, move, tmp_path):
    job_id = jobs.store.add_job(steerable_spec(tmp_path), None).id

    def last_after(kind, step, **details):
        move(job_id, "running", service_event(kind, step, "", **details))
        return (saved := http.get(f"/v1/jobs/{job_id}").json()["checkpoint"]) and (saved["step"], saved["seconds"])

    for step in (20, 50, 100, 229):
        last_after("checkpoint", step, seconds=step / 10)
    assert last_after("recovered", 230, seconds=1, checkpoint_step=100) == (229, 22.9)  # committed meanwhile
    assert last_after("rolled_back", 100) == (100, 10)
    assert last_after("recovered", 60, seconds=1, checkpoint_step=50) == (50, 5)
    assert last_after("checkpoint_damaged", 50, checkpoint_step=20) == (20, 2)
    assert last_after("rolled_back", 0) is None


ENDED = ("succeeded", "failed", "cancelled")
REFUSALS = [
    (("running", "suspended"), "resize", {"devices": 7}, "needs 7 devices, and 6 can be had"),
    (("running",), "update", {"set": {"resources.gpu": "h100"}}, "no node matches"),
    (("running",), "update", {"set": {"resources.devices": 8, "train.lr": 1e-5}}, "needs 8 devices"),
    (("running", *ENDED), "update", {"set": {"train.steps": 18, "train.lr": 1e-5}, "resume": True}, "at least 19"),
    (("running",), "update", {"set": {"train.lr": 1e-5}, "at_step": 30}, "the run has ended by then"),
    (("running",), "update", {"set": {"data.train": "sample:python-stdlib"}, "at_step": 21}, "at least 21"),
    (("cancelled",), "update", {"set": {"train.steps": 30}}, "was cancelled, and would train again"),
    (("cancelled",), "rollback", {"to_step": 10}, "was cancelled, and would train again"),
    (("running", "failed"), "rollback", {"to_step": 5}, "step 5 is damaged"),
]


@pytest.mark.parametrize("state", ["running", "suspended", *ENDED])
def test_act_that_cannot_work_is_refused_at_once_and_changes_nothing(http, jobs, trained, state):  # noqa: F811
    job_id, output = trained(state)
    (output.checkpoints / "step-00000005/g000001.0-shard00000.safetensors").remove()

    def everything():
        files = {str(file): file.read_bytes() for file in output.root.files()}
        return jobs.get(job_id), http.get(f"/v1/jobs/{job_id}/events").json(), files

    before = everything()
    for _, route, body, words in (refusal for refusal in REFUSALS if state in refusal[0]):
        answer = http.post(f"/v1/jobs/{job_id}/{route}", json=body)
        assert (answer.status_code in (409, 422), words in answer.text) == (True, True), answer.text
        assert everything() == before


def test_new_rate_for_a_finished_job_is_refused_at_once(http, jobs, move, tmp_path):
    spec = recorded(steerable_spec(tmp_path, train={"steps": None})).spec
    pretend_step(spec, 6)
    move(job_id := jobs.store.add_job(spec, None).id, "succeeded", step=6)
    refused = http.post(f"/v1/jobs/{job_id}/update", json={"set": {"train.lr": 1e-5}})
    assert "the run would end with step 6, before the change is in force" in detail(refused, 422)
    assert http.post(f"/v1/jobs/{job_id}/update", json={"set": {"train.lr": 1e-5, "train.epochs": 2}}).is_success


def test_resize_may_count_on_the_nodes_that_the_autoscaler_can_add(http, jobs, trained):  # noqa: F811
    path = f"/v1/jobs/{trained('running')[0]}"
    jobs.settings = dataclasses.replace(jobs.settings, worker_groups=(WorkerGroup(devices=2, max_nodes=4),))
    assert [http.post(f"{path}/resize", json={"devices": size}).status_code for size in (9, 8)] == [422, 200]
    (event,) = http.get(f"{path}/events").json()["items"]
    assert (event["kind"], event["user"], event["set"]) == ("updated", "admin", {"resources.devices": 8})


def test_second_resume_that_meets_the_first_does_nothing(jobs, trained, monkeypatch):  # noqa: F811
    job_id, _ = trained()
    monkeypatch.setattr(jobs, "require_output", lambda _: Jobs(jobs.store, settings=jobs.settings).resume(job_id))
    assert jobs.resume(job_id).status.state == "queued"
    assert column(jobs.store.records_page(jobs.get(job_id), EntryKind.EVENT, None, 9).items, "kind") == ["resumed"]


def test_pinned_checkpoint_outlasts_a_rollback_and_forks_as_the_run_that_made_it(http, jobs, move, tmp_path):
    def listed():
        found = http.get(f"{path}/checkpoints").json()["items"]
        return [(one["step"], one["generation"], one["abandoned"]) for one in found]

    def fork(name, **fields):
        return recorded(steerable_spec(tmp_path, output=name, fork_from={"output": "out", "step": 8, **fields})).spec

    spec = recorded(steerable_spec(tmp_path)).spec
    Generations(output := Output(spec.output)).claim(0)
    for step in (2, 6, 8):
        pretend_checkpoint(spec, step)
    move(job_id := jobs.store.add_job(spec, None).id, "suspended", step=8)
    path, as_it_was = f"/v1/jobs/{job_id}", course(spec, 9)
    http.post(f"{path}/checkpoints/8/pin").raise_for_status()
    http.post(f"{path}/rollback", json={"to_step": 2, "skip": [[3, 4]]}).raise_for_status()
    carry_out(jobs, job_id)
    assert listed() == [(2, 1, False), (8, 1, True)]
    assert course(fork("first"), 9) == as_it_was != course(spec, 9)

    pretend_checkpoint(spec, 8, generation := Generations(output).claim(2))
    move(job_id, "suspended", step=8, generation=generation)
    assert listed() == [(2, 1, False), (8, 1, True), (8, generation, False)]
    assert (course(fork("old", generation=1), 9), course(fork("new"), 9)) == (as_it_was, course(spec, 9))
    document = tiny_document(tmp_path, output="other", fork_from={"output": spec.output, "step": 6, "generation": 1})
    assert "keeps no checkpoint of step 6 of that generation" in detail(http.post("/v1/validate", json=document), 422)
    assert http.post(f"{path}/checkpoints/8/unpin?generation=1").json()["abandoned"]
    assert listed() == [(2, 1, False), (8, generation, False)]


def test_job_that_stops_unasked_is_announced_and_keeps_its_series_until_someone_acts(http, jobs, move, tmp_path):
    def is_paging():
        return f'everstep_job_stopped_seconds{{job_id="{job_id}"' in http.get("/metrics").text

    job_id = jobs.store.add_job(steerable_spec(tmp_path), None).id
    move(job_id, "suspended", service_event("suspended", 5, "A private row.", because="spike", unasked=True), loss=9)
    (text,) = announced(jobs)
    assert text.startswith("suspended: The job has suspended itself after a spike.")
    assert (is_paging(), "everstep_job_loss{" in http.get("/metrics").text) == (True, True)
    jobs.resume(job_id)
    assert not is_paging()
    for kind, details, pages in (("waiting", {"unasked": True}, True), ("restarted", {}, False), ("failed", {}, True)):
        move(job_id, "failed" if kind == "failed" else "queued", service_event(kind, 5, "Words.", **details))
        assert (is_paging(), len(announced(jobs))) == (pages, pages)
    jobs.store.update(jobs.get(job_id), stopped_at=time.time() - 2 * 86400)
    assert not is_paging()


def test_acts_that_everstep_run_was_given_outlive_it(tmp_path):
    given, numbers = steerable_spec(tmp_path), itertools.count()

    def run(spec=given):
        """Its database is new each time."""
        so_far, store = steered(spec), KeepingStore(open_database(f"sqlite:///{tmp_path}/{next(numbers)}.db"))
        jobs = Jobs(store, [cpu_node("node", "127.0.0.1", 4, 1 << 34)])
        store.keep(job := jobs.submit(so_far.spec), so_far)
        return jobs, job.id

    Generations(output := Output(recorded(given).spec.output)).claim(0)
    for step in (2, 4):
        pretend_checkpoint(given, step)
    jobs, job_id = run()
    assert not output.journals.exists()
    jobs.resize(job_id, 2)
    asked = steering.update(jobs, job_id, {"train.lr": 5e-4}, None, ADMIN).acts
    jobs, job_id = run()
    assert (column(map(vars, jobs.get(job_id).acts), "id"), jobs.get(job_id).spec.resources.devices) == (
        [asked[0].id],
        2,
    )
    carry_out(jobs, job_id)
    assert require_record(output).config.train.rate_phase(5).lr == 5e-4
    pretend_checkpoint(given, 7)
    jobs, job_id = run()
    assert (jobs.get(job_id).acts, resolve(jobs.get(job_id).spec, ()).config.train.rate_phase(5).lr) == ((), 5e-4)
    steering.roll_back(jobs, job_id, 2, [], ADMIN)
    jobs, job_id = run(edited := given.model_copy(update={"priority": -1, "changes": jobs.get(job_id).spec.changes}))
    carry_out(jobs, job_id)
    assert (jobs.get(job_id).status.step, jobs.get(job_id).spec.resources) == (2, edited.resources)


@pytest.fixture
def service(tmp_path, monkeypatch):
    """Fails a test in which a job's state changes with no event that names a cause."""
    change, told = Store._change, {}

    def checked(store, connection, job, decide):
        def deciding(now):
            decided = decide(now)
            events = told[now.id] = told.get(now.id, []) + [
                one.record for one in decided.entries if "kind" in one.record
            ]
            state = decided.status.state if decided.status else now.status.state
            is_for_an_act = decided.columns.get("acts") or (now.stop and now.stop.back_to)  # whose own event tells
            is_told_by_its_fault = state == "starting" and now.status.state != "queued"
            if state != now.status.state and not (is_for_an_act or is_told_by_its_fault):
                untold.extend(
                    [state] * (not any(e["kind"] in EVENTS_OF_STATE[state] and names_its_cause(e) for e in events))
                )
                told[now.id] = [event for event in events if event["kind"] not in EVENTS_OF_STATE[state]]
            return decided

        change(store, connection, job, deciding)

    untold = []
    monkeypatch.setattr(Store, "_change", checked)
    with contextlib.closing(Rayless(tmp_path, monkeypatch)) as service:
        yield service
    assert not untold


def story(service, job_id):
    return [(event["kind"], event.get("because"), event.get("user")) for event in service.records(job_id)]


def test_each_stop_and_start_says_who_or_what_caused_it(service, tmp_path):
    jobs, job_id = service.jobs, service.start(resume_command="same", resources={"devices": 4})
    for count, wish in enumerate((DesiredState.SUSPEND, DesiredState.PAUSE), 2):
        jobs.suspend(job_id, wish)
        service.wait_for_end(job_id)
        assert bool(jobs.get(job_id).stopped_at) == (wish is DesiredState.PAUSE)
        jobs.resume(job_id, by_the_service=wish is DesiredState.PAUSE)
        service.wait_for_start(job_id, count)
    urgent = service.start(name="urgent", output="urgent", priority=5)
    service.wait_until(lambda: "other jobs to free devices" in service.status_of(job_id).reason, "its reason")
    assert jobs.get(job_id).stopped_at
    for one in (job_id, urgent):
        jobs.cancel(one)
        service.wait_for_end(one)
    start, cancelled = [("starting", "scheduler", None), ("started", None, None)], ("cancelled", "user", "admin")
    assert story(service, job_id) == [
        *(*start, ("suspended", "user", "admin"), ("resumed", "user", "admin")),
        *(*start, ("suspended", "service", None), ("resumed", "service", None)),
        *(*start, ("yielding", None, None), ("waiting", "scheduler", None), cancelled),
    ]
    assert (story(service, urgent), jobs.get(job_id).stopped_at) == ([*start, cancelled], None)


def test_queued_job_says_how_many_devices_it_keeps(service):
    job_id = service.start(resume_command="same", resources={"devices": 4})
    service.nodes[0] = service.nodes[0].with_devices(["cpu:0"])
    service.wait_until(lambda: service.status_of(job_id).state == "queued", "its wait")
    assert (service.status_of(job_id).held_devices, bool(service.jobs.get(job_id).stopped_at)) == (1, True)


def test_recovery_of_a_plain_script_claims_nothing_about_its_state(service):
    job_id = service.start(resume_command="same", resources={"devices": 1})
    service.agent(job_id).say(TrainerExit(1, 0, time.time(), -9))
    service.wait_for_start(job_id, 2)
    recovered = service.records(job_id)[-1]
    assert (recovered["kind"], recovered["source"], recovered["steps_lost"]) == ("recovered", None, None)


@pytest.mark.parametrize("state", ["suspended", "failed", "succeeded"])
def test_stopped_job_whose_update_is_refused_later_is_as_it_was(service, tmp_path, state):
    spec, jobs = recorded(steerable_spec(tmp_path)).spec, service.jobs
    pretend_checkpoint(spec, 4)
    job = jobs.store.add_job(spec, None)
    status = dataclasses.replace(job.status, state=JobState(state), step=4, reason="Its reason.")
    wish = DesiredState.SUSPEND if state == "suspended" else DesiredState.RUN
    jobs.store.update(job, status, service_event(state, 4, "", because="user"), wish=wish)
    steering.update(jobs, job.id, {"data.train": str(tmp_path / "b.jsonl")}, None, ADMIN)
    (tmp_path / "b.jsonl").unlink()
    assert (service.wait_for_end(job.id), jobs.get(job.id).wish, jobs.get(job.id).spec) == (status, wish, spec)
    assert column(service.records(job.id), "kind") == [state, "refused"]
