"""`everstep run` and `everstep serve` with their own embedded Ray."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

import everstep.api
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.paths import storage_path
from tests.support.reference import assert_bit_for_bit, column
from tests.support.specs import ROOT, TINY, start_run, tiny_spec, wait_for, write_spec
from tests.support.system import ENDLESS, EVERSTEP, MISCHIEF, Command, Run, Service

pytestmark = pytest.mark.slow

ONE_DEVICE = ("--devices-per-node", 1)


def test_first_run_recovers_from_its_kill_and_learns(tmp_path):
    program = (sys.executable, ROOT / "examples/first_run.py")
    with Command(tmp_path, program=program) as command:
        assert command.wait() == 0
        assert not command.processes()
    run, printed = Run(tmp_path / "runs/first-run"), command.log.read_text()
    assert re.search(r"kill -9.*fault \(crash\).*recovered.*succeeded.*def __init__", printed, re.DOTALL)
    assert run.events("started")[0]["devices"] == 2
    assert run.steps()[0]["loss"] > 5 > 2.5 > run.steps()[-1]["loss"]


def test_run_from_python_sets_an_earlier_run_aside_and_shows_the_scripts_output(tmp_path):
    (tmp_path / "train.py").write_text("print('hello from the script')")
    spec, told = {"name": "own", "output": tmp_path / "out", "workdir": tmp_path, "command": ["python", "train.py"]}, []
    start_run(tiny_spec(tmp_path))
    job = everstep.api.run(spec, devices_per_node=1, restart=True, on_progress=told.append)
    assert (job["state"], job["output"]) == ("succeeded", str(tmp_path / "out"))
    assert "hello from the script" in told
    assert (tmp_path / "out.1/tokenizer").exists()


@pytest.mark.long
def test_run_resumes_after_ctrl_c_and_after_a_kill_and_leaves_no_process(tmp_path, warm_parent):
    spec, run = write_spec(tmp_path, train=ENDLESS, checkpoint={"every_steps": 1}), Run(tmp_path / "out")
    with Command(tmp_path, "run", spec, "--nodes", 2, *ONE_DEVICE) as command:
        run.advance(5)
        rival = subprocess.run([EVERSTEP, "run", spec], capture_output=True, text=True)
        assert (rival.returncode, "is in use" in rival.stderr) == (2, True)
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.wait() == 130
        assert not command.processes()
    assert list_checkpoints(run.output)[-1].step == run.lines()[-1]["step"]

    with Command(tmp_path, "run", spec, *ONE_DEVICE) as command:
        run.advance(10)
        assert column(run.lines(), "step") == column(run.steps(), "step")
        command.process.kill()
        command.wait_until_nothing_is_left()

    with Command(tmp_path, "run", spec, *ONE_DEVICE) as command:
        run.advance(5)
        command.process.terminate()
        assert command.wait() == 143
        assert not command.processes()
    assert not run.events("fault", "checkpoint_damaged")
    assert_bit_for_bit(run.steps(), run.replay(warm_parent))


@pytest.mark.long
def test_run_on_a_store_survives_a_kill_and_saves_before_its_time_is_up(tmp_path, s3, warm_parent):
    folder = storage_path(s3.new_folder())
    (folder / "data/a.txt").overwrite(b"some text to train on, " * 500)
    (folder / "model/config.json").overwrite(json.dumps(TINY).encode())
    paths = {"output": f"{folder}/out", "model": {"from": f"{folder}/model"}, "data": {"train": f"{folder}/data"}}
    spec, run = write_spec(tmp_path, train=ENDLESS, checkpoint={"every_steps": 20}, **paths), Run(paths["output"])
    with Command(tmp_path, "run", spec, "--nodes", 2, *ONE_DEVICE) as command:
        run.wait_for_event("checkpoint", 2)
        command.process.kill()
        command.wait_until_nothing_is_left()
    for lease in run.output.lock.files():  # or the next run would wait for them to run out
        lease.remove()
    # With an ending that takes an hour, the limit is near from the first step on, however slow this machine is.
    slow_ending = "from everstep.api.cli import main, time_limit; time_limit._ENDING_SECONDS = 3600; main.main()"
    program = (sys.executable, "-c", slow_ending)
    with Command(tmp_path, "run", spec, *ONE_DEVICE, "--time-limit", "1:00:00", program=program) as command:
        assert command.wait() == 75
        assert not command.processes()
    first, second = run.events("started")
    assert (first["devices"], second["devices"], second["step"] >= 40) == (2, 1, True)
    assert list_checkpoints(run.output)[-1].step == run.lines()[-1]["step"] > second["step"]
    assert_bit_for_bit(run.steps(), run.replay(warm_parent))


def test_failed_run_exits_1_leaves_no_process_and_talks_only_to_loopback(tmp_path):
    spec = write_spec(tmp_path, env={"PYTHONPATH": MISCHIEF, "MISCHIEF": "raise:2:0"})
    strace = ("strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", tmp_path / "trace", EVERSTEP)
    with Command(tmp_path, "run", spec, "--nodes", 2, *ONE_DEVICE, "--json", program=strace) as command:
        assert command.wait() == 1
        assert not command.processes()
    (job,) = [json.loads(line) for line in command.log.read_text().splitlines() if line.startswith("{")]
    assert (job["state"], "a bug in the job" in job["reason"]) == ("failed", True)
    addresses = set(re.findall(r'connect\(.*(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.long
def test_job_outlives_a_killed_service_and_a_stopped_one(tmp_path, warm_parent):
    with Service(tmp_path, *ONE_DEVICE) as first:
        run = first.submit(tmp_path, train=ENDLESS)
        (worker,) = run.workers()
        first.process.kill()
        os.kill(worker["pid"], signal.SIGKILL)
        run.wait_for_event("recovered")

        second = Service(tmp_path, *ONE_DEVICE, mark=first.mark)
        run.client = second.client
        assert run.workers()[0]["node_id"] == worker["node_id"], "the embedded Ray was adopted"
        second.process.terminate()
        assert second.wait() == 0
        assert not first.processes()

        third = Service(tmp_path, *ONE_DEVICE, mark=first.mark)
        run.client = third.client
        run.advance()
        run.suspend()
        assert list(run.client.feed(run.id, "steps").read()) == run.steps()
        assert [event for event in run.client.events(run.id) if event["kind"] not in ("starting", "resumed")] == [
            json.loads(line) for line in run.output.events.read_text().splitlines()
        ]
        assert len(run.events("fault")) == 1
        third.process.terminate()
        wait_for(lambda: not first.processes(), "the service to end")
    assert_bit_for_bit(run.steps(), run.replay(warm_parent))


@pytest.mark.long
def test_run_saves_and_exits_1_when_a_local_node_that_it_needs_dies(tmp_path):
    spec, run = write_spec(tmp_path, train=ENDLESS, resources={"devices": 2}), Run(tmp_path / "out")
    with Command(tmp_path, "run", spec, "--nodes", 2, *ONE_DEVICE) as command:
        run.advance(5)
        agent = next(process for process in command.processes() if process.cmdline()[0].startswith("ray::Agent"))
        agent.parent().kill()  # its raylet
        assert command.wait() == 1
        assert not command.processes()
    assert run.events("fault")[0]["cause"] == "node_lost"
    assert list_checkpoints(run.output)[-1].step >= 3
