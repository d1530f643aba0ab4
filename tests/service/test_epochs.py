"""What is held out stays held out, and an epoch repeats nothing, however the spec groups the documents."""

import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.service.spec.changes import with_change
from everstep.workers.data import spans
from everstep.workers.data.batches import UNTRAINED
from everstep.workers.data.order import RowOrder
from tests.support.data import TEMPLATE, chat, trained_text, write_lines
from tests.support.specs import tiny_spec
from tests.support.steering import pretend_checkpoint, pretend_step, recorded

EACH = 40


@pytest.fixture
def folder(tmp_path):
    for shard in "abc":
        records = [chat("q" * (n % 7 + 1), f"{shard}{n:02d}") for n in range(EACH)]
        write_lines(tmp_path / ("later" if shard == "c" else "set") / f"{shard}.jsonl", records)
    return tmp_path


def spec_of(folder, output="out", steps=40, **fields):
    data = {"train": "set", "chat_template": TEMPLATE, "pack": False} | fields.pop("data", {})
    return tiny_spec(folder, output=output, data=data, train={"steps": steps, "global_batch_size": 4}, **fields)


def answers(run, steps):
    return re.findall(r"[abc]\d\d", trained_text(*map(run.batches.of_step, steps)))


def held_out(run):
    return set(re.findall(r"[abc]\d\d", trained_text(run.batches.held_out(range(run.batches.held_out_rows)))))


def assert_no_repeat_within_an_epoch(trained, documents):
    own = [answer for answer in trained if answer in documents]
    assert Counter(own[: len(documents)]) == Counter(documents)


@pytest.mark.parametrize(
    "regrouped",
    [
        [{"path": "set/a.jsonl", "weight": 1}, {"path": "set/b.jsonl", "weight": 3}],
        ["set/a.jsonl"],
        ["set", "later"],
        "*/*.jsonl",
    ],
    ids=["weighted", "dropped", "added", "joined"],
)
@pytest.mark.parametrize("forks", [False, True])
def test_regrouping_keeps_what_is_held_out_and_finishes_the_epoch(folder, regrouped, forks):
    regrouped = regrouped.replace("*/", "[sl]*/") if isinstance(regrouped, str) else regrouped
    first = recorded(spec_of(folder, steps=80, data={"eval": 0.1}))
    pretend_step(first.spec, 8)
    pretend_checkpoint(first.spec, 8)
    if forks:
        data = {"eval": 0.1, "train": regrouped}
        later = recorded(spec_of(folder, "fork", steps=80, data=data, fork_from={"output": "out"}))
    else:
        later = recorded(with_change(first.spec, 9, {"data.train": regrouped}, folder))
        assert held_out(later) == held_out(first)
    trained = answers(first, range(1, 9)) + answers(later, range(9, 81))
    assert len(held_out(first)) == 8
    assert not (held_out(first) | held_out(later)) & set(trained)
    assert_no_repeat_within_an_epoch(trained, {f"a{n:02d}" for n in range(EACH)} - held_out(first) - held_out(later))


@pytest.mark.parametrize("data", [{"seq_len": 64, "pack": True}, {"eval": 0.3}], ids=str)
def test_fork_never_evaluates_on_what_its_parent_trained(folder, data):
    parent = recorded(spec_of(folder, data={"eval": 0.1}))
    pretend_checkpoint(parent.spec, 8)
    fork = recorded(spec_of(folder, "fork", data={"eval": 0.1} | data, fork_from={"output": "out"}))
    before, after = answers(parent, range(1, 9)), answers(fork, range(9, 41))
    assert held_out(parent) <= held_out(fork)
    assert len(held_out(fork)) == 2 * EACH * data.get("eval", 0.1)
    assert not held_out(fork) & {*before, *after}
    assert len(set((before + after)[:48])) == 48


def test_fork_with_longer_rows_goes_on_with_the_text_that_its_parent_has_not_trained(tmp_path):
    total = 40_000
    np.save(tmp_path / "t.npy", np.arange(1, total + 1).reshape(100, -1))

    def run(output, seq_len, **fields):
        data, model = {"train": "t.npy", "seq_len": seq_len}, {"overrides": {"vocab_size": total + 1}}
        train = {"steps": 200, "global_batch_size": 8}
        return recorded(tiny_spec(tmp_path, output=output, model=model, data=data, train=train, **fields))

    parent = run("out", 16)
    pretend_checkpoint(parent.spec, 100)
    fork = run("fork", 64, fork_from={"output": "out"})
    batches = [*map(parent.batches.of_step, range(1, 101)), *map(fork.batches.of_step, range(101, 154))]
    labels = np.concatenate([batch.labels[batch.labels != UNTRAINED] for batch in batches])
    assert len(np.unique(labels)) >= 0.99 * total
    assert len(labels) - len(np.unique(labels)) <= 0.01 * total


@given(size=st.integers(1, 300), block_rows=st.integers(1, 9), seed=st.integers(0, 9), share=st.floats(0, 1))
def test_order_takes_each_row_once_and_knows_those_that_it_has_taken(size, block_rows, seed, share):
    order = RowOrder(size, seed, 0, block_rows if block_rows**2 <= size else 1)
    rows, count = [order.row(position) for position in range(size)], int(size * share)
    assert sorted(rows) == list(range(size))
    assert members(order.first_rows(count)) == set(rows[:count])


def members(found):
    return {place for start, stop in found.T for place in range(start, stop)}


SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 8))).map(
    lambda pairs: spans.union(np.array([(start, start + length) for start, length in pairs], np.int64).reshape(-1, 2).T)
)


@given(one=SPANS, other=SPANS, longest=st.integers(1, 5))
def test_spans_behave_as_sets(one, other, longest):
    assert members(spans.union(one, other)) == members(one) | members(other)
    assert members(spans.difference(one, other)) == members(one) - members(other)
    assert members(spans.intersection(one, other)) == members(one) & members(other)
    pieces = spans.divided(one, longest)
    assert members(pieces) == members(one)
    assert (pieces[1] - pieces[0] <= longest).all()
