"""The order of a text's rows mixes as a shuffle of single rows does, and leaves long stretches for a fork."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.workers.data import order
from everstep.workers.data.batches import UNTRAINED
from everstep.workers.data.order import RowOrder, block_rows_for
from tests.support.specs import tiny_spec
from tests.support.steering import pretend_checkpoint, recorded

TOKENS, BATCH = 160_000, 8


@given(size=st.integers(1, 300), block_rows=st.integers(1, 9), seed=st.integers(0, 9), share=st.floats(0, 1))
@mock.patch.multiple(order, _OPEN_BLOCKS=32, _FEWEST_HALVED_BLOCKS=8)
def test_order_takes_each_row_once_and_knows_those_that_it_has_taken(size, block_rows, seed, share):
    epoch = RowOrder(size, seed, 0, block_rows if block_rows**2 <= size else 1)
    rows, count = [epoch.row(position) for position in range(size)], int(size * share)
    assert sorted(rows) == list(range(size))
    assert {row for start, stop in epoch.first_rows(count).T for row in range(start, stop)} == set(rows[:count])


def unevenness(batches, size):
    """Of a corpus that is sorted by topic: how far a batch's topics are from even, how alike two batches in a row
    are, and how many of a batch's rows share a document of 16 rows with another."""
    counts = np.array([np.bincount(rows * 16 // size, minlength=16) for rows in batches]) - batches.shape[1] / 16
    shared = np.mean([1 - len(set(rows // 16)) / len(rows) for rows in batches])
    return counts.std(), (counts[1:] * counts[:-1]).mean() / counts.var(), shared


@pytest.mark.parametrize(("size", "batch"), [(20_000, 64), (2_000_000, 512), (2_500_000_000, 1024)])
def test_blocks_mix_a_sorted_corpus_into_batches_as_evenly_as_single_rows_do(size, batch):
    """The largest is 10T tokens, with batches from all over its epoch."""
    firsts = np.linspace(0, size - 4 * batch, 16, dtype=int) // batch * batch

    def measured(block_rows):
        epoch = RowOrder(size, 0, 0, block_rows)
        runs = [np.array([epoch.row(int(first) + at) for at in range(2 * batch)]).reshape(2, -1) for first in firsts]
        return np.mean([unevenness(batches, size) for batches in runs], axis=0)

    (spread, likeness, shared), singly = measured(block_rows_for(size, 4096)), measured(1)
    assert spread <= 1.1 * singly[0]
    assert likeness <= singly[1] + 0.15
    assert shared <= singly[2]


def test_open_blocks_of_a_large_corpus_are_a_fair_sample_of_it():
    """All rows of some thousand steps come from them."""
    size = 2_500_000_000
    epoch = RowOrder(size, 0, 0, block_rows_for(size, 4096))
    topics = np.array([epoch.row(position) for position in range(16_000)]) * 64 // size
    spread_of_single_rows = np.sqrt(len(topics) / 64 * 63 / 64)
    assert np.bincount(topics).std() <= 1.2 * spread_of_single_rows


def run(folder, output, seq_len, steps, **fields):
    """Each token is its own place in the text."""
    if not (folder / "t.npy").exists():
        np.save(folder / "t.npy", np.arange(1, TOKENS + 1).reshape(100, -1))
    data, model = {"train": "t.npy", "seq_len": seq_len}, {"overrides": {"vocab_size": TOKENS + 1}}
    train = {"steps": steps, "global_batch_size": BATCH}
    return recorded(tiny_spec(folder, output=output, model=model, data=data, train=train, **fields))


def labels_of(one, steps):
    return np.concatenate([one.batches.of_step(step).labels for step in steps])


@pytest.mark.parametrize(("step", "seq_len"), [(30, 256), (200, 256), (200, 100), (200, 32)])
def test_fork_with_other_rows_finishes_the_epoch_on_new_text(tmp_path, step, seq_len):
    parent = run(tmp_path, "out", 64, 400)
    pretend_checkpoint(parent.spec, step)
    steps = step + round((TOKENS - step * BATCH * 64) / (BATCH * seq_len))
    rows = labels_of(run(tmp_path, "fork", seq_len, steps, fork_from={"output": "out"}), range(step + 1, steps + 1))
    labels = np.concatenate([labels_of(parent, range(1, step + 1)).ravel(), rows[rows != UNTRAINED]])
    different, seams = len(np.unique(labels)), (np.diff(rows) != 1).sum() / len(rows)
    assert max(TOKENS - different, len(labels) - different) <= 0.01 * TOKENS
    assert seams < 0.5


def test_run_that_shuffles_single_rows_keeps_that_order_and_its_forks_get_unbroken_rows(tmp_path):
    record = Path(run(tmp_path, "out", 64, 400).spec.output, "run.json")
    record.write_text(record.read_text().replace('"shuffles_blocks": true', '"shuffles_blocks": false'))
    pretend_checkpoint(tiny_spec(tmp_path), 200)
    for output, seq_len, first in [("out", 64, 1600), ("same", 64, 1600), ("longer", 256, 400)]:
        one = run(tmp_path, output, seq_len, 400, **({} if output == "out" else {"fork_from": {"output": "out"}}))
        starts = [order.shuffled(first + at, TOKENS // seq_len, 0, 0) * seq_len + 2 for at in range(BATCH)]
        assert np.array_equal(labels_of(one, [201]), np.array(starts)[:, None] + np.arange(seq_len))
        assert ["repeats some text" in notice for notice in one.notices] == [True] * (seq_len > 64)
