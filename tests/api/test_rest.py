"""The REST API's rules."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from everstep.service.domain.events import Entry, EntryKind
from everstep.service.domain.job_state import DesiredState, Worker
from everstep.workers.contract.layout import Layout
from tests.support.problems import detail
from tests.support.specs import tiny_document


@pytest.fixture
def document(tmp_path):
    (tmp_path / "a.txt").write_text("some text")
    return tiny_document(tmp_path, data={"train": str(tmp_path / "a.txt")})


@pytest.fixture
def job_id(http, document):
    return http.post("/v1/jobs", json=document).json()["id"]


def pages(http, path, limit):
    found = [http.get(path, params={"limit": limit}).json()]
    while found[-1]["next"]:
        found.append(http.get(path, params={"limit": limit, "cursor": found[-1]["next"]}).json())
    return [page["items"] for page in found]


@pytest.mark.parametrize("authorization", [b"", b"Bearer wrong", b"Basic secret", "Bearer clé".encode()])
def test_every_route_but_the_probes_needs_the_token(http, job_id, authorization):
    paths = http.get("/openapi.json").json()["paths"] | {"/openapi.json": ["get"]}
    headers = {"Authorization": authorization, "Content-Type": "application/json"}
    for path, methods in paths.items():
        for method in methods:
            response = http.request(method, re.sub("{.*?}", job_id, path), headers=headers, content="{")
            if path in ("/healthz", "/readyz"):
                assert response.status_code == 200
            else:
                assert "EVERSTEP_TOKEN" in detail(response, 401)
    assert [http.get(path).status_code for path in ("/docs", "/redoc")] == [404, 404]


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_job_is_taken_as_json_or_yaml_with_paths_from_the_services_folder(http, document, tmp_path, monkeypatch, dump):
    monkeypatch.chdir(tmp_path)
    response = http.post("/v1/jobs", content=dump(document | {"data": "a.txt", "output": None}))
    job = response.json()
    assert (response.status_code, job["state"], job["output"]) == (201, "queued", f"{tmp_path}/runs/tiny")
    assert job.keys() >= {"id", "name", "step", "layout", "devices", "generation", "goodput", "reason"}
    assert http.get(response.headers["Location"]).json() == job


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"trian": {}}, "Did you mean train?"),
        ({"train": {"lr": "fast"}}, "train.lr cannot be fast"),
        ({"fork_from": {}}, "fork_from.output is missing"),
        ({"data": "absent.txt"}, "does not exist"),
        ({"parallel": {"tp": 3}}, "which 3 does not divide"),
        ({"name": "\ud83d"}, "not UTF-8"),
    ],
)
def test_bad_spec_gets_422_and_leaves_no_job(http, document, changes, words):
    assert words in detail(http.post("/v1/jobs", content=json.dumps(document | changes)), 422)
    assert http.get("/v1/jobs").json()["items"] == []


def nested_aliases(first, level):
    lines = [f"a{n + 1}: &a{n + 1} {level % ', '.join([f'*a{n}'] * 9)}" for n in range(9)]
    return "\n".join([f"a0: &a0 {first}", *lines])


@pytest.mark.parametrize(
    "body",
    [
        nested_aliases("x", "[%s]"),
        nested_aliases("{k: v}", "{<<: [%s]}"),
        f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]",
        "a: " + "[" * 500_000,
        "[" * 100 + "]" * 100,
    ],
    ids=["lists", "merges", "long-text", "deep-yaml", "deep-json"],
)
def test_small_body_that_stands_for_a_huge_one_is_refused(http, body):
    assert "stands for over" in detail(http.post("/v1/jobs", content=body), 422)


@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/jobs/any/resize"])
def test_large_body_gets_413(http, path):
    assert "larger than" in detail(http.post(path, content=b" " * (2**20 + 1)), 413)


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("GET", "/v1/jobs/absent", 404, "no job absent"),
        ("GET", "/v1/jobs/absent/steps", 404, "no job absent"),
        ("POST", "/v1/jobs/absent/cancel", 404, "no job absent"),
        ("GET", "/v2", 404, "Not Found"),
        ("DELETE", "/v1/jobs", 405, "Not Allowed"),
        ("POST", "/v1/jobs", 422, "the spec is empty"),
        ("GET", "/v1/jobs?limit=1001", 422, "limit cannot be"),
        ("GET", "/v1/jobs/a%00", 422, "NUL"),
        ("GET", "/v1/jobs?cursor=x", 422, "cursor cannot be"),
        ("GET", f"/v1/jobs?cursor={2**63}", 422, "cursor cannot be"),
    ],
)
def test_every_error_is_a_problem_document(http, method, path, status, words):
    assert words in detail(http.request(method, path), status)


def test_fault_of_the_service_is_a_problem_document_with_no_traceback(http, jobs):
    jobs.store = None
    assert "Traceback" not in detail(http.get("/readyz"), 500)


def test_output_is_one_jobs_until_that_job_ends(http, document, job_id, move, tmp_path):
    (tmp_path / "link").symlink_to(document["output"])
    again = document | {"output": str(tmp_path / "link")}
    assert f"in use by job {job_id}" in detail(http.post("/v1/jobs", json=again), 422)
    move(job_id, "suspended")
    assert http.post("/v1/jobs", json=again).status_code == 201
    assert "in use by job" in detail(http.post(f"/v1/jobs/{job_id}/resume"), 422)


def test_idempotency_key_gives_one_job_for_one_spec(http, document):
    def submit(changes):
        return http.post("/v1/jobs", json=document | changes, headers={"Idempotency-Key": "k"})

    with ThreadPoolExecutor(4) as pool:
        (job_id,) = {response.json()["id"] for response in pool.map(submit, [{}] * 4)}
    http.post(f"/v1/jobs/{job_id}/resize", json={"devices": 2})
    assert submit({}).json()["id"] == job_id
    for changes in ({"name": "other"}, {"resources": {"devices": 3}}):
        assert "Idempotency-Key was used" in detail(submit(changes), 422)


def test_lists_come_in_pages(http, document, job_id, move):
    later = [http.post("/v1/jobs", json=document | {"output": f"{document['output']}{n}"}).json()["id"] for n in (1, 2)]
    assert [[job["id"] for job in page] for page in pages(http, "/v1/jobs", 2)] == [later[::-1], [job_id]]
    assert [len(page) for page in pages(http, "/v1/nodes", 2)] == [2, 1]
    numbered = enumerate(((kind, step) for step in (1, 2, 3, 4) for kind in EntryKind), 1)
    entries = [Entry(number, kind, {"step": step, "of": kind}) for number, (kind, step) in numbered]
    move(job_id, "running", entries, workers=tuple(Worker(rank, "node", "cpu:0", 1, rank, 0, 0, 0) for rank in (0, 1)))
    for kind in EntryKind:
        expected = [[{"step": step, "of": kind} for step in page] for page in ((1, 2), (3, 4))]
        assert pages(http, f"/v1/jobs/{job_id}/{kind}s", 2) == expected
    assert [page[0]["rank"] for page in pages(http, f"/v1/jobs/{job_id}/workers", 1)] == [0, 1]


def test_loss_that_is_not_finite_is_null(http, job_id, move):
    move(job_id, "running", [Entry(1, EntryKind.STEP, {"step": 1, "loss": float("nan")})], loss=float("inf"))
    assert http.get(f"/v1/jobs/{job_id}").json()["loss"] is None
    assert http.get(f"/v1/jobs/{job_id}/steps").json()["items"] == [{"step": 1, "loss": None}]


@pytest.mark.parametrize(
    ("state", "wish", "action", "outcome"),
    [
        ("queued", "run", "cancel", ("queued", "cancel")),
        ("running", "run", "suspend", ("running", "suspend")),
        ("running", "run", "resume", ("running", "run")),
        ("running", "suspend", "cancel", ("running", "cancel")),
        ("running", "suspend", "resume", "still stopping"),
        *(("running", "cancel", action, "being cancelled") for action in ("suspend", "resume", "resize")),
        ("suspended", "suspend", "resume", ("queued", "run")),
        ("suspended", "suspend", "cancel", ("cancelled", "cancel")),
        ("suspended", "suspend", "resize", ("suspended", "suspend")),
        ("suspended", "pause", "suspend", ("suspended", "suspend")),
        ("cancelled", "cancel", "cancel", ("cancelled", "cancel")),
        ("failed", "run", "resume", "submit its spec again"),
        *(("succeeded", "run", action, "over (succeeded)") for action in ("cancel", "suspend", "resize")),
    ],
)
def test_action_depends_on_where_the_job_stands(http, jobs, job_id, move, state, wish, action, outcome):
    move(job_id, state)
    jobs.store.update(jobs.get(job_id), wish=DesiredState(wish))
    response = http.post(f"/v1/jobs/{job_id}/{action}", json={"devices": 2})
    if isinstance(outcome, str):
        assert outcome in detail(response, 409)
    else:
        assert (response.json()["state"], jobs.get(job_id).wish) == outcome


def test_resize_takes_only_devices_that_the_job_can_use(http, jobs, document):
    job_id = http.post("/v1/jobs", json=document | {"parallel": {"tp": 2}}).json()["id"]
    path = f"/v1/jobs/{job_id}/resize"
    # With no Content-Type, as from `curl -d`.
    assert http.post(path, content='{"devices": {"min": 2, "max": 4}}').status_code == 200
    for body, words in [
        ({"devices": 3}, "multiple of 2"),
        ({"devices": 0}, "resources.devices cannot be 0"),
        ({"device": 2}, "the one field devices"),
        (2, "the one field devices"),
    ]:
        assert words in detail(http.post(path, json=body), 422)
    assert jobs.get(job_id).spec.plain()["resources"]["devices"] == {"min": 2, "max": 4}


def test_job_shows_its_progress(http, jobs, job_id, move):
    jobs.store.update(jobs.get(job_id), total_steps=20)
    move(job_id, "running", step=7, layout=Layout(dp=3, tp=2), step_seconds=2, useful_seconds=1, elapsed_seconds=4)
    job = http.get(f"/v1/jobs/{job_id}").json()
    assert (job["devices"], job["layout"]["tp"], job["goodput"], job["seconds_left"]) == (6, 2, 0.25, 26)


def test_lists_can_be_narrowed_and_read_from_their_end(http, job_id, move):
    def items(path, **params):
        return http.get(f"/v1/jobs{path}", params=params).json()["items"]

    lines = [Entry(0, EntryKind.LOG, {"rank": rank, "n": n}) for n, rank in enumerate([0, 1, None, 1, 1])]
    move(job_id, "running", [*lines, *(Entry(0, EntryKind.EVENT, {"kind": kind}) for kind in "abc")])
    newest = http.get(f"/v1/jobs/{job_id}/logs?rank=1&order=newest&limit=2").json()
    older = items(f"/{job_id}/logs", rank=1, order="newest", cursor=newest["next"])
    assert [line["n"] for line in newest["items"] + older] == [4, 3, 1]
    assert items(f"/{job_id}/events", kind=["a", "c"]) == [{"kind": "a"}, {"kind": "c"}]
    narrowings = ({"state": ["queued", "running"]}, {"state": "queued"}, {"owner": "admin"}, {"owner": "ann"})
    assert [len(items("", **params)) for params in narrowings] == [1, 0, 1, 0]


def test_validation_gives_what_a_submission_would_and_leaves_nothing(http, document, tmp_path):
    assert http.post("/v1/validate", json=document).json()["output"] == document["output"]
    (tmp_path / "a.jsonl").write_text('{"text": "Some words.", "url": "a page"}')
    with_a_column = document | {"data": {"train": str(tmp_path / "a.jsonl"), "seq_len": 8}}
    assert http.post("/v1/validate", json=with_a_column).json()["notes"] == ["Columns that are not used: url."]
    assert "Did you mean train?" in detail(http.post("/v1/validate", json=document | {"trian": {}}), 422)
    assert (http.get("/v1/jobs").json()["items"], os.path.exists(document["output"])) == ([], False)


def test_openapi_describes_the_spec_and_every_reference_resolves(http):
    response = http.get("/openapi.json")
    names = set(re.findall(r'"\$ref":"#/components/schemas/([^"]+)"', response.text))
    assert {"JobSpec", "TrainSpec", "Problem"} <= names <= response.json()["components"]["schemas"].keys()
    assert http.get("/v1/schema").json()["properties"].keys() >= {"name", "model", "data", "command"}


def test_nodes_are_cordoned_drained_and_uncordoned(http):
    for action, state in (("cordon", "cordoned"), ("drain", "drained"), ("uncordon", "ready")):
        assert http.post(f"/v1/nodes/node-1/{action}").json()["state"] == state
        assert [node["state"] for node in http.get("/v1/nodes").json()["items"]] == ["ready", state, "ready"]
    assert "no single node" in detail(http.post("/v1/nodes/node/drain"), 404)


def test_quarantined_node_shows_the_reason_for_each_device_until_it_is_lifted(http, jobs, document):
    job = jobs.get(http.post("/v1/jobs", json=document).json()["id"])
    event = {"kind": "quarantined", "node_id": "node-1", "device": "", "message": "why"}
    jobs.store.update(job, entries=[Entry(1, EntryKind.EVENT, event)])
    node = http.get("/v1/nodes").json()["items"][1]
    assert (node["state"], node["quarantined"]) == ("quarantined", {"cpu:0": "why", "cpu:1": "why"})
    assert http.post("/v1/nodes/node-1/uncordon").json()["quarantined"] == {}
