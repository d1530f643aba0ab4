"""Updates, rollbacks, forks, spikes and milestones, on a real cluster."""

import json
import os
import random
import signal
from pathlib import Path

import pytest

from everstep.service.spec.loading import load_spec
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.state.checkpoint_files import checkpoint_of
from everstep.workers.state.checkpoints import list_checkpoints
from tests.support.local_training import ending_at, train
from tests.support.reference import assert_same_run, column, plain_loop
from tests.support.specs import SHARED, needs_shared, start_run, wait_for

pytestmark = pytest.mark.slow

TWO = {"resources": {"devices": 2}}


def run_of_its_spec(run, folder):
    return start_run(load_spec(run.output.spec, [f"output={folder / 'again'}"]))


def counted_steps(run):
    return run.steps()[: run.job()["step"]]


def cli(cluster, *arguments):
    ended = cluster.service.cli(*arguments, "--json")
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def test_run_that_was_steered_killed_and_resized_equals_a_new_run_of_its_spec(cluster, tmp_path, warm_parent):
    (tmp_path / "other.txt").write_text("Another source, with words of its own. " * 500)
    checkpoints = {"every_steps": 3, "keep": 1, "keep_every_steps": 8}
    run = cluster.submit(tmp_path, endless=False, train={"steps": 12}, checkpoint=checkpoints, **TWO)
    run.wait_for_state("succeeded")
    assert [found.step for found in list_checkpoints(run.output)] == [8, 12]
    with pytest.raises(InputError, match=r"at_step is 5, but job .* has made 12 steps.* Use 13 or later"):
        run.client.update(run.id, {"train.lr": 1e-4}, 5)
    with pytest.raises(InputError, match=r"to_step is 10, .* The nearest before it is 8\."):
        run.client.rollback(run.id, 10)

    longer = cli(cluster, "update", run.id, "--set", "train.steps=100000", "--set", "train.global_batch_size=6")
    assert (longer["at_step"], longer["user"]) == (13, "admin")
    run.advance()
    saved = run.client.outcome(run.client.save_checkpoint(run.id))["step"]
    assert saved > 12
    mixture = [{"path": "sample:python-stdlib", "weight": 1}, {"path": str(tmp_path / "other.txt"), "weight": 1}]
    run.client.update(run.id, run.client.upload_settings(run.id, {"data.train": mixture, "train.lr": 5e-4}))
    assert run.client.pin(run.id, 16 if saved >= 16 else 8)["pinned"]
    at_step = run.wait_for_event("updated", 2)["at_step"]
    wait_for(lambda: run.job()["step"] > at_step, "the change")

    generation = run.lines()[-1]["generation"]
    back = cli(cluster, "rollback", run.id, "--to-step", 8, "--skip", "10-11")
    assert back["abandoned"][-1]["step"] == back["from_step"] > at_step
    # Training has gone on already, and its new checkpoints are pruned as usual.
    manifests = run.output.checkpoints.glob("*/*manifest.json")
    abandoned = [
        path for path in manifests if (found := checkpoint_of(path)).generation <= generation and found.step > 8
    ]
    assert abandoned
    wait_for(lambda: run.lines()[-1]["generation"] > generation, "a step after the rollback")
    os.kill(run.workers()[0]["pid"], signal.SIGKILL)
    assert run.wait_for_event("recovered")["step"] <= run.job()["step"]
    run.act("resize", devices=3)
    run.wait_for_event("resized")
    wait_for(lambda: run.job()["step"] > at_step + 2, "the second change")
    run.suspend()

    steps, again = counted_steps(run), run_of_its_spec(run, tmp_path)
    assert all(step["generation"] > generation for step in steps[8:])
    assert column(steps, "batch")[7:11] == [8, 9, 12, 13]
    assert column(list(run.client.steps(run.id)), "loss") == column(steps, "loss")
    assert all(manifest.exists() for manifest in abandoned), "nothing is deleted unasked"
    assert_same_run(steps, plain_loop(again, len(steps))[0])
    assert_same_run(steps, train(ending_at(again, len(steps)), warm_parent, Layout(micro_batch_size=8)))


def test_fork_goes_on_as_its_parent_did_and_a_profile_shows_both_ranks(cluster, tmp_path):
    parent = cluster.submit(tmp_path / "parent", checkpoint={"keep_every_steps": 5}, **TWO)
    parent.advance(6)
    trace = json.loads(Path(cli(cluster, "profile", parent.id, "--steps", 1, "-o", tmp_path / "t")["path"]).read_text())
    tracks = {event["pid"]: event["args"]["name"] for event in trace["traceEvents"] if event["name"] == "process_name"}
    multiplying = {tracks[event["pid"]] for event in trace["traceEvents"] if event["name"] == "aten::mm"}
    assert multiplying == {"rank 0", "rank 1"}
    origin = {"output": str(parent.output.root), "step": 5}
    fork = cluster.submit(tmp_path / "fork", fork_from=origin, parallel={"tp": 2, "zero": 1}, **TWO)
    fork.advance(4)
    fork.suspend(), parent.suspend()
    assert_same_run(fork.steps()[:4], parent.steps()[5:9])


@needs_shared
@pytest.mark.long
def test_garbage_in_real_text_is_found_named_and_skipped(cluster, tmp_path):
    pages = (SHARED / "data/corpora/c4_demo.jsonl").read_text().splitlines()
    garbage = "".join(random.Random(0).choices([chr(code) for code in range(0x100, 0x3000)], k=700))
    (tmp_path / "text.jsonl").write_text("\n".join([*pages[:100], json.dumps({"text": garbage}), *pages[100:]]))
    job = {"data": {"train": str(tmp_path / "text.jsonl"), "seq_len": 64}, "health": {"on_spike": "skip"}}
    model, settings = {"overrides": {"num_hidden_layers": 1}}, {"lr": 3e-3, "global_batch_size": 4}
    run = cluster.submit(tmp_path, model=model, train=settings, resources={"devices": 1}, **job)
    spike = run.wait_for_event("spike")
    assert f"{tmp_path}/text.jsonl #101" in spike["rows"][0]["documents"]
    assert spike["rows"][0]["text"].strip("\ufffd")[1:-1] in garbage
    wait_for(lambda: len(run.steps()) > spike["step"], "a later step")
    run.suspend()
    assert spike["batch"] not in column(run.steps(), "batch")
    assert not run.events("fault")
    for spec in (load_spec(run.output.spec).plain(), run.client._request("GET", f"/v1/jobs/{run.id}/spec")):
        assert any(first <= spike["batch"] <= last for first, last in spec["data"]["skip"])

    job["health"]["on_spike"] = "suspend"
    halted = cluster.submit(tmp_path / "halted", model=model, train=settings, resources={"devices": 1}, **job)
    assert halted.wait_for_state("suspended")["step"] == list_checkpoints(halted.output)[-1].step == spike["step"] - 1
    halted.act("resume")
    halted.advance(1)
    assert halted.steps()[spike["step"] - 1]["loss"] == spike["value"]


@pytest.mark.long
@pytest.mark.parametrize("victim", ["trainer", "controller", "leader"])
def test_rollback_is_done_though_a_process_is_killed_as_it_begins(cluster, tmp_path, warm_parent, victim):
    run = cluster.submit(tmp_path, checkpoint={"keep_every_steps": 7}, **TWO)
    run.advance(16)
    processes = [process for keeper in cluster.ray.keepers for process in keeper.children(recursive=True)]
    pids = {
        "trainer": run.workers()[1]["pid"],
        "controller": next(process.pid for process in processes if "Controller" in " ".join(process.cmdline()[:1])),
        "leader": cluster.service.own_processes()[1].pid,
    }
    asked = run.client.rollback(run.id, 7, [(8, 9)])
    os.kill(pids[victim], signal.SIGKILL)
    run.client.outcome(asked)
    generation = max(column(run.lines(), "generation"))
    wait_for(lambda: run.lines()[-1]["generation"] > generation, "a step after the rollback")
    run.suspend()
    assert column(counted_steps(run), "batch")[6:8] == [7, 10]
    assert_same_run(counted_steps(run)[:20], plain_loop(run.config, min(20, run.job()["step"]))[0])
