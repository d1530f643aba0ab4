"""A cluster that carries out the scheduler's grants as the service does: late, and checking each of them."""

import dataclasses
from collections import Counter
from dataclasses import dataclass

from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import cpu_node
from everstep.service.planner.search import plan
from everstep.service.scheduler.allocation import Claim, allocate, devices_of
from everstep.service.scheduler.claims import Shares, aged_usage
from everstep.workers.contract.config import Precision
from tests.support.specs import architecture

SHAPE = architecture()
PASS_SECONDS = 60


def cluster(*counts):
    return [cpu_node(name, "", count, 1 << 34) for name, count in zip("abcdefgh", counts, strict=False)]


def demand(least, most="least", **fields):
    return Demand(SHAPE, 32, 64, Precision.FP32, least, least if most == "least" else most, **fields)


@dataclass
class Job:
    claim: Claim
    work: float  # passes of training
    delay: int  # passes that it takes to finish a step, or to save
    held: frozenset = frozenset()
    busy_for: int = 0
    starts: int = 0  # of its trainers
    grant: object = None


class World:
    def __init__(self, nodes, quotas=(), delay=2):
        self.nodes, self.quotas, self.delay = list(nodes), dict(quotas), delay
        self.jobs, self.usage, self.foreign, self.now = {}, {}, frozenset(), 0
        self.started, self.yields, self.finished = [], [], []

    def submit(self, job_id, wanted, work=float("inf"), delay=None, **fields):
        self.now += 1
        claim = Claim(job_id, wanted, is_saved=True, queued_at=self.now, **fields)
        self.jobs[job_id] = Job(claim, work, self.delay if delay is None else delay)
        return self

    def start(self, *arguments, **fields):
        return self.submit(*arguments, **fields).settle()

    def finish(self, job_id):
        del self.jobs[job_id]
        self.finished.append(job_id)
        return self

    def suspend(self, job_id):
        self.jobs[job_id].work = None
        self._change(self.jobs[job_id], is_leaving=True)
        return self

    def sizes(self):
        return {job_id: len(job.claim.in_use) for job_id, job in self.jobs.items()}

    def shortage(self, job_id):
        return self.jobs[job_id].grant.shortage

    def state(self):
        return [(job.claim, job.held, job.busy_for, job.grant) for job in self.jobs.values()]

    def settle(self, passes=80):
        for _ in range(passes):
            before = self.state()
            if self.step().state() == before:
                return self
        raise AssertionError(f"the grants still change after {passes} passes")

    def step(self):
        self.now += PASS_SECONDS
        present = devices_of(self.nodes)
        for job in self.jobs.values():
            job.held &= present
        holdings = {job_id: job.held for job_id, job in self.jobs.items()} | {"foreign": self.foreign}
        claims = [job.claim for job in self.jobs.values()]
        grants = allocate(claims, self.nodes, holdings, Shares(self.quotas, self.usage), self.now)
        self._check(grants)
        self.usage = aged_usage(self.usage, self._by_owner(lambda job: len(job.held)), PASS_SECONDS)
        for job_id, job in list(self.jobs.items()):
            job.grant = grants[job_id]
            self._drive(job, job.grant)
        return self

    def _by_owner(self, count):
        totals = Counter()
        for job in self.jobs.values():
            totals[job.claim.owner] += count(job)
        return totals

    def _check(self, grants):
        for job_id, job in self.jobs.items():
            grant, wanted = grants[job_id], job.claim.demand
            others = [other.held | grants[key].devices for key, other in self.jobs.items() if key != job_id]
            assert grant.devices.isdisjoint(frozenset().union(*others)), "a device is given twice"
            assert grant.devices & self.foreign <= job.held
            assert devices_of(grant.nodes).isdisjoint(devices_of(grant.spares))
            if grant.must_yield or job.claim.is_leaving:
                assert grant.devices == job.held
            elif grant.shortage:
                assert grant.devices <= job.held, "it starts whole or not at all"
            else:
                chosen = plan(wanted, grant.nodes)
                assert devices_of(chosen.nodes) == devices_of(grant.nodes), "the controller plans otherwise"
                assert all(len(node.devices) % chosen.layout.tp == 0 for node in grant.nodes), "a TP group is split"
        before = self._by_owner(lambda job: len(job.held))
        after = self._by_owner(lambda job: max(len(job.held), len(grants[job.claim.job_id].devices)))
        for owner, quota in self.quotas.items():
            assert after[owner] <= max(quota, before[owner]), "a quota is passed"

    def _drive(self, job, grant):
        self._change(job, standing=grant.standing)
        claim, granted = job.claim, frozenset() if grant.shortage else devices_of(grant.nodes)
        job.held = grant.devices | claim.in_use
        if grant.must_yield and not claim.is_leaving:
            self.yields.append((claim.job_id, grant.must_yield))
            self._change(job, is_leaving=True)
        elif claim.started_at is None:
            if granted:
                self.started.append(claim.job_id)
                self._change(job, started_at=self.now)
                self._restart(job, granted)
        elif not claim.is_leaving and granted == claim.in_use:
            job.busy_for, job.work = 0, job.work - bool(granted)
            if job.work <= 0:
                self.finish(claim.job_id)
        elif job.busy_for < job.delay:
            job.busy_for += 1
        elif job.work is None:
            del self.jobs[claim.job_id]
        elif claim.is_leaving:
            self._restart(job, frozenset())
            self._change(job, is_leaving=False, started_at=None)
        else:
            self._restart(job, granted)

    def _restart(self, job, devices):
        job.busy_for, job.starts = 0, job.starts + bool(devices)
        self._change(job, in_use=devices, is_saved=not devices)

    def _change(self, job, **fields):
        job.claim = dataclasses.replace(job.claim, **fields)
