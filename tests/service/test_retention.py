from hypothesis import given, settings
from hypothesis import strategies as st

from everstep.service.recovery.cadence import RetentionPolicy, steps_to_keep

HOUR = 3600


def test_short_run_keeps_only_the_newest_its_milestones_and_the_last_verified():
    assert steps_to_keep({step: step for step in range(5, 105, 5)}, RetentionPolicy(2, 40), 62) == {40, 60, 80, 95, 100}


@settings(max_examples=15)
@given(st.integers(60, 1800), st.integers(30, 200))
def test_long_run_that_prunes_as_it_goes_has_few_checkpoints_and_one_from_before_last_night(interval, hours):
    stored = {}
    for step in range(1, hours * HOUR // interval):
        stored[step] = step * interval
        stored = {kept: stored[kept] for kept in steps_to_keep(stored, RetentionPolicy(3), step)}
    ages = [step * interval - made for made in stored.values()]
    assert len(ages) <= 3 + 6
    assert any(HOUR <= age <= 2 * HOUR + interval for age in ages)
    assert any(6 * HOUR <= age <= 12 * HOUR + interval for age in ages)
    assert hours < 49 or max(ages) >= 24 * HOUR


def test_run_that_may_roll_a_spike_back_keeps_a_checkpoint_from_before_its_batches():
    assert steps_to_keep(dict.fromkeys([20, 40, 45, 50], 0), RetentionPolicy(1, None, True), 50) == {40, 50}
