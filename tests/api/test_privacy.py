"""What users see of each other's jobs, and of the service's own logins."""

import json
import re
import shlex
from unittest import mock

import huggingface_hub
import pytest

from everstep.service.domain.events import Entry, EntryKind, service_event
from everstep.service.domain.settings import Settings
from everstep.service.domain.users import Roots
from everstep.workers.models.export import ModelFile
from everstep.workers.storage.hub_access import access
from tests.support.problems import detail
from tests.support.specs import start_run, tiny_document
from tests.support.steering import pretend_checkpoint

ROW, ARGUMENT = "the-patient-is-Jo", "--password=hush hush"
COMMAND = ["python", "-m", "train", ARGUMENT]
ERROR = {"error": f"KeyError: {ROW}", "traceback": f"Traceback: {ROW}", "stacks": {"0": ROW}, "ranks": [0]}
EVENTS = [
    ("started", f"Starting with dp 1: {shlex.join(COMMAND)}.", {"devices": 1, "data": {"sample": ROW}}),
    ("spike", f"Its worst row begins {ROW!r}.", {"batch": 7, "value": 9.5, "rows": [{"text": ROW}]}),
    ("fault", f"Rank 0 raised KeyError: {ROW}.", {"cause": "user_error", "rank": 0, "evidence": ERROR}),
    ("fault", f"Ray Train's worker 0 failed: {ROW}.", {"cause": "crash", "evidence": {}}),
    ("fault", "Rank 1 was ended by SIGKILL.", {"cause": "crash", "evidence": {"exit_status": -9}}),
    (
        "quarantined",
        f"Node n is quarantined after 3 faults in a row. The last: {ROW}.",
        {"node_id": "node-0", "device": ""},
    ),
    ("waiting", f"It waits to finish its rollback: line 3 is {ROW}", {}),
    ("refused", f"The update is not made: line 3 is {ROW}", {"user": "ann"}),
    ("of_a_later_release", ROW, {"sample": ROW}),
    ("suspended", f"Its worst row begins {ROW!r}.", {}),
    ("failed", f"Rank 0 raised {ROW}, twice.", {}),
]


@pytest.fixture
def settings(tmp_path):
    return Settings(Roots(f"{tmp_path}/users", (str(tmp_path),)), webhooks=("http://127.0.0.1:1/never-sent",))


@pytest.fixture
def document(tmp_path):
    (tmp_path / "a.txt").write_text("some text")
    return tiny_document(tmp_path, data={"train": str(tmp_path / "a.txt")})


@pytest.fixture
def job_id(user, move, tmp_path):
    """Of ann's, with a row of her data wherever one can be."""
    spec = {"name": "own", "command": COMMAND, "workdir": str(tmp_path), "output": f"{tmp_path}/hers"}
    spec["resume_command"] = [*COMMAND, "--resume=hush"]
    job_id = user("ann", may_run_code=True).post("/v1/jobs", json=spec | {"env": {"A": ARGUMENT}}).json()["id"]
    entries = [entry for kind, message, details in EVENTS for entry in service_event(kind, 7, message, **details)]
    entries += [Entry(0, EntryKind.LOG, {"time": 0, "rank": 0, "text": ROW})]
    move(job_id, "running", [*entries, Entry(0, EntryKind.STEP, {"step": 7, "loss": 9.5})], step=7)
    return job_id


def all_that_is_readable(caller, job_id):
    paths = [path for path, methods in caller.get("/openapi.json").json()["paths"].items() if "get" in methods]
    assert len(paths) > 15
    return "".join(caller.get(re.sub("{.*?}", job_id, path)).text for path in paths)


@pytest.mark.parametrize("role", ["viewer", "user"])
@pytest.mark.parametrize("state", ["queued", "running", "recovering", "suspended", "failed"])
def test_no_route_gives_others_a_row_or_an_argument(job_id, user, move, role, state):
    move(job_id, state, reason=f"It cannot go on: {ROW}")
    seen = all_that_is_readable(user("bob", role=role), job_id)
    assert (ROW in seen, "hush" in seen, job_id in seen) == (False, False, True)


def test_owner_and_admins_see_everything(job_id, http, user, move):
    move(job_id, "failed", reason=ROW)
    for caller in (user("ann"), http):
        events = caller.get(f"/v1/jobs/{job_id}/events").json()["items"]
        assert events == [
            {"time": event["time"], "kind": kind, "step": 7, "message": message, **details}
            for event, (kind, message, details) in zip(events, EVENTS, strict=True)
        ]
        assert caller.get(f"/v1/jobs/{job_id}/logs?rank=0").json()["items"][0]["text"] == ROW
        assert caller.get(f"/v1/jobs/{job_id}/spec").json()["command"] == COMMAND
        assert caller.get(f"/v1/jobs/{job_id}").json()["reason"] == ROW


def test_others_see_states_causes_and_curves(job_id, user):
    bob = user("bob", role="viewer")
    events = bob.get(f"/v1/jobs/{job_id}/events").json()["items"]
    assert [event["kind"] for event in events] == [kind for kind, _, _ in EVENTS]
    assert (events[1]["batch"], events[1]["value"]) == (7, 9.5)
    assert (events[2]["cause"], events[2]["rank"], events[2]["evidence"]) == ("user_error", 0, {"ranks": [0]})
    assert events[4]["message"] == "Rank 1 was ended by SIGKILL."
    assert bob.get(f"/v1/jobs/{job_id}/steps").json()["items"] == [{"step": 7, "loss": 9.5}]
    assert bob.get(f"/v1/jobs/{job_id}/spec").json()["command"] == ["python", "[hidden]"]
    assert (
        bob.get("/v1/nodes").json()["items"][0]["quarantined"]["cpu:0"]
        == "Node n is quarantined after 3 faults in a row."
    )
    assert "everstep user set bob --allow-logs" in detail(bob.get(f"/v1/jobs/{job_id}/logs"), 403)


def test_grant_shows_logs_and_rows_but_no_argument_until_it_is_taken_back(job_id, user, served, everstep):
    bob = user("bob", role="viewer")
    assert "may read all logs" in everstep("user", "set", "bob", "--allow-logs").out
    assert bob.get(f"/v1/jobs/{job_id}/logs?rank=0").json()["items"][0]["text"] == ROW
    assert bob.get(f"/v1/jobs/{job_id}/events?kind=spike").json()["items"][0]["rows"] == [{"text": ROW}]
    assert "hush" not in all_that_is_readable(bob, job_id)
    everstep("user", "set", "bob", "--deny-logs")
    assert ROW not in all_that_is_readable(bob, job_id)


def test_webhooks_get_causes_and_no_rows(job_id, jobs):
    deliveries, messages = jobs.store.deliveries, []
    while oldest := deliveries.oldest(*deliveries.addresses):
        messages.append(oldest[1])
        deliveries.remove(oldest[0])
    assert [message["event"].get("cause") for message in messages] == ["user_error", "crash", "crash", None, None]
    assert ROW not in json.dumps(messages)


def test_anothers_logs_are_no_data_even_under_a_shared_root(job_id, user, document, tmp_path):
    (tmp_path / "hers").mkdir(exist_ok=True)
    (tmp_path / "hers/logs.jsonl").write_text(json.dumps({"text": ROW}))
    document["data"]["train"] = f"{tmp_path}/hers/l*.jsonl"
    assert "a run of ann's" in detail(user("bob").post("/v1/validate", json=document), 403)
    assert user("ann").post("/v1/validate", json=document).status_code == 200


def test_users_job_has_neither_the_services_hub_token_nor_its_cache_until_shared(
    http, user, document, served, everstep, monkeypatch
):
    asked = []

    def refuse(*_, token, cache_dir, **__):
        asked.append((token, cache_dir is None))
        raise huggingface_hub.errors.RemoteEntryNotFoundError("absent", response=mock.Mock())

    def access_of(caller):
        asked.clear()
        for route in ("validate", "jobs", "plan"):
            assert caller.post(f"/v1/{route}", json=document | {"model": "service/private"}).status_code == 422
        return set(asked)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    ann = user("ann")
    assert (access_of(ann), access_of(http)) == ({(False, False)}, {(None, True)})
    assert everstep("user", "set", "ann", "--share-logins", "wandb,mlflow").status == 0
    assert access_of(ann) == {(False, False)}
    assert "shared logins: huggingface" in everstep("user", "set", "ann", "--share-logins", "huggingface").out
    assert access_of(ann) == {(None, True)}
    assert everstep("user", "set", "ann", "--share-logins", "none").status == 0
    assert access_of(ann) == {(False, False)}
    assert "huggingface,wandb,mlflow" in everstep("user", "set", "ann", "--share-logins", "hub").err


def test_download_reaches_the_hub_as_the_jobs_owner_would(http, jobs, user, document, monkeypatch):
    def read():
        for _ in range(2):
            yield f"{access()['token']} ".encode()

    def model_files(*_):
        return [ModelFile(str(access()["token"]), len(b"".join(read())), read)]

    monkeypatch.setattr("everstep.service.operations.downloads.model_files", model_files)
    (ann := user("ann")).put("/v1/secrets/HF_TOKEN", json={"value": "hf_ann"})
    job = jobs.get(ann.post("/v1/jobs", json=document | {"secrets": ["HF_TOKEN"]}).json()["id"])
    start_run(job.spec)
    pretend_checkpoint(job.spec, 1)
    assert http.get(f"/v1/jobs/{job.id}/model/hf_ann").text == "hf_ann hf_ann "
    ann.delete("/v1/secrets/HF_TOKEN")
    assert http.get(f"/v1/jobs/{job.id}/model/False").text == "False False "


def test_job_that_would_need_the_services_wandb_login_is_refused_until_shared(user, document):
    online = document | {"tracking": {"wandb": {}}}
    assert "everstep secret set WANDB_API_KEY" in detail(user("ann").post("/v1/validate", json=online), 403)
    (ann := user("ann")).put("/v1/secrets/WANDB_API_KEY", json={"value": "mine"})
    assert ann.post("/v1/validate", json=online | {"secrets": ["WANDB_API_KEY"]}).status_code == 200
    assert user("bob", shared_logins=["wandb"]).post("/v1/validate", json=online).status_code == 200
