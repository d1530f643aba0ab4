import dataclasses
import json
import os
import pickle
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from everstep.service.spec.sections import TrackingSpec
from everstep.service.trackers import feed
from everstep.service.trackers.feed import Feed, Point
from everstep.service.trackers.settings import check_tracking, needs_code_right
from everstep.service.trackers.tensorboard_files import TensorBoardFiles
from everstep.service.trackers.trackers import Trackers
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.launch import Login
from everstep.workers.storage.output import Output
from everstep.workers.storage.paths import storage_path
from tests.support.specs import wait_for


def trackers(output, on_problem, **spec):
    return Trackers(TrackingSpec(**spec), (), "tiny", "run/1", Output(output), {}, on_problem)


def point(step, loss=0.0):
    return Point(step, 1000.0 + step, {"train/loss": loss})


def as_tensorboard_shows(folder, tag="train/loss"):
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload().Tensors(tag)
    return [(event.step, event.tensor_proto.float_val[0]) for event in events]


def test_tensorboard_shows_each_step_once_after_a_resume_from_an_earlier_step(tmp_path):
    problems = []
    first = trackers(tmp_path, problems.append)
    for step in range(1, 6):
        first.log(step, 1000.0 + step, {"train/loss": step, "eval/loss": 10 * step, "train/grad_norm": 1e300})
    first.close()
    second = trackers(tmp_path, problems.append)
    second.rewind(2)
    second.log(3, 2000.0, {"train/loss": 0.5})
    second.close()
    assert as_tensorboard_shows(tmp_path / "tensorboard") == [(1, 1), (2, 2), (3, 0.5)]
    assert as_tensorboard_shows(tmp_path / "tensorboard", "eval/loss") == [(1, 10), (2, 20)]
    assert as_tensorboard_shows(tmp_path / "tensorboard", "train/grad_norm")[0] == (1, float("inf"))
    assert problems == []


def test_tensorboard_can_be_turned_off(tmp_path):
    off = trackers(tmp_path, print, tensorboard=False)
    off.log(1, 1.0, {"train/loss": 1})
    off.close()
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_tensorboard_files_on_s3_are_few_and_whole(s3, tmp_path):
    folder = storage_path(s3.new_folder())
    files = TensorBoardFiles(folder)
    files.send([point(1, 1)], None)
    files.send([point(step, step) for step in range(2, 7000)], None)
    files.send([point(6001, 0.5)], 6000)
    files.send([point(6002, 0.25)], None)
    for file in folder.files():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    assert len(folder.files()) == 2
    assert as_tensorboard_shows(tmp_path) == [(step, step) for step in range(1, 6001)] + [(6001, 0.5), (6002, 0.25)]


def test_failing_tracker_is_told_once_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "_FIRST_RETRY_SECONDS", 0.001)
    (tmp_path / "tensorboard").write_text("in the way")
    problems, attempts, send = [], [], TensorBoardFiles.send
    monkeypatch.setattr(TensorBoardFiles, "send", lambda *arguments: (attempts.append(1), send(*arguments)))

    def broken_listener(problem):
        problems.append(problem)
        raise OSError

    failing = trackers(tmp_path, broken_listener)
    failing.log(1, 1.0, {"train/loss": 3})
    wait_for(lambda: len(attempts) > 3, "retries")
    (tmp_path / "tensorboard").unlink()
    failing.close()
    assert as_tensorboard_shows(tmp_path / "tensorboard") == [(1, 3)]
    assert len(problems) == 1
    assert problems[0].startswith("TensorBoard failed: [Errno 17] File exists")


class Stuck:
    title, pause_seconds = "Stuck", 0.0

    def __init__(self, fails=False):
        self.entered, self.released, self.sent, self.fails = threading.Event(), threading.Event(), [], fails

    def send(self, points, rewound_to):
        self.entered.set()
        self.released.wait()
        if self.fails:
            self.fails = False
            raise ConnectionError
        self.sent.append(([point.step for point in points], rewound_to))

    def finish(self):
        self.sent.append("finished")


def test_stuck_tracker_holds_up_nothing_and_keeps_the_newest_steps(monkeypatch):
    monkeypatch.setattr(feed, "MAX_WAITING_POINTS", 3)
    stuck, problems = Stuck(), []
    queue = Feed(stuck, problems.append)
    queue.add(point(1))
    stuck.entered.wait()
    for step in range(2, 10):
        queue.add(point(step))
    queue.rewind(8)
    queue.close()
    queue.wait(0)
    assert [problem.split(",")[0] for problem in problems] == [
        "Stuck is too far behind",
        "Stuck did not finish in time",
    ]
    stuck.released.set()
    queue.wait(60)
    assert stuck.sent == [([1], None), ([7, 8], 8), "finished"]


def test_rewind_that_could_not_be_sent_is_not_lost_to_a_later_one():
    stuck = Stuck(fails=True)
    queue = Feed(stuck, print)
    queue.rewind(2)
    stuck.entered.wait()
    for step in (3, 4, 5):
        queue.add(point(step))
    queue.rewind(4)
    queue.close()
    stuck.released.set()
    queue.wait(60)
    assert stuck.sent == [([3, 4], 2), "finished"]


CONTROLLER = """
import json, os, pickle, sys
from everstep.service.trackers.trackers import Trackers
from everstep.workers.storage.output import Output
settings, withheld, environment, sessions = pickle.load(sys.stdin.buffer)
problems = []
NESTED = dict.fromkeys(["source_loss/web", "eval/loss", "eval/loss/loss", "eval/a/loss", "eval/a/loss/loss"], 1.0)
for run_id, steps in sessions:
    trackers = Trackers(settings, withheld, "tiny", run_id, Output("out"), environment, problems.append)
    trackers.rewind(steps[0] - 1)
    for step in steps:
        trackers.log(step, 1000.0 + step, {"train/loss": step / 2, "source_loss/web/*.jsonl (2)": 1.0})
        trackers.log(step, 1000.0 + step, NESTED) if settings.mlflow else None
    trackers.close(120)
found = {"problems": problems, "torch": "torch" in sys.modules, "environment": dict(os.environ)}
"""
READ_MLFLOW = """
import mlflow
client = mlflow.MlflowClient(settings.mlflow.uri)
runs = client.search_runs([client.get_experiment_by_name("tuning").experiment_id], order_by=["start_time"])
history = lambda run: [(m.step, m.value, m.timestamp) for m in client.get_metric_history(run.info.run_id, "train/loss")]
found["runs"] = [(run.info.run_name, run.info.status, run.data.tags["team"], history(run)) for run in runs]
found["names"] = sorted(runs[0].data.metrics)
found["telemetry"] = mlflow.telemetry.get_telemetry_client() is not None
"""
READ_WANDB = """
import glob, wandb
from wandb.proto.wandb_internal_pb2 import Record
found["runs"], found["telemetry"] = {}, wandb.env.error_reporting_enabled()
for path in glob.glob("out/wandb/offline-run-*/*.wandb"):
    log, records = open(path, "rb").read()[7:], []
    while log:  # a LevelDB log: checksum, length, type, record
        end = 7 + int.from_bytes(log[4:6], "little")
        records.append(Record.FromString(log[7:end]))
        log = log[end:]
    run = next(record.run for record in records if record.HasField("run"))
    rows = [{"".join(i.nested_key) or i.key: json.loads(i.value_json) for i in r.history.item} for r in records]
    rows = [(row["step"], row["train/loss"], row["_timestamp"]) for row in rows if row]
    found["runs"].setdefault(f"{run.project} {run.display_name} {run.run_id}", []).extend(rows)
"""


def in_a_controller(folder, spec, environment, sessions, reading="", withheld=(), account=None):
    """A process of its own, since the libraries change the one that they run in."""
    (folder / "out").mkdir()
    result = subprocess.run(
        [sys.executable, "-c", f"{CONTROLLER}{reading}print(json.dumps(found))"],
        input=pickle.dumps((TrackingSpec(**spec), withheld, environment, sessions)),
        capture_output=True,
        cwd=folder,
        env={"HOME": str(folder), **{name: os.getenv(name, "") for name in ("PATH", "PYTHONPATH")}, **(account or {})},
    )
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


def test_resumed_run_goes_on_in_the_same_mlflow_run(tmp_path):
    spec = {"mlflow": {"uri": str(tmp_path / "store"), "experiment": "tuning", "tags": {"team": "a"}}}
    environment = {"MLFLOW_DISABLE_TELEMETRY": "false", "AWS_PROFILE": "the job's"}
    found = in_a_controller(tmp_path, spec, environment, [("it's", [1, 2]), ("it's", [3]), ("b", [1])], READ_MLFLOW)
    assert found["runs"] == [
        ["tiny", "FINISHED", "a", [[1, 0.5, 1001000], [2, 1, 1002000], [3, 1.5, 1003000]]],
        ["tiny", "FINISHED", "a", [[1, 0.5, 1001000]]],
    ]
    assert (found["problems"], found["telemetry"], found["torch"]) == ([], False, False)
    assert found["names"][:4] == ["eval/a.loss", "eval/a.loss.loss", "eval/loss", "eval/loss.loss"]
    assert "AWS_PROFILE" not in found["environment"]


LOG_ODD_NAMES = """
import mlflow
trackers = Trackers(settings, withheld, "tiny", "a", Output("out"), environment, problems.append)
names = ["train/loss", "a", "a/b", "/abs", "x//y/", "../up", "..x", "é" * 300, "é" * 300 + "2", "z"]
for step in (1, 2):
    trackers.log(step, 1000.0 + step, dict.fromkeys(names, step))
trackers.close(120)
client = mlflow.MlflowClient(settings.mlflow.uri)
(run,) = client.search_runs([client.get_experiment_by_name("everstep").experiment_id])
found["metrics"] = run.data.metrics
"""


def test_a_name_that_mlflow_refuses_holds_up_no_other(tmp_path):
    found = in_a_controller(tmp_path, {"mlflow": {"uri": str(tmp_path / "store")}}, {}, [], LOG_ODD_NAMES)
    assert list(found["metrics"].values()) == [2] * 9
    assert {"train/loss", "_/abs", "x/.y.", "__/up", "__x", "z"} < found["metrics"].keys()
    (problem,) = found["problems"]
    assert problem.startswith(("MLflow refuses a. It gets all other", "MLflow refuses a/b. It gets all other"))


def test_mlflow_server_gets_the_token_and_its_refusal_does_not_show_it(tmp_path):
    tokens = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            self.send_error(403, explain=f"{tokens[-1]} has expired")

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        spec = {"tensorboard": False, "mlflow": {"uri": f"http://127.0.0.1:{server.server_port}"}}
        found = in_a_controller(tmp_path, spec, {"MLFLOW_TRACKING_TOKEN": "hush-hush"}, [("a", [1])])
        server.shutdown()
    assert set(tokens) == {"Bearer hush-hush"}
    (problem,) = found["problems"]
    assert "Bearer *** has expired" in problem


@pytest.mark.parametrize("source", ["variable", "file", "netrc", "address"])
def test_mlflow_gets_the_accounts_login_only_if_it_is_shared(tmp_path, source):
    logins = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(self.headers["Authorization"])
            self.send_error(403)

    def sent(name, secrets, withheld):
        (home := tmp_path / name / ".mlflow").mkdir(parents=True)
        address = f"http://{'it:hush@' * (source == 'address')}127.0.0.1:{server.server_port}"
        account = {"MLFLOW_TRACKING_URI": address}
        if source == "variable":
            account["MLFLOW_TRACKING_TOKEN"] = "hush"
        elif source == "file":
            (home / "credentials").write_text("[mlflow]\nmlflow_tracking_username=it\nmlflow_tracking_password=hush")
        elif source == "netrc":
            (home.parent / ".netrc").write_text("machine 127.0.0.1 login it password hush")
        logins.clear()
        spec = {"tensorboard": False, "mlflow": {}}
        in_a_controller(home.parent, spec, secrets, [("a", [1])], withheld=withheld, account=account)
        return set(logins)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        assert sent("shared", {}, ()) == {"Bearer hush" if source == "variable" else "Basic aXQ6aHVzaA=="}
        own = sent("own", {"MLFLOW_TRACKING_TOKEN": "mine"}, (Login.MLFLOW,))
        assert own == (set() if source == "address" else {"Bearer mine"})
        if source == "variable":
            assert sent("none", {}, (Login.MLFLOW,)) == {None}
        server.shutdown()


def test_wandb_finds_the_accounts_key_only_if_it_is_shared(tmp_path):
    reading = """
from wandb.sdk.lib import wbauth
login = wbauth.authenticate_session(host="https://api.wandb.ai", source="test", prompt=False)  # it asks no server
found["key"] = login and login.api_key[0]
"""
    spec, found = {"tensorboard": False, "wandb": {"mode": "offline"}}, []
    for secrets, withheld in (({}, ()), ({}, (Login.WANDB,)), ({"WANDB_API_KEY": "c" * 40}, (Login.WANDB,))):
        (home := tmp_path / str(len(found))).mkdir()
        (home / ".netrc").write_text(f"machine api.wandb.ai login user password {'b' * 40}")
        found.append(in_a_controller(home, spec, secrets, [("a", [1])], reading, withheld, {"WANDB_API_KEY": "a" * 40}))
    assert [(one["key"], one["problems"]) for one in found] == [("a", []), (None, []), ("c", [])]


def test_resumed_run_has_the_same_wandb_run_and_keeps_steps_that_go_back(tmp_path):
    spec = {"tensorboard": False, "wandb": {"project": "tuning", "mode": "offline"}}
    sessions = [("a/1", [1, 2, 1]), ("a/1", [3])]
    found = in_a_controller(tmp_path, spec, {"WANDB_ERROR_REPORTING": "true"}, sessions, READ_WANDB)
    ((run, rows),) = found["runs"].items()
    assert run.startswith("tuning tiny ")
    assert sorted(rows) == [[1, 0.5, 1001], [1, 0.5, 1001], [2, 1, 1002], [3, 1.5, 1003]]
    assert (found["problems"], found["telemetry"], found["torch"]) == ([], False, False)
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_symlink()]


@pytest.mark.parametrize("package", ["wandb", "mlflow"])
def test_missing_package_is_refused_with_the_pip_command(package, monkeypatch):
    check_tracking(TrackingSpec(**{package: {}}))
    monkeypatch.setitem(sys.modules, package, None)
    check_tracking(TrackingSpec())
    with pytest.raises(InputError, match=rf"pip install 'everstep\[{package}\]'"):
        check_tracking(TrackingSpec(**{package: {}}))


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"mlflow": {"uri": "mlruns"}}, "mlflow.uri"),
        ({"mlflow": {"uri": "https://me:hush@127.0.0.1"}}, "mlflow.uri"),
        ({"wandb": {"base_url": "127.0.0.1"}}, "wandb.base_url"),
        ({"wandb": {"mode": "offline"}}, "wandb.mode"),
    ],
)
def test_address_that_cannot_work_is_refused(spec, field):
    with pytest.raises(InputError, match=f"tracking.{field} ") as refusal:
        check_tracking(TrackingSpec(**spec), "s3://bucket/run")
    assert "hush" not in str(refusal.value)


def test_only_addresses_need_the_right_to_run_code():
    assert needs_code_right(TrackingSpec(wandb={"project": "a"}, mlflow={"experiment": "a"})) == []
    spec = TrackingSpec(wandb={"base_url": "http://127.0.0.1"}, mlflow={"uri": "/store"})
    assert needs_code_right(spec) == ["tracking.wandb.base_url", "tracking.mlflow.uri"]


LOG_SAMPLES = """
import glob
from everstep.workers.contract.reports import Sample
trackers = Trackers(settings, withheld, "tiny", "a", Output("out"), environment, problems.append)
trackers.log_samples(7, 1000.0, [Sample("Why?", "<b>So\\n# it is</b>")])
trackers.close(120)
files = glob.glob("store/**/step-000007.json", recursive=True) + glob.glob("out/**/*.table.json", recursive=True)
found["files"] = [json.load(open(file)) for file in files]
"""


def test_samples_reach_every_tracker_as_text(tmp_path):
    spec = {"wandb": {"mode": "offline"}, "mlflow": {"uri": str(tmp_path / "store")}}
    found = in_a_controller(tmp_path, spec, {}, [], LOG_SAMPLES)
    of_mlflow, of_wandb = found["files"]
    assert (found["problems"], of_mlflow) == ([], [{"prompt": "Why?", "text": "<b>So\n# it is</b>"}])
    assert of_wandb["data"] == [["Why?", "<b>So\n# it is</b>"]]
    events = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload()
    ((_, step, tensor),) = map(dataclasses.astuple, events.Tensors("samples/1"))
    assert events.SummaryMetadata("samples/1").plugin_data.plugin_name == "text"
    assert (step, tensor.string_val[0]) == (7, b"    Why?\n\nAnswer:\n\n    <b>So\n    # it is</b>")
