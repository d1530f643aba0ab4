"""Several users' jobs on one cluster."""

import httpx
import pytest

from everstep.api.client import Client
from tests.support.fake_nvml.pynvml import set_readings
from tests.support.reference import column
from tests.support.specs import tiny_document, wait_for
from tests.support.system import ENDLESS, MISCHIEF, TOKEN, Run

pytestmark = pytest.mark.slow


def request(cluster, method, path, token=TOKEN, **options):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.request(method, cluster.service.client.url + path, headers=headers, trust_env=False, **options)


@pytest.mark.long
def test_elastic_job_shrinks_for_an_equal_and_yields_to_a_higher_and_loses_no_step(cluster, tmp_path, warm_parent):
    node_id = cluster.service.client.nodes()[2]["id"]

    def submit(name, devices, **changes):
        resources = {"devices": devices, "labels": {"ray.io/node-id": node_id}}
        return cluster.submit(tmp_path / name, resources=resources, **changes)

    elastic = submit("elastic", "auto")
    assert column(elastic.workers(), "node_id") == [node_id] * 2
    equal = submit("equal", 1)
    equal.advance()
    assert (len(elastic.workers()), elastic.job()["state"]) == (1, "running")
    holders = cluster.service.client.nodes()[2]["holders"]
    assert sorted(holders.values()) == sorted([elastic.id, equal.id])
    equal.act("cancel")

    higher = submit("higher", 2, priority=1)
    higher.advance()
    assert (elastic.job()["state"], elastic.job()["devices"]) == ("queued", 0)
    (yielded,) = [event for event in elastic.client.feed(elastic.id, "events").read() if event["kind"] == "yielding"]
    assert higher.id in yielded["message"]
    never = submit("never", 3)
    wait_for(lambda: "never" in (never.job()["reason"] or ""), "a reason")
    assert cluster.autoscaler_request() == {"CPU": 1 + 2 + 3}
    higher.act("cancel")

    elastic.advance()
    elastic.assert_unbroken(warm_parent, faults=0)
    assert column(elastic.lines(), "step") == column(elastic.steps(), "step")


def test_users_job_keeps_to_its_quota_and_shows_its_figures_but_not_its_secret(cluster, tmp_path):
    made = request(cluster, "POST", "/v1/tokens", json={"user": "ann", "max_devices": 2, "may_run_code": True})
    token, secret = made.json()["token"], "a-value-to-keep-secret"
    request(cluster, "PUT", "/v1/secrets/MY_TOKEN", token, json={"value": secret})
    folder = tmp_path.joinpath(request(cluster, "GET", "/v1/me", token).json()["folder"])
    environment = {"PYTHONPATH": MISCHIEF, "MISCHIEF": "blab:1:0"}
    document = tiny_document(folder, train=ENDLESS, secrets=["MY_TOKEN"], env=environment, parallel={"pp": 2})
    for device in ("cpu:0", "cpu:1"):
        set_readings(cluster.mischief, device, utilization=75, temperature=61)
    client = Client(cluster.service.client.url, token)
    run = Run(document["output"], client, client.submit(document)["id"])
    assert len(run.workers()) == 2

    job = wait_for(lambda: run.job()["step"] > 20 and run.job()["step_parts"] and run.job(), "its figures")
    assert 0 < job["mfu"] < 1
    assert all(seconds > 0 for seconds in job["step_parts"].values())
    assert job["peak_memory_bytes"] > 1e7
    assert {(worker["utilisation"], worker["temperature_celsius"]) for worker in run.workers()} == {(0.75, 61)}
    run.suspend()
    assert sum(run.job()["time_spent"].values()) <= sum(column(run.lines(), "seconds")) * 1.5

    logs = list(client.feed(run.id, "logs").read())
    assert "MY_TOKEN is [secret]" in column(logs, "text")
    shown = [path.read_bytes() for path in folder.rglob("*.json*")] + [cluster.service.log.read_bytes()]
    assert not [content for content in shown if secret.encode() in content]
