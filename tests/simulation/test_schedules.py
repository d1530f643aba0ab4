"""Seeded schedules of faults and users' operations, through the real controller, scheduler and recovery policy."""

import collections
import os
import re
import subprocess
import sys
import time

import pytest

from everstep.service.controller.controller import Controller
from everstep.service.controller.states import TRANSITIONS, State
from everstep.service.domain.events import Cause
from everstep.service.recovery.sources import Tier
from tests.simulation.schedules import many_schedules, run_schedule
from tests.support.specs import ROOT

SCHEDULES, MOST_SECONDS = 2000, 180


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_invariant_holds_in_schedules_that_reach_every_cause_source_and_transition(monkeypatch):
    seen, enter = collections.defaultdict(set), Controller._enter

    def note_transition(controller, state):
        seen[controller.state].add(state)
        enter(controller, state)

    monkeypatch.setattr(Controller, "_enter", note_transition)
    with many_schedules():
        began = time.process_time()
        for seed in range(SCHEDULES):
            for event in run_schedule(seed).service.jobs[0].events:
                seen[event["kind"]].add(event.get("cause") or event.get("source"))
    assert time.process_time() - began < MOST_SECONDS
    assert (seen["fault"], seen["recovered"]) == (set(Cause), set(Tier))
    assert {state: seen[state] for state in TRANSITIONS} == TRANSITIONS
    assert all(seen[kind] for kind in ("quarantined", "checkpoint_damaged", "skipped", "unprotected", "resized"))


@pytest.mark.slow
def test_seed_gives_the_same_history_in_another_process_with_other_hashes():
    code = "from tests.simulation.schedules import *; print([run_schedule(seed).history for seed in range(100)])"
    environment = os.environ | {"PYTHONHASHSEED": "1234"}
    other = subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, capture_output=True, check=True)
    assert other.stdout.decode().strip() == str([run_schedule(seed).history for seed in range(100)])


def test_docs_list_each_state_with_its_transitions():
    rows = re.findall(r"^\| `([A-Z_]+)` \|.*\|(.*)\|$", (ROOT / "docs/controller.md").read_text(), re.MULTILINE)
    listed = {State[name]: {State[other] for other in re.findall(r"`(\w+)`", nexts)} for name, nexts in rows}
    assert listed == {state: TRANSITIONS.get(state, set()) - {state} for state in State}
