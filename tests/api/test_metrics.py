"""What Prometheus is given."""

import json
import subprocess
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from everstep.service.cluster.machine import unused_port
from everstep.service.domain.events import Entry, EntryKind
from everstep.service.domain.job_state import Worker
from everstep.service.store.cluster_records import ClusterView, Holding
from everstep.workers.contract.usage import TimeParts
from tests.support.programs import program
from tests.support.specs import tiny_spec, wait_for


@pytest.fixture
def job_id(jobs, move, tmp_path):
    job_id = jobs.submit(tiny_spec(tmp_path)).id
    jobs.store.update(jobs.get(job_id), has_controller=True)
    events = [
        {"kind": "fault", "cause": "hang"},
        {"kind": "spike"},
        {"kind": "recovered", "seconds": 1.5},
        {"kind": "checkpoint", "step": 5, "time": time.time() - 1000, "seconds": 0.25},
        {"kind": "quarantined", "node_id": "node-2", "device": "cpu:0", "message": "why"},
    ]
    figures = {"step": 7, "loss": 2.5, "tokens_per_second": 900, "mfu": 0.4, "peak_memory_bytes": 64}
    figures |= {"grad_norm": 0.5, "lr": 0.125, "eval_loss": 2.75, "tokens_trained": 448}
    figures |= {"useful_seconds": 1, "elapsed_seconds": 4, "step_parts": TimeParts(compute=3, bubble=1)}
    workers = (Worker(0, "node-0", "cpu:1", 1, 0, 0, 0, 0, 64, 0.9, 71),)
    move(job_id, "running", [Entry(0, EntryKind.EVENT, event) for event in events], workers=workers, **figures)
    jobs.store.cluster.publish(ClusterView(tuple(jobs.nodes), (), (Holding(job_id, "node-0", ("cpu:1",)),)))
    return job_id


def scrape(http):
    """Those that are not 0, by name and the values of the labels but for the job's."""
    samples = (
        sample for family in text_string_to_metric_families(http.get("/metrics").text) for sample in family.samples
    )
    return {
        " ".join(
            [sample.name.removeprefix("everstep_"), *(v for k, v in sample.labels.items() if "job" not in k)]
        ): sample.value
        for sample in samples
        if sample.value
    }


def test_metrics_show_a_job_while_it_is_active_and_its_faults_for_good(http, jobs, job_id, move):
    lasting = {"faults_total hang": 1, "recovery_seconds_count": 1, "recovery_seconds_sum": 1.5}
    lasting |= {"devices idle": 4, "devices busy": 1, "devices quarantined": 1}
    assert scrape(http) == lasting | {
        "jobs running": 1,
        "job_info admin running": 1,
        "job_step": 7,
        "job_loss": 2.5,
        "job_grad_norm": 0.5,
        "job_learning_rate": 0.125,
        "job_eval_loss": 2.75,
        "job_trained_tokens": 448,
        "job_spikes_total": 1,
        "job_tokens_per_second": 900,
        "job_mfu_ratio": 0.4,
        "job_goodput_ratio": 0.25,
        "job_devices": 1,
        "job_peak_memory_bytes": 64,
        "job_step_part_seconds compute": 3,
        "job_step_part_seconds bubble": 1,
        "job_faults_total hang": 1,
        "job_recovery_seconds_count": 1,
        "job_recovery_seconds_sum": 1.5,
        "job_checkpoint_age_seconds": pytest.approx(1100, abs=100),
        "job_checkpoint_duration_seconds": 0.25,
        "device_utilization_ratio cpu:1 127.0.0.1 node-0": 0.9,
        "device_temperature_celsius cpu:1 127.0.0.1 node-0": 71,
    }
    assert f'device="cpu:1",job_id="{job_id}",job_name="tiny"' in http.get("/metrics").text
    move(job_id, "queued")
    jobs.store.update(jobs.get(job_id), queued_at=time.time() - 500)
    assert (scrape(http)["queue_depth"], scrape(http)["job_queue_wait_seconds"]) == (1, pytest.approx(550, abs=50))
    move(job_id, "failed")
    assert {name: value for name, value in scrape(http).items() if "http" not in name} == lasting | {"jobs failed": 1}


def test_callers_cannot_make_up_labels(http):
    for name in ("a", "<b>"):
        http.get(f"/v1/jobs/{name}/steps")
        http.request(f"X{len(name)}", f"/{name}")
    counts = {name: value for name, value in scrape(http).items() if name.startswith("http_requests_total")}
    assert counts == {
        "http_requests_total 404 GET /v1/jobs/{job_id}/steps": 2,
        "http_requests_total 404 other other": 2,
    }


@pytest.mark.slow
def test_promtool_finds_no_fault_and_prometheus_scrapes_with_a_viewers_token(http, job_id, served, tmp_path):
    token = http.post("/v1/tokens", json={"user": "prometheus", "role": "viewer"}).json()["token"]
    subprocess.run([program("promtool"), "check", "metrics"], input=http.get("/metrics").content, check=True)
    target = {"job_name": "everstep", "scrape_interval": "200ms", "authorization": {"credentials": token}}
    target["static_configs"] = [{"targets": [served.removeprefix("http://")]}]
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [target]}))
    address = f"127.0.0.1:{unused_port()}"
    command = [program("prometheus"), f"--web.listen-address={address}", "--scrape.discovery-reload-interval=100ms"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def stored():
        try:
            answer = httpx.get(f"http://{address}/api/v1/query?query=everstep_job_step", trust_env=False)
        except httpx.TransportError:
            return None
        return answer.is_success and answer.json()["data"]["result"]

    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            (series,) = wait_for(stored, "a scrape")
        finally:
            prometheus.kill()
    assert (series["metric"]["job_id"], series["value"][1]) == (job_id, "7")
