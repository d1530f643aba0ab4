"""Ramps, mixtures, skips and later phases: which rows a step takes."""

import dataclasses
import itertools
import sys

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from everstep.workers.contract.data_config import MixturePhase, SizePhase
from everstep.workers.data.batches import batch_of_step, without_batch_of
from everstep.workers.data.timetable import Timetable
from tests.support.data import SOURCE_STRIDE, numbered, numbered_config

STEPS = range(1, 21)
WEIGHTS = st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any).map(tuple)
RAMPS = st.tuples(st.integers(1, 9), st.integers(0, 9), st.integers(0, 12)).map(
    lambda drawn: SizePhase(1, drawn[0] + drawn[1], drawn[0], drawn[2])
)
CHANGES = st.lists(st.tuples(st.integers(2, 20), st.integers(1, 7) | WEIGHTS), max_size=4)
ROW_COUNTS = [7, 1, 12, 3, 30]


def config(weights, size, **fields):
    counts = [rows + 1 for rows in ROW_COUNTS[: len(weights)]]
    return numbered_config(counts, 1, sizes=(size,), mixtures=(MixturePhase(1, weights),), **fields)


def changed(data, step, change):
    if isinstance(change, int):
        return dataclasses.replace(data, sizes=(*data.sizes, SizePhase(step, change)))
    sources = max(data.sources, config(change, data.sizes[0]).sources, key=len)
    return dataclasses.replace(data, sources=sources, mixtures=(*data.mixtures, MixturePhase(step, change)))


def rows_of(data, steps=STEPS):
    batches = numbered(data)
    return [batches.of_step(step).input_ids[:, 0].tolist() for step in steps]


@given(WEIGHTS, RAMPS, CHANGES)
def test_change_leaves_earlier_steps_and_no_source_repeats_or_misses_a_row(weights, size, changes):
    data = config(weights, size)
    made = rows_of(data)
    for step, change in sorted(changes, key=lambda pair: pair[0]):
        data, before = changed(data, step, change), made
        made = rows_of(data)
        assert made[: step - 1] == before[: step - 1]
        if isinstance(change, int):
            assert {len(rows) for rows in made[step - 1 :]} == {change}
        else:
            assert all(change[row // SOURCE_STRIDE] for rows in made[step - 1 :] for row in rows)
    line = np.concatenate(made)
    for source, count in enumerate(ROW_COUNTS[: len(data.sources)]):
        own = (line[line // SOURCE_STRIDE == source] % SOURCE_STRIDE).tolist()
        epochs = [own[start : start + count] for start in range(0, len(own), count)]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)
        assert Timetable(data).taken_until(STEPS[-1])[source] == len(own)


@given(WEIGHTS, st.integers(1, 10**9))
def test_each_source_stays_within_two_rows_of_its_share(weights, step):
    taken = Timetable(config(weights, SizePhase(1, 3))).taken_until(step)
    assert all(abs(rows - 3 * step * weight / sum(weights)) <= 2 for rows, weight in zip(taken, weights, strict=True))


@given(RAMPS, st.integers(1, 200))
def test_ramp_rises_evenly_and_the_run_ends_with_its_last_row(size, rows):
    rise = [size.ramp_start + (size.rows - size.ramp_start) * k // size.ramp_steps for k in range(size.ramp_steps)]
    expected = rise + [size.rows] * 200
    timetable = Timetable(config((1,), size, row_limit=rows))
    assert [timetable.size_of_step(step) for step in STEPS] == expected[: len(STEPS)]
    steps = timetable.steps_for(rows)
    assert sum(expected[: steps - 1]) < rows <= sum(expected[:steps])
    draws = itertools.chain.from_iterable(timetable.draws(step) for step in range(1, steps + 2))
    assert [draw.number for draw in draws] == list(range(rows))


@given(WEIGHTS, RAMPS, st.integers(2, 9), WEIGHTS, st.lists(st.integers(0, 5), max_size=3))
def test_skip_gives_a_step_exactly_a_later_batch(weights, size, step, change, later):
    data = plain = changed(config(weights, size), step, change)
    for distance in later:
        data = without_batch_of(data, step + distance)
    assert rows_of(data) == rows_of(plain, [batch_of_step(data, step) for step in STEPS])


def test_late_step_takes_no_more_calls_than_an_early_one():
    def calls(step):
        timetable, count = Timetable(config((3, 1, 2, 5), SizePhase(1, 64, 64, 10**7))), itertools.count()
        sys.setprofile(lambda *_: next(count))
        try:
            timetable.draws(step)
        finally:
            sys.setprofile(None)
        return next(count)

    assert calls(10**6) < 1.2 * calls(2)


@given(WEIGHTS, RAMPS, st.lists(st.none() | st.sampled_from([0.1, 0.5, 1, 2.5]), min_size=5, max_size=5))
def test_each_source_keeps_its_turns_until_it_has_given_exactly_its_cap(weights, size, caps):
    caps = tuple(caps[: len(weights)])
    most = [sys.maxsize if cap is None else int(cap * rows) for cap, rows in zip(caps, ROW_COUNTS, strict=False)]
    data = dataclasses.replace(config(weights, size), mixtures=(MixturePhase(1, weights, max_epochs=caps),))
    drawn = [draw for step in STEPS for draw in Timetable(data).draws(step)]
    taken, turns, before = [0] * len(weights), iter(()), None
    for draw in drawn:
        left = tuple(weight * (count < cap) for weight, count, cap in zip(weights, taken, most, strict=True))
        if not any(left):
            break
        if left != before:
            turns, before = iter(Timetable(config(left, SizePhase(1, len(drawn)))).draws(1)), left
        source = next(turns).source
        assert (draw.source, draw.number) == (source, taken[source])
        taken[source] += 1
    assert (Timetable(data).runs_out_after(1, STEPS[-1]) is None) == (sum(taken) == len(drawn))
