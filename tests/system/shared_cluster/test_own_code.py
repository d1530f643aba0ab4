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
    run = cluster.service.submit_code(tmp_path, command=command, resume_command="same")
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
    command = ["sh", "-c", "python script.py; exit $?"]
    run = submit_script(cluster, tmp_path, script, command, env={"MINE": "1"}, resume_command="same")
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


def test_script_that_floods_its_log_and_is_killed_keeps_its_checkpoint_until_it_can_resume(cluster, tmp_path):
    script = """
        import os, pathlib, sys, time
        saved = pathlib.Path(f"saved-{os.environ['RANK']}")
        if "--resume" in sys.argv:
            sys.exit(print("resumed from", saved.read_text()))
        saved.write_text("0")
        for number in range(500_000):
            print("line", number)
        saved.write_text("90")
        print("saved")
        time.sleep(1000)
    """
    run = submit_script(cluster, tmp_path, script)
    wait_for(lambda: printed(run).count("saved") == 2 or run.events("fault"), "the end of the flood")
    os.kill(pid_of(run, 1), signal.SIGKILL)
    reason = run.wait_for_state("failed")["reason"]
    assert reason.startswith("Rank 1 was ended by SIGKILL. The command is not started again")
    assert column(run.events("fault"), "cause") == ["crash"]
    lines = printed(run)
    left_out = [int(line.split()[1].replace(",", "")) for line in lines if line.startswith("[everstep]")]
    assert sum(left_out) + sum(line.startswith("line") for line in lines) == 1_000_000
    assert len(lines) < 100_000
    run = submit_script(cluster, tmp_path, script, resume_command=["python", "script.py", "--resume"])
    run.wait_for_state("succeeded")
    assert printed(run).count("resumed from 90") == 2


def test_loop_gives_each_rank_its_own_loader_and_zero_shard_and_refuses_another_size(cluster, tmp_path):
    script = """
        import os, time, torch, torch.distributed as dist
        from torch.distributed.optim import ZeroRedundancyOptimizer
        from everstep.workers.own_code.library import Loop
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        loader = {"document": rank}
        for step in Loop(model=model, zero=zero, loader=loader).steps(1_000_000):
            zero.zero_grad()
            model(torch.ones(2)).sum().backward()
            zero.step()
            (moments,) = zero.optim.state.values()
            with open(f"read-{rank}", "a") as file:
                print(step, loader["document"], int(moments["step"]), file=file)
            loader["document"] += 2
    """
    run = submit_script(cluster, tmp_path, script)
    run.advance()
    os.kill(pid_of(run, 0), signal.SIGKILL)
    run.recovery(1)
    run.act("resize", devices=3)
    assert run.wait_for_state("suspended")["reason"].startswith("Loop holds loader and zero for each rank")
    run.act("resize", devices=2)
    run.act("resume")
    run.advance()
    run.suspend()
    for rank in range(2):
        read = {tuple(map(int, line.split())) for line in (tmp_path / f"read-{rank}").read_text().splitlines()}
        assert read == {(step, rank + 2 * (step - 1), step) for step in range(1, len(run.steps()) + 1)}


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
    run = cluster.service.submit_code(tmp_path, command=["python", "hf_trainer.py", "200"], resume_command="same")
    wait_for(lambda: list(run.output.root.glob("trainer/*/trainer_state.json")) or run.events("fault"), "a checkpoint")
    os.kill(pid_of(run, 0), signal.SIGKILL)
    run.wait_for_state("succeeded")
    assert column(run.events("fault"), "cause") == ["crash"]
    assert (run.output.root / "trainer/final/model.safetensors").exists()
