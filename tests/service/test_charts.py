"""Thinned curves, against the steps that they stand for."""

import itertools
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from everstep.service.domain.events import Entry, EntryKind
from everstep.service.store.database import open_database
from everstep.service.store.store import Store
from tests.support.specs import tiny_spec


@pytest.fixture(scope="module")
def new_job(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("charts"), itertools.count()
    store = Store(open_database(f"sqlite:///{folder}/everstep.db"))
    return lambda: (store, store.add_job(tiny_spec(folder, output=f"out{next(numbers)}"), None))


@settings(max_examples=60)
@given(
    start=st.integers(1, 300),
    stretches=st.lists(st.tuples(st.integers(0, 20), st.integers(1, 150)), min_size=1, max_size=5),
    window=st.tuples(st.none() | st.integers(1, 700), st.none() | st.integers(1, 700)),
    most=st.integers(4, 60),
    rng=st.randoms(use_true_random=True),
)
def test_points_cover_each_step_once_with_its_last_record(new_job, start, stretches, window, most, rng):
    (store, job), losses, step = new_job(), {}, start
    for back, count in stretches:  # as after a fault, some steps are made again
        step = max(start, step - back)
        made = {number: rng.random() for number in range(step, step + count)}
        store.update(job, entries=[Entry(0, EntryKind.STEP, {"step": n, "loss": loss}) for n, loss in made.items()])
        losses, step = losses | made, step + count
    points, covered = store.chart(job, *window, most), []
    assert len(points) <= most
    for point in points:
        steps = range(point["step"] - point["steps"] + 1, point["step"] + 1)
        values = [losses[number] for number in steps]
        assert point["curves"] == {"loss": pytest.approx([min(values), statistics.mean(values), max(values)])}
        covered += steps
    wanted = {number for number in losses if (window[0] or 0) <= number <= (window[1] or number)}
    assert covered == sorted(set(covered))
    assert wanted <= set(covered)
    assert len(points) == len(wanted) or (len(wanted) > most and len(points) >= most / 4)


def test_job_with_no_step_has_no_point(new_job):
    store, job = new_job()
    assert store.chart(job, None, None, 10) == []
