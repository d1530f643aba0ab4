"""What a job says of itself must be so: why it waits, each change of its state, and what became of an act."""

import collections
import json
import re

from everstep.service.domain.events import ROLLED_BACK, STARTS, UPDATED, EntryKind
from everstep.service.domain.job_state import JobState
from everstep.service.planner.search import plan_within
from everstep.service.scheduler.restrictions import usable
from tests.support.state_events import EVENTS_OF_STATE, names_its_cause

WRONG_REASON = "the stated reason for a wait is not the scheduler's"
UNTOLD = "a change of state has no event"
REFUSAL_CHANGED = "a refused act has changed the run"


class Truths:
    def __init__(self, world):
        self._world, self._require = world, world.invariants.require
        self._states = {}  # the last that each job has reported
        self._told = collections.defaultdict(set)  # the kinds of each job's events, since its state last changed
        self._generations = collections.defaultdict(set)  # whose start has been told
        self._missed, self._stored = set(), set()  # amendments, by their keys
        self._refused = set()  # the ids of acts

    def decided(self, claims, nodes, grants):
        """Each reason is judged by what the cluster is, and without the scheduler."""
        restrictions = self._world.service.restrictions
        closed = {one.node_id for one in restrictions} & {node.id for node in nodes}
        for claim in (claim for claim in claims if grants[claim.job_id].shortage):
            reason = grants[claim.job_id].shortage
            if not plan_within(claim.demand, nodes):
                holds = "never fit" in reason
            elif not plan_within(claim.demand, usable(nodes, restrictions)):
                holds = "closed to jobs" in reason and set(re.findall(r"node-\d+", reason)) == closed
            else:
                holds = "other jobs" in reason and len(claims) > 1
            self._require(holds, WRONG_REASON, reason)

    def event(self, job, event):
        kind = event["kind"]
        self._told[job.id].add(kind)
        if any(kind in kinds for kinds in EVENTS_OF_STATE.values()):
            self._require(names_its_cause(event), UNTOLD, f"{kind} names no cause")
        if kind in STARTS:
            self._generations[job.id].add(event["generation"])
        elif kind == "suspended":
            self._require(event.get("because") in ("user", "service"), UNTOLD, f"nobody suspended it: {event}")
        elif kind == "refused":
            self._refused.add(event["act"])
        elif kind in (UPDATED, ROLLED_BACK):
            self._require(event.get("act") not in self._refused, REFUSAL_CHANGED, event["message"])

    def reported(self, job, report, directives):
        status, told = report.status, self._told[job.id]
        if status.state is JobState.QUEUED and directives.shortage and "output folder" not in status.reason:
            self._require(status.reason == directives.shortage, WRONG_REASON, status.reason)
        if status.state is not self._states.get(job.id, JobState.QUEUED) and status.state is not JobState.STARTING:
            wanted = EVENTS_OF_STATE[status.state] | ({"waiting"} if status.state is JobState.SUSPENDED else set())
            self._require(told & wanted, UNTOLD, f"it is {status.state} after {sorted(told)}")
            told -= wanted
        stepping = {entry.record["generation"] for entry in report.entries if entry.kind is EntryKind.STEP}
        if status.state is JobState.RUNNING and status.generation in stepping:
            is_told = status.generation in self._generations[job.id]
            self._require(is_told, UNTOLD, f"generation {status.generation} trains")
        self._states[job.id] = status.state
        if report.missed and job.amendment and report.missed == job.amendment.key:
            self._missed.add(report.missed)
            self._check_missed()

    def offered(self, job, amendment):
        self._missed.discard(amendment.key)

    def written(self, key, content):
        if key.endswith("/run.json") and (operation := json.loads(content).get("operation")):
            self._stored.add((operation["id"], operation["first_step"]))
            self._require(operation["id"] not in self._refused, REFUSAL_CHANGED, operation)
            self._check_missed()

    def _check_missed(self):
        """The service takes an amendment that is reported as missed for one that has left no trace."""
        self._require(self._missed.isdisjoint(self._stored), REFUSAL_CHANGED, self._missed & self._stored)
