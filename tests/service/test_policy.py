from hypothesis import given
from hypothesis import strategies as st

from everstep.service.domain.events import Cause
from everstep.service.health.diagnosis import Diagnosis
from everstep.service.recovery.policy import MAX_FAULTS_WITHOUT_PROGRESS, Fail, Restart, decide, may_be_same_bug

faults = st.builds(Diagnosis, st.sampled_from(Cause), st.just("it broke"), step=st.integers(1, 3))


@given(faults)
def test_first_fault_after_progress_always_restarts_at_once(fault):
    assert decide([fault]) == Restart(0, with_less_memory=fault.cause is Cause.OUT_OF_MEMORY)


@given(st.lists(faults, min_size=MAX_FAULTS_WITHOUT_PROGRESS, max_size=MAX_FAULTS_WITHOUT_PROGRESS))
def test_faults_without_progress_back_off_and_then_fail(streak):
    decisions = [decide(streak[:count]) for count in range(1, len(streak) + 1)]
    delays = [decision.delay_seconds for decision in decisions if isinstance(decision, Restart)]
    assert delays == sorted(delays)
    assert "it broke" in decisions[-1].reason


def test_crashes_wait_longer_each_time():
    crash = Diagnosis(Cause.CRASH, "rank 0 was ended by SIGSEGV")
    assert [decide([crash] * count).delay_seconds for count in range(1, 8)] == [0, 0, 0, 1, 2, 4, 8]


def test_exception_fails_the_job_only_at_the_same_step_and_with_the_first_traceback():
    def raised(step, traceback):
        return Diagnosis(Cause.USER_ERROR, "rank 0 raised KeyError", step=step, evidence={"traceback": traceback})

    assert isinstance(decide([raised(3, "first"), raised(4, "second")]), Restart)
    assert decide([raised(3, "first"), raised(3, "second")]) == Fail("rank 0 raised KeyError, twice at step 3.\nfirst")


@given(st.lists(st.booleans(), min_size=1, max_size=MAX_FAULTS_WITHOUT_PROGRESS - 1), st.booleans())
def test_only_a_nan_that_repeats_in_two_generations_follows_the_spec(repeats, skips):
    streak = [Diagnosis(Cause.NON_FINITE, "NaN", step=6, evidence={"repeats": again}) for again in repeats]
    decision, is_the_batch = decide(streak, skips), repeats[-1] and any(repeats[:-1])
    assert isinstance(decision, Fail) == (is_the_batch and not skips)
    assert isinstance(decision, Fail) or decision.without_the_batch == is_the_batch


def test_skipping_does_not_go_on_for_ever():
    streak = [Diagnosis(Cause.NON_FINITE, "NaN", step=6)] * MAX_FAULTS_WITHOUT_PROGRESS
    assert isinstance(decide(streak, skips_non_finite=True), Fail)


def test_only_a_fault_of_the_same_kind_counts_against_code_that_has_run_for_long():
    def fault(cause, **evidence):
        return Diagnosis(Cause(cause), "", evidence=evidence)

    assert may_be_same_bug(fault("user_error", error="KeyError: 17"), fault("user_error", error="KeyError: 18"))
    assert not may_be_same_bug(fault("user_error", error="KeyError: 1"), fault("user_error", error="OSError: 1"))
    again = [fault("crash", exit_status=-11), fault("hang"), fault("crash", exit_status=-9), fault("node_lost")]
    assert [may_be_same_bug(one, one) for one in again] == [True, True, False, False]
