"""Sweeps, comparisons, and the status and log of an output."""

import json
import re
import threading

import pytest

from everstep.api.sweeps import settings_of_sweep
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.json_lines import LineReader, append_lines
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputLock
from everstep.workers.storage.paths import storage_path
from tests.support.specs import start_run, tiny_spec, write_spec


def event(kind, step, **details):
    return {"time": 1.0, "kind": kind, "step": step, "message": f"It has {kind}.", **details}


@pytest.fixture
def output(tmp_path):
    """Of a run that was killed after step 8."""
    output = Output(start_run(tiny_spec(tmp_path)).output)
    append_lines(
        output.steps,
        [{"step": 8, "generation": Generations(output).claim(0), "loss": 2.5, "tokens": 300, "seconds": 0.1}],
    )
    evaluations = (
        event("evaluation", step, loss=loss, best_step=4, best_eval_loss=3.0) for step, loss in [(4, 3.0), (8, 3.5)]
    )
    append_lines(output.events, [event("started", 0, generation=1), *evaluations])
    return output


def test_status_of_an_output_follows_its_lock_its_end_and_a_rollback(everstep, output):
    def status():
        found = json.loads(everstep("status", output.root, "--json").out)
        return found["state"], found["step"], found["loss"], found["eval_loss"]

    assert status() == ("stopped", 8, 2.5, 3.5)
    assert (
        "step 8/20  loss 2.5000  3,000 tokens/s\neval loss  3.5000\nbest       step 4"
        in everstep("status", output.root).out
    )
    lock = OutputLock(output, first=True)
    assert status()[0] == "running"
    lock.release()
    append_lines(output.events, [event("succeeded", 8)])
    assert status()[0] == "succeeded"
    Generations(output).claim(4, rollback="a")
    append_lines(output.events, [event("rolled_back", 4)])
    assert status() == ("stopped", 4, None, 3.0)


@pytest.mark.parametrize("command", ["status", "logs", "compare"])
def test_folder_with_no_run_or_with_a_damaged_log_is_named(everstep, output, tmp_path, command):
    assert "holds no run" in everstep(command, tmp_path / "absent").err
    for log in (output.events, output.logs):
        log.write_text("no JSON\n")
    done = everstep(command, output.root)
    assert (done.status, "a line that is not Everstep's" in done.err) == (2, True)


def test_log_of_an_output_is_followed_until_its_job_has_gone(everstep, output, monkeypatch):
    lock, read = OutputLock(output, first=True), LineReader.read
    append_lines(output.logs, [{"time": 1, "rank": rank, "text": f"from {rank}"} for rank in (0, 1, None)])
    ending = threading.Thread(
        target=lambda: append_lines(output.logs, [{"time": 2, "rank": 1, "text": "bye"}]) or lock.release()
    )

    def read_then_end(reader):
        yield from read(reader)
        if ending.ident is None:
            ending.start()

    monkeypatch.setattr(LineReader, "read", read_then_end)
    monkeypatch.chdir(output.root.parent)
    assert re.findall(r"\[rank 1\] .*|from \S+", everstep("logs", "out", "-f", "--rank", 1).out) == [
        "[rank 1] from 1",
        "[rank 1] bye",
    ]


def test_reader_of_a_log_in_a_store_gives_each_line_once(tmp_path):
    reader = LineReader(log := storage_path(f"memory://{tmp_path.name}/logs.jsonl"))
    for records in ([{"a": 1}, {"a": 2}], [], [{"a": 3}]):
        append_lines(log, records)
        assert list(reader.read()) == records


def test_list_and_compare_show_eval_loss_and_compare_what_differs(everstep, served, jobs, move, output, tmp_path):
    job = jobs.submit(tiny_spec(tmp_path, output="other", train={"lr": 0.5})).id
    move(job, "running", step=6, loss=2.0, eval_loss=2.75, best_step=6, best_eval_loss=2.75)
    assert re.search(r"EVAL LOSS.*\n.*2\.0000 +2\.7500", everstep("list").out)
    rows = [re.split(r"  +", line.strip()) for line in everstep("compare", job, output.root).out.splitlines()]
    assert rows[0] == ["run", job, str(output.root)]
    assert ["eval loss", "2.7500", "3.5000"] in rows
    assert ["best step", "6", "4"] in rows
    assert rows[-1] == ["train.lr", "0.5", "0.001"]
    assert json.loads(everstep("compare", job, output.root, "--json").out)["differences"] == {"train.lr": [0.5, 0.001]}


def test_sweep_submits_a_job_with_its_own_name_and_output_for_each_combination(everstep, served, jobs, tmp_path):
    done = everstep(
        "submit", write_spec(tmp_path), "--sweep", "train.lr=1e-5, 3e-5", "--sweep", "train.betas=[0.9,0.95],[0.9,0.99]"
    )
    specs = [jobs.get(job).spec for job in done.out.split()]
    assert [(spec.train.lr, spec.train.betas[1]) for spec in specs] == [
        (1e-5, 0.95),
        (1e-5, 0.99),
        (3e-5, 0.95),
        (3e-5, 0.99),
    ]
    assert len({spec.output for spec in specs}) == 4
    listed = json.loads(
        everstep("submit", write_spec(tmp_path, output=None), "--sweep", "train.seed=1,2", "--json").out
    )
    assert [(job["name"], job["output"].rpartition("/runs/")[2]) for job in listed["items"]] == [
        (f"tiny-seed-{seed}",) * 2 for seed in (1, 2)
    ]


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ("train.lr", "lacks a field or a value"),
        ("train.lr=1e-5,", "lacks a field or a value"),
        ("train.lr=1e-5,1e-5", "has a value twice"),
        ("train.lr=1e-5,fast", "train.lr"),
        ("output=a,b", "follows from its values"),
        ("train.seed=" + ",".join(map(str, range(101))), "the most is 100"),
        ("parallel.tp=1,3", "tiny-tp-3: parallel.tp is 3"),
    ],
    ids=lambda value: value[:20],
)
def test_sweep_with_one_bad_job_submits_none(everstep, served, jobs, tmp_path, sweep, words):
    done = everstep("submit", write_spec(tmp_path), "--sweep", sweep)
    assert (done.status, words in done.err, jobs.store.active_jobs()) == (2, True, [])


@pytest.mark.parametrize(
    ("output", "first"),
    [
        ("s3://bucket", "s3://bucket/"),
        ("gs://bucket/", "gs://bucket/"),
        ("s3://bucket/a/", "s3://bucket/a-"),
        (".", "./"),
    ],
)
def test_sweep_stays_in_the_bucket_or_folder_that_output_names(tmp_path, output, first):
    jobs = settings_of_sweep(write_spec(tmp_path, output=output), [], ["train.seed=1,2"])
    assert [job[-1] for job in jobs] == [f'output="{first}seed-{seed}"' for seed in (1, 2)]
