import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.service.health.pace import WINDOWS, PaceLog
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import Pace
from everstep.workers.contract.schedules import stage_layers
from tests.support.specs import architecture

SHAPE = architecture(num_hidden_layers=8, hidden_size=1024, intermediate_size=4096)
layouts = st.builds(Layout, dp=st.integers(1, 4), tp=st.integers(1, 2), pp=st.integers(1, 3))


class Job:
    def __init__(self, layout, rows=24, on_gpu=False, shape=SHAPE):
        self.log, self.paces = PaceLog(shape, layout, rows, on_gpu), [Pace()] * layout.devices
        places = map(layout.coordinates, range(layout.devices))
        self.usual = [
            len(layout.replica_rows(rows, at.dp)) * len(stage_layers(shape, layout.pp)[at.pp]) / 10 for at in places
        ]

    def train(self, windows, factors=None, waiting_seconds=1):
        computed = [seconds * (factors or {}).get(rank, 1) for rank, seconds in enumerate(self.usual)]
        for _ in range(3 * windows):
            self.paces = [
                Pace(pace.steps + 1, pace.seconds + max(computed) + waiting_seconds, pace.compute_seconds + seconds)
                for pace, seconds in zip(self.paces, computed, strict=True)
            ]
            self.log.note(self.paces)
        return self.log.stragglers()


@given(layouts.filter(lambda layout: layout.devices > 1), st.data())
def test_one_slow_rank_is_named_on_any_layout_but_only_after_many_steps(layout, data):
    job, rank = Job(layout), data.draw(st.integers(0, layout.devices - 1))
    assert not job.train(WINDOWS - 1, {rank: 4})
    assert list(job.train(1, {rank: 4})) == [rank]
    assert (job.train(WINDOWS - 1), job.log.keeps_up(rank)) == ({}, False)
    assert (job.train(1), job.log.keeps_up(rank)) == ({}, True)


@given(layouts, st.integers(4, 9), st.booleans(), st.floats(0.1, 10))
def test_more_rows_more_layers_or_all_ranks_slowing_together_is_no_straggling(layout, rows, on_gpu, factor):
    job = Job(layout, rows, on_gpu)
    assert not job.train(WINDOWS)
    assert not job.train(WINDOWS, dict.fromkeys(range(layout.devices), factor))


def test_first_and_last_stage_are_allowed_the_time_of_a_large_vocabulary():
    job = Job(Layout(pp=4), shape=architecture(num_hidden_layers=4, vocab_size=50_000))
    assert not job.train(WINDOWS, {0: 5, 3: 20})


def test_gpus_are_held_closer_together_than_cores_and_a_lag_that_hides_in_waiting_is_left_alone():
    assert not Job(Layout(dp=4)).train(WINDOWS, {2: 1.4})
    (lag,) = Job(Layout(dp=4), on_gpu=True).train(WINDOWS, {2: 1.4}, waiting_seconds=0).values()
    assert lag.slowdown == pytest.approx(1.4)
    assert not Job(Layout(dp=4)).train(WINDOWS, {2: 3}, waiting_seconds=1000)


def test_rank_that_is_slow_now_and_then_is_not_named():
    job = Job(Layout(dp=2))
    assert not any(job.train(WINDOWS - 1, {1: 9}) or job.train(1) for _ in range(5))


def test_crawl_is_told_once_and_then_the_new_pace_counts():
    job = Job(Layout(dp=2))
    job.train(2)
    job.train(2, waiting_seconds=100)
    assert not job.log.take_crawl()
    job.train(1, waiting_seconds=100)
    assert job.log.take_crawl()
    job.train(10, waiting_seconds=100)
    assert not job.log.take_crawl()


@pytest.mark.parametrize(("load", "slow"), [(2.0, []), (1.0, [1]), (0.5, [1])])
def test_rank_whose_rows_are_longer_may_take_longer(load, slow):
    log = PaceLog(SHAPE, Layout(dp=3), 3, on_gpu=True)
    for steps in range(1, 3 * WINDOWS + 1):
        usual = Pace(steps, 2.0 * steps, 1.0 * steps, 1.0 * steps)
        log.note([usual, Pace(steps, 2.0 * steps, 2.0 * steps, load * steps), usual])
    assert list(log.stragglers()) == slow
