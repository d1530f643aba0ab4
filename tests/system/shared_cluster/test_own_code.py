"""Jobs that bring their own code: the examples, and some scripts that misbehave."""

import json
import os
import runpy
import signal
import textwrap

import psutil
import pytest
import torch

from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.json_lines import read_lines
from tests.support.reference import column
from tests.support.specs import wait_for
from tests.support.system import EXAMPLES

pytestmark = pytest.mark.slow


def toy_losses(steps, decay, ranks=1):
    """Of a plain loop in one process, on rank 0's rows."""
    toy = runpy.run_path(str(EXAMPLES / "toy.py"))
    with torch.random.fork_rng():
        model, losses = toy["new_model"](), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, steps + 1):
        losses.append(toy["loss_of"](model, step, 0, ranks, "cpu").item())
        optimizer.zero_grad()
        toy["loss_of"](model, step, 0, 1, "cpu").backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= decay
    return losses


def printed(run):
    return [line["text"] for line in read_lines(run.output.logs) if line["rank"] is not None]


def pid_of(run, rank):
    run.wait_for_state("running")
    return next(worker["pid"] for worker in run.client.feed(run.id, "workers").read() if worker["rank"] == rank)


def submit_script(cluster, folder, text, command=("python", "script.py"), **fields):
    (folder / "script.py").write_text(textwrap.dedent(text))
    return cluster.service.submit_code(folder, command=list(command), workdir=str(folder), **fields)


def test_unchanged_torchrun_script_is_restarted_after_a_kill_and_stopped_by_suspend(cluster, tmp_path):
    command = ["torchrun", "--nproc_per_node", "8", "torchrun_script.py", str(tmp_path), "1000000"]
    run = cluster.service.submit_code(tmp_path, command=command)
    wait_for(lambda: printed(run), "its first checkpoint")
    os.kill(pid_of(run, 1), signal.SIGKILL)
    fault, before = run.wait_for_event("fault"), len(printed(run))
    assert (fault["cause"], fault["rank"]) == ("crash", 1)
    run.wait_for_event("recovered")
    wait_for(lambda: len([line for line in printed(run)[before:] if line.startswith("step")]) > 1, "later steps")
    run.suspend()
    assert len(run.events("fault")) == 1
    assert sum(line.startswith("step 50:") for line in printed(run)) == 1, "it resumed from its own checkpoint"


@pytest.mark.parametrize(("arguments", "ending"), [(["script.py"], "sys.exit()"), (["-m", "script"], "")])
def test_scripts_variables_live_until_its_process_ends_as_under_python(cluster, tmp_path, arguments, ending):
    script = f"""
        import atexit, pickle, sys, weakref
        class Model:
            pass
        model = Model()
        atexit.register(lambda kept: print(type(pickle.loads(pickle.dumps(kept()))).__name__), weakref.ref(model))
        assert sys.argv == [__file__] or sys.argv == ["script.py"]
        {ending}
    """
    run = submit_script(cluster, tmp_path, script, ["python", *arguments])
    run.wait_for_state("succeeded")
    assert (printed(run), run.events("fault")) == (["Model"] * 2, [])


def test_any_program_gets_torchruns_variables_and_leaves_no_process_and_its_bug_fails_the_job(cluster, tmp_path):
    script = """
        import json, os, subprocess, sys, time
        child = subprocess.Popen(["sleep", "1000"])
        with open(f"{os.environ['RANK']}-{os.environ['TORCHELASTIC_RESTART_COUNT']}.json", "w") as file:
            json.dump({**os.environ, "child": child.pid}, file)
        while os.environ["RANK"] != "1" or not os.path.exists(f"0-{os.environ['TORCHELASTIC_RESTART_COUNT']}.json"):
            time.sleep(0.05)
        sys.exit("no such data set")
    """
    run = submit_script(cluster, tmp_path, script, ["sh", "-c", "python script.py; exit $?"], env={"MINE": "1"})
    reason = run.wait_for_state("failed")["reason"]
    assert "rank 1" in reason
    assert "no such data set" in reason
    assert column(run.events("fault"), "cause") == ["user_error"] * 2
    seen = json.loads((tmp_path / "1-1.json").read_text())
    assert {name: seen[name] for name in ("RANK", "WORLD_SIZE", "MINE")} == {
        "RANK": "1",
        "WORLD_SIZE": "2",
        "MINE": "1",
    }
    assert int(seen["GROUP_RANK"]) * int(seen["LOCAL_WORLD_SIZE"]) + int(seen["LOCAL_RANK"]) == 1
    assert not [name for name in seen if name.startswith("RAY_") or name == "EVERSTEP_TOKEN"]
    wait_for(lambda: not psutil.pid_exists(seen["child"]), "what it started to end")


def test_own_loop_recovers_from_memory_names_a_hang_and_reshards_with_the_same_losses(cluster, tmp_path):
    hanging = """
        import os, runpy, sys, torch
        step = torch.optim.AdamW.step
        def hang_when_asked(optimizer):
            while os.path.exists(f"hang-{os.getpid()}"):
                pass
            step(optimizer)
        torch.optim.AdamW.step = hang_when_asked
        sys.path.append(sys.argv[2])
        runpy.run_path(f"{sys.argv[2]}/own_loop.py")
    """
    command = ["python", "script.py", "1000000", str(EXAMPLES)]
    run = submit_script(cluster, tmp_path, hanging, command, health={"hang_timeout": 3})
    run.advance()
    os.kill(run.workers()[0]["pid"], signal.SIGKILL)
    fault, recovered = run.recovery(1)
    assert (fault["cause"], fault["rank"], recovered["source"]) == ("crash", 0, "memory")
    assert recovered["steps_lost"] <= 1
    (tmp_path / f"hang-{run.workers()[1]['pid']}").touch()
    fault, _ = run.recovery(2)
    assert (fault["cause"], fault["rank"]) == ("hang", 1)
    assert "hang_when_asked" in fault["evidence"]["stacks"]["1"]
    run.act("resize", devices=3)
    assert run.wait_for_event("resized")["devices"] == 3
    run.advance()
    run.suspend()
    assert list_checkpoints(run.output)[-1].step == run.steps()[-1]["step"]
    run.act("resize", devices=1)
    run.act("resume")
    run.advance()
    run.suspend()
    assert column(run.steps(), "loss") == pytest.approx(toy_losses(len(run.steps()), 0.999), abs=1e-4)


@pytest.mark.long
def test_ray_train_loop_is_restarted_by_ray_train_and_its_reports_are_steps(cluster, tmp_path):
    run = cluster.service.submit_code(tmp_path, ray_train="ray_loop:train", env={"STEPS": "8"})
    run.advance()
    os.kill(run.workers()[1]["pid"], signal.SIGKILL)
    job = run.wait_for_state("succeeded")
    assert (job["step"], job["generation"]) == (8, 1)
    assert [(fault["cause"], fault["rank"]) for fault in run.events("fault")] == [("crash", 1)]
    assert column(run.steps(), "loss") == pytest.approx(toy_losses(8, 1, ranks=2), abs=1e-5)
    assert len(list(run.output.ray_train.glob("checkpoint_*/state.pt"))) >= 4


@pytest.mark.long
def test_hugging_face_trainer_resumes_after_a_kill_and_succeeds(cluster, tmp_path):
    run = cluster.service.submit_code(tmp_path, command=["python", "hf_trainer.py", "200"])
    wait_for(lambda: list(run.output.root.glob("trainer/*/trainer_state.json")) or run.events("fault"), "a checkpoint")
    os.kill(pid_of(run, 0), signal.SIGKILL)
    run.wait_for_state("succeeded")
    assert column(run.events("fault"), "cause") == ["crash"]
    assert (run.output.root / "trainer/final/model.safetensors").exists()
