"""Sources' names, caps on their epochs, and the sample that an evaluation reads."""

import json
from collections import Counter
from pathlib import Path

import pytest

from everstep.service.runs import data_resolving
from everstep.service.spec.changes import with_change, with_skips
from everstep.workers.contract.errors import InputError
from everstep.workers.data.batches import describe_data
from tests.support.data import resolved, trained_text, write_lines
from tests.support.steering import (
    assert_whole_epochs,
    course,
    mixture,
    pretend_checkpoint,
    pretend_step,
    recorded,
    steerable_spec,
)


def test_each_source_and_eval_set_has_a_name_of_its_own_and_its_own_rows(tmp_path):
    a, b, c, d, _ = [write_lines(tmp_path / one / "part.jsonl", [{"text": one * 400}] * 4) for one in "abcde"]
    write_lines(tmp_path / "e/more.jsonl", [{"text": "e"}])
    batches = resolved(tmp_path, [a, {"path": b, "name": "code"}, "e/*.jsonl", a], eval=[c, d]).batches
    assert batches.source_names == ("a/part.jsonl", "code", "e/*.jsonl", "a/part.jsonl (2)")
    letters = ["abea"[source] for source in batches.sources_of_step(2, range(1, 7))]
    assert letters == [chr(row.max()) for row in batches.of_step(2, range(1, 7)).input_ids]
    seen = {name: set(trained_text(batches.held_out(rows))) for name, rows in batches.held_out_sets}
    assert seen == {"c/part.jsonl": {*"c\0"}, "d/part.jsonl": {*"d\0"}}


def test_change_adds_names_and_a_renamed_source_goes_on_with_its_epoch(tmp_path):
    first = recorded(steerable_spec(tmp_path))
    pretend_step(first.spec, 2)
    later = recorded(
        with_change(first.spec, 3, {"data.train": [{"path": "a.jsonl", "name": "web"}, "b.jsonl"]}, tmp_path)
    )
    assert later.batches.source_names == ("a.jsonl", "web", "b.jsonl")
    assert_whole_epochs(course(later.spec))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"train": [{"path": "a.jsonl", "name": "x"}, {"path": "b.jsonl", "name": "x"}]}, "2 sources with the name x"),
        ({"eval": {"path": "b.jsonl", "name": "<b>\n"}}, r'data.eval names a source "<b>\\n"'),
        ({"eval": {"path": "b.jsonl", "max_epochs": 1}}, "max_epochs, which only data.train takes"),
        ({"eval_tokens": "1M"}, "data.eval_tokens is set, but there is no data.eval"),
    ],
)
def test_setting_that_cannot_work_is_refused(tmp_path, data, words):
    with pytest.raises(InputError, match=words):
        steerable_spec(tmp_path, data=data)


def evaluated(run):
    ids = run.batches.held_out(range(1000)).input_ids
    return [bytes(row[:4].tolist()).decode() for row in ids]


@pytest.mark.parametrize(
    ("data", "counts"),
    [
        ({"eval": ["b.jsonl", "c.jsonl"], "eval_tokens": 160}, {"b": 7, "c": 13}),
        ({"eval": ["b.jsonl", "c.jsonl"], "eval_tokens": 1}, {"b": 1, "c": 1}),
        ({"eval": ["b.jsonl", "c.jsonl"], "eval_tokens": "all"}, {"b": 7, "c": 40}),
        ({"eval": mixture(b=1, c=3), "eval_tokens": 64}, {"b": 2, "c": 6}),
        ({"train": ["a.jsonl", "c.jsonl"], "eval": 0.5, "eval_tokens": 64}, {"a": 4, "c": 4}),
    ],
)
def test_evaluation_reads_a_bounded_sample_that_follows_no_seed(tmp_path, data, counts):
    run, other = (recorded(steerable_spec(tmp_path, data=data, train={"seed": seed})) for seed in (0, 1))
    assert Counter(document[0] for document in set(evaluated(run))) == counts
    assert evaluated(run) == evaluated(other)
    assert [len(rows) for _, rows in run.batches.held_out_sets] == list(counts.values())


def test_default_sample_spans_its_source(tmp_path):
    write_lines(tmp_path / "long.jsonl", [{"text": f"{number:04d}"} for number in range(400)])
    run = recorded(steerable_spec(tmp_path, data={"eval": "long.jsonl", "seq_len": 100_000}))
    assert evaluated(run) == [f"{number:04d}" for number in range(0, 400, 4)]
    assert describe_data(run.config).endswith("400 rows held out, of which 100 are evaluated")


@pytest.mark.parametrize(("given", "rows"), [("auto", 40), (80, 10)])
def test_run_that_was_stored_with_no_bound_and_its_forks_evaluate_as_before(tmp_path, monkeypatch, given, rows):
    spec = recorded(steerable_spec(tmp_path, data={"eval": "c.jsonl", "eval_tokens": "all"})).spec
    pretend_checkpoint(spec, 2)
    stored = json.loads((record := Path(spec.output, "run.json")).read_text())
    del stored["spec"]["data"]["eval_tokens"], stored["config"]["data"]["eval_tokens"]
    record.write_text(json.dumps(stored))
    monkeypatch.setattr(data_resolving.DataReader.first, "__defaults__", (None, None, 8))
    resumed = recorded(steerable_spec(tmp_path, data={"eval": "c.jsonl"}))
    data = {"eval": "c.jsonl", "eval_tokens": given}
    fork = recorded(steerable_spec(tmp_path, output="fork", data=data, fork_from={"output": "out"}))
    assert (resumed.resumes, len(evaluated(resumed)), len(evaluated(fork))) == (True, 40, rows)


def capped(weights, **caps):
    return [source | {"max_epochs": caps.get(source["path"][0])} for source in mixture(**weights)]


def counts_in(steps):
    return Counter(document[0] for _, batch in steps for document in batch)


def test_source_leaves_at_its_cap_and_the_others_share_its_weight(tmp_path):
    data = {"train": capped({"a": 1, "b": 4, "c": 3}, b=2)}
    run = recorded(steerable_spec(tmp_path, data=data, train={"steps": 27}))
    steps = course(run.spec)
    assert (counts_in(steps[:7])["b"], counts_in(steps[7:])) == (14, {"a": 20, "c": 60})
    assert "2 epochs of 35 tokens in b.jsonl by step 7," in describe_data(run.config)
    assert_whole_epochs(steps)


def test_length_in_epochs_counts_a_source_up_to_its_cap(tmp_path):
    data = {"train": ["a.jsonl", {"path": "c.jsonl", "max_epochs": 0.5}]}
    run = recorded(steerable_spec(tmp_path, data=data, train={"steps": None, "epochs": 3}))
    assert counts_in(course(run.spec)) == {"a": 69, "c": 20}


@pytest.mark.parametrize("step", [3, 6, 7, 8, 15])
def test_fork_with_the_parents_spec_has_its_batches_on_either_side_of_a_cap(tmp_path, step):
    data = {"train": capped({"a": 1, "b": 4, "c": 3}, a=0.3, b=2)}
    parent = recorded(steerable_spec(tmp_path, data=data)).spec
    pretend_checkpoint(parent, step)
    fork = recorded(steerable_spec(tmp_path, output="fork", data=data, fork_from={"output": "out"})).spec
    assert course(fork, step + 1) == course(parent, step + 1)


@pytest.mark.parametrize("forks", [False, True])
def test_cap_counts_the_epochs_from_before_a_change_or_a_fork(tmp_path, forks):
    first = recorded(steerable_spec(tmp_path, data={"train": mixture(a=1, b=1)})).spec
    pretend_step(first, 5)
    pretend_checkpoint(first, 5)
    sources = capped({"a": 1, "b": 1}, b=3)
    fork = {"output": "fork", "data": {"train": sources, "seq_len": 16}, "fork_from": {"output": "out"}}
    later = recorded(
        steerable_spec(tmp_path, **fork) if forks else with_change(first, 6, {"data.train": sources}, tmp_path)
    )
    assert counts_in(course(first)[:5] + course(later.spec, 6))["b"] == 21


def test_run_that_outlasts_all_its_sources_is_refused_but_a_skip_is_made_up_for(tmp_path):
    data = {"train": capped({"a": 1, "b": 1}, a=1, b=1)}
    with pytest.raises(InputError, match=r"data.train runs out after step 7, .* train.steps to at most 7\."):
        recorded(steerable_spec(tmp_path, data=data, train={"steps": 8}))
    run = recorded(with_skips(steerable_spec(tmp_path, data=data, train={"steps": 7}), [[2, 3]]))
    assert counts_in(course(run.spec)).total() == 28
