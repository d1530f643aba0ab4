"""The alert rules and the Grafana board."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from everstep.api.rest.app import create_app
from everstep.service.domain.events import Entry, EntryKind
from everstep.service.domain.job_state import JobState, JobStatus, Worker
from everstep.service.domain.settings import Settings
from everstep.service.domain.users import Roots
from everstep.service.operations.jobs import Jobs
from everstep.service.planner.hardware import cpu_node
from everstep.service.store.database import open_database
from everstep.service.store.store import Store
from everstep.workers.contract.usage import TimeParts
from tests.support.helm import CHART, example, render
from tests.support.programs import program
from tests.support.specs import ROOT, tiny_spec

CASES = Path(__file__).with_name("alert_cases.yaml")
ALERTS = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
RULES = [rule for group in ALERTS["groups"] for rule in group["rules"]]
BOARD = json.loads((CHART / "files/board.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in BOARD["panels"] for target in panel["targets"]]


@pytest.fixture
def exported(tmp_path):
    """The samples of a service whose job has been through everything."""
    engine = open_database(f"sqlite:///{tmp_path}/everstep.db")
    jobs = Jobs(Store(engine), [cpu_node("node", "127.0.0.1", 2, 1 << 34)], Settings(Roots(str(tmp_path / "users"))))
    events = [{"kind": "fault", "cause": "preempted"}, {"kind": "checkpoint", "step": 5, "time": 1, "seconds": 1}]
    figures = dict.fromkeys(["loss", "tokens_per_second", "mfu", "peak_memory_bytes", "elapsed_seconds"], 1)
    figures |= dict.fromkeys(["grad_norm", "lr", "eval_loss", "tokens_trained", "reference_answers"], 1)
    workers = (Worker(0, "node", "cpu:0", 1, 0, 0, 0, 0, 64, 0.9, 71),)
    status = JobStatus(JobState.RUNNING, workers=workers, step_parts=TimeParts(), **figures)
    entries = [Entry(0, EntryKind.EVENT, event) for event in events]
    jobs.store.update(jobs.submit(tiny_spec(tmp_path)), status, entries, has_controller=True)
    jobs.store.update(jobs.submit(tiny_spec(tmp_path, output="waiting")), stopped_at=1)
    with TestClient(create_app(jobs, "secret"), headers={"Authorization": "Bearer secret"}) as http:
        http.get("/v1/jobs")
        families = text_string_to_metric_families(http.get("/metrics").text)
    engine.dispose()
    return [sample for family in families for sample in family.samples]


def test_rules_and_board_name_only_metrics_and_labels_that_the_service_exports(exported):
    queries = [rule["expr"] for rule in RULES] + PANEL_QUERIES + [one["query"] for one in BOARD["templating"]["list"]]
    named = re.findall(r"(everstep[\w:]+)(?:\{(.*?)\})?", "\n".join(queries))
    known = {sample.name for sample in exported} | {rule.get("record") for rule in RULES}
    assert {name for name, _ in named} - known == set()
    for name, selector in named:
        for label, wanted in re.findall(r'(\w+)[!=]~?=?"([^$"]+)"', selector):
            assert any(re.fullmatch(wanted, one.labels[label]) for one in exported if one.name == name), selector
    grouped = set(re.findall(r"\w+", " ".join(re.findall(r"(?:by|without) \((.*?)\)", "\n".join(queries)))))
    assert grouped - {label for sample in exported for label in sample.labels} == {"namespace"}


def test_each_alert_fires_in_its_case_and_is_documented():
    subprocess.run([program("promtool"), "test", "rules", CASES], check=True)
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if check.get("exp_alerts")}
    documented = set(re.findall(r"^## (Everstep\w+)", (ROOT / "docs/alerts.md").read_text(), re.MULTILINE))
    assert {rule["alert"] for rule in RULES if "alert" in rule} == fired == documented


def test_boards_queries_are_valid(tmp_path):
    queries = [query.replace("$__rate_interval", "5m") for query in PANEL_QUERIES]
    rules = [{"record": f"panel{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "board", "rules": rules}]}))
    subprocess.run([program("promtool"), "check", "rules", tmp_path / "rules"], check=True)


def test_chart_ships_these_rules_and_this_board_and_scrapes_its_own_service():
    objects = render(example("production"))
    assert objects["PrometheusRule", "everstep"]["spec"] == ALERTS
    board = objects["ConfigMap", "everstep-board"]
    assert (json.loads(board["data"]["everstep.json"]), board["metadata"]["labels"]["grafana_dashboard"]) == (
        BOARD,
        "1",
    )
    monitor, service = objects["ServiceMonitor", "everstep"]["spec"], objects["Service", "everstep"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
