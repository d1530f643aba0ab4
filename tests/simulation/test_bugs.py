"""The schedules catch bugs: those planted here in turn, and the real ones that they have found."""

import dataclasses
import math

import pytest

from everstep.service.controller import device_health
from everstep.service.controller.amender import Amender
from everstep.service.controller.committer import CheckpointCommitter
from everstep.service.controller.controller import Controller
from everstep.service.controller.fault_handler import FaultHandler
from everstep.service.controller.final_save import FinalSave
from everstep.service.controller.fleet import Fleet
from everstep.service.controller.journal import Journal
from everstep.service.controller.output_watch import WatchedGenerations
from everstep.service.controller.placement import Placement
from everstep.service.controller.source_selector import SourceSelector
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.service.domain.events import Cause
from everstep.service.domain.job_state import Because
from everstep.service.health import diagnosis, quarantine
from everstep.service.scheduler import reasons
from everstep.service.scheduler.allocation import devices_of
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import remove_files
from tests.simulation import invariants, truths
from tests.simulation.invariants import ViolationError
from tests.simulation.schedules import run_schedule
from tests.simulation.test_schedules import SCHEDULES


def before(patch, owner, name, action):
    method = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments, **named: (action(*arguments), method(*arguments, **named))[1])


def prune_before_the_commit(patch):
    def prune(committer, *_):
        for checkpoint in committer._committed:
            remove_files(CheckpointFiles(committer._output, checkpoint).paths())

    before(patch, CheckpointCommitter, "_commit", prune)


def ignore_a_later_claim(patch):
    patch.setattr(WatchedGenerations, "check_current", lambda _: None)


def resume_a_snapshot_that_was_set_aside(patch):
    patch.setattr(SourceSelector, "_is_usable", lambda self, snapshot: snapshot not in self._damaged_snapshots)


def trust_the_steps_before_a_mismatch(patch):
    patch.setattr(SourceSelector, "distrust_unverified", lambda _: None)


def blame_the_first_rank_that_exits(patch):
    find = diagnosis._find_crash
    patch.setattr(diagnosis, "_find_crash", lambda signals: find(dataclasses.replace(signals, errors=())))


def count_every_crash_against_the_device(patch):
    patch.setattr(quarantine, "may_be_hardware", lambda fault: fault.rank is not None)


def count_no_hang_against_the_device(patch):
    judge = quarantine.may_be_hardware
    patch.setattr(quarantine, "may_be_hardware", lambda fault: judge(fault) and fault.cause is not Cause.HANG)


def count_only_strikes_in_a_row(patch):
    def judge(strikes):
        return len({strike.location for strike in strikes[-3:]}) == 1 and quarantine.deserves_quarantine(strikes)

    patch.setattr(device_health, "deserves_quarantine", judge)


def keep_a_suspect_at_its_rank(patch):
    patch.setattr(device_health, "with_suspects_moved", lambda plan, _: plan)


def trust_a_users_code_as_the_trainer(patch):
    patch.setattr(StatusRecorder, "runs_user_code", False)


def give_devices_back_while_they_train(patch):
    before(patch, Placement, "follow", lambda placement, *_: placement.keep_only(None))


def log_a_step_for_each_node_that_reports_it(patch):
    before(patch, StatusRecorder, "step", lambda recorder, *_: setattr(recorder, "_last_logged", (0, 0)))


def never_try_a_failed_save_again(patch):
    patch.setattr(FinalSave, "_retry_later", lambda save, _: setattr(save, "_retry_at", math.inf))


def trust_a_device_that_fails_its_test(patch):
    before(patch, FaultHandler, "handle", lambda handler, *_: setattr(handler, "trained_on", frozenset()))


def keep_the_first_reason_for_a_wait(patch):
    patch.setattr(StatusRecorder, "status_given", lambda recorder, _: recorder.status)


def blame_the_cluster_for_a_drain(patch):
    patch.setattr(reasons, "does_not_fit", lambda *_: "It can never fit this cluster.")


def move_without_a_word(patch):
    patch.setattr(StatusRecorder, "_why_it_starts", lambda *_: (Because.FAULT, ""))


def store_an_update_that_came_too_late(patch):
    def store(amender, amendment):
        amender._run.change(amendment.record, lambda: None)

    before(patch, Amender, "_miss", store)


PLANTED = [
    (keep_the_first_reason_for_a_wait, truths.WRONG_REASON),
    (blame_the_cluster_for_a_drain, truths.WRONG_REASON),
    (move_without_a_word, truths.UNTOLD),
    (store_an_update_that_came_too_late, truths.REFUSAL_CHANGED),
    (trust_a_device_that_fails_its_test, invariants.SET_ASIDE_RESUMED),
    (prune_before_the_commit, invariants.CHECKPOINT_LOST),
    (ignore_a_later_claim, invariants.TWO_WRITERS),
    (resume_a_snapshot_that_was_set_aside, invariants.SET_ASIDE_RESUMED),
    (trust_the_steps_before_a_mismatch, invariants.SET_ASIDE_RESUMED),
    (blame_the_first_rank_that_exits, invariants.VICTIM_BLAMED),
    (count_every_crash_against_the_device, invariants.HEALTHY_QUARANTINED),
    (count_no_hang_against_the_device, invariants.KEEPS_FAILING),
    (count_only_strikes_in_a_row, invariants.KEEPS_FAILING),
    (keep_a_suspect_at_its_rank, invariants.KEEPS_FAILING),
    (trust_a_users_code_as_the_trainer, invariants.HEALTHY_QUARANTINED),
    (give_devices_back_while_they_train, invariants.HELD_TWICE),
    (log_a_step_for_each_node_that_reports_it, invariants.MISCOUNTED),
    (never_try_a_failed_save_again, invariants.UNFINISHED),
]


def broken_invariant(seed):
    try:
        run_schedule(seed)
    except ViolationError as violation:
        return violation.invariant
    return None


@pytest.mark.slow
@pytest.mark.parametrize(("plant", "invariant"), PLANTED, ids=[plant.__name__ for plant, _ in PLANTED])
def test_planted_bug_is_caught(monkeypatch, plant, invariant):
    plant(monkeypatch)
    seed = next((seed for seed in range(SCHEDULES) if broken_invariant(seed) == invariant), None)
    assert seed is not None
    monkeypatch.undo()
    assert broken_invariant(seed) is None


def commit_files_that_a_lost_controller_removed(patch):
    patch.setattr(CheckpointCommitter, "_check_files", lambda *_: None)


def count_a_repeated_part_twice(patch):
    def keep_earlier_copy(committer, part):
        if part.index.name in (parts := committer._parts.get(part.checkpoint, {})):
            parts[f"copy {len(parts)}"] = part

    before(patch, CheckpointCommitter, "add_part", keep_earlier_copy)


def release_the_devices_of_a_lost_controllers_trainers(patch):
    before(patch, Controller, "__init__", lambda _, settings, *__: vars(settings).update(inherited_devices=frozenset()))


def release_a_new_spare_on_which_a_lost_controllers_trainers_run(patch):
    def forget_spares(_, settings, directives, *__):
        vars(settings)["inherited_devices"] -= devices_of(directives.spares)

    before(patch, Controller, "__init__", forget_spares)


def take_any_claim_for_its_own_while_it_claims(patch):
    claim, check, claiming = WatchedGenerations.claim, WatchedGenerations.check_current, set()

    def claim_unguarded(generations, step):
        claiming.add(generations)
        try:
            return claim(generations, step)
        finally:
            claiming.discard(generations)

    patch.setattr(WatchedGenerations, "claim", claim_unguarded)
    patch.setattr(WatchedGenerations, "check_current", lambda self: self in claiming or check(self))


def remove_files_that_a_replaced_controller_is_committing(patch):
    add = CheckpointCommitter.add_failure
    patch.setattr(CheckpointCommitter, "add_failure", lambda committer, failure, **_: add(committer, failure))


def log_steps_in_the_order_that_agents_answer(patch):
    before(patch, Fleet, "listen", lambda fleet, _: vars(fleet).update(_adopted=set(), _is_catching_up=False))


def launch_before_the_steps_are_written(patch):
    patch.setattr(Journal, "flush_steps", lambda _: None)


def take_a_checkpoint_that_a_predecessor_pruned_for_damaged(patch):
    patch.setattr(CheckpointCommitter, "_give_up", CheckpointCommitter.mark_damaged)


FOUND = [
    (66902, take_a_checkpoint_that_a_predecessor_pruned_for_damaged, invariants.UNFINISHED),
    (44912, launch_before_the_steps_are_written, invariants.MISCOUNTED),
    (39213, release_a_new_spare_on_which_a_lost_controllers_trainers_run, invariants.HELD_TWICE),
    (13419, remove_files_that_a_replaced_controller_is_committing, invariants.INCOMPLETE),
    (63924, take_any_claim_for_its_own_while_it_claims, invariants.TWO_WRITERS),
    (36979, commit_files_that_a_lost_controller_removed, invariants.INCOMPLETE),
    (295, count_a_repeated_part_twice, invariants.INCOMPLETE),
    (2333, release_the_devices_of_a_lost_controllers_trainers, invariants.HELD_TWICE),
]


@pytest.mark.parametrize(("seed", "undo_fix", "invariant"), FOUND, ids=[undo.__name__ for _, undo, _ in FOUND])
def test_seed_that_found_a_bug_passes_and_fails_without_the_fix(monkeypatch, seed, undo_fix, invariant):
    """A change to how schedules are drawn changes what a seed means. This test then needs a new seed."""
    run_schedule(seed)
    undo_fix(monkeypatch)
    assert broken_invariant(seed) == invariant


def test_successor_that_logs_steps_in_the_order_that_agents_answer_is_caught(monkeypatch):
    launch_before_the_steps_are_written(monkeypatch)  # which leaves this seed's successor steps to log
    run_schedule(44236)
    log_steps_in_the_order_that_agents_answer(monkeypatch)
    assert broken_invariant(44236) == invariants.MISCOUNTED
