"""Drives Ray toward what the database holds."""

import collections
import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from everstep.service.cluster import actors
from everstep.service.cluster.gpu_watchers import GpuWatchers
from everstep.service.cluster.nodes import NodeList, own_host, start_watcher_on
from everstep.service.cluster.ray_private import draining_nodes
from everstep.service.cluster.reservations import Autoscaler, OtherWork, Reservations
from everstep.service.domain.job_state import DesiredState, JobState
from everstep.service.leader.follow_ups import FollowUps
from everstep.service.leader.idle_gpus import IdleGpus
from everstep.service.leader.job_driver import JobDriver
from everstep.service.leader.retests import Retests
from everstep.service.operations.drills import carry_out_drills
from everstep.service.operations.jobs import Jobs
from everstep.service.planner.hardware import Node
from everstep.service.scheduler.allocation import Claim, Devices, allocate
from everstep.service.scheduler.autoscaling import wanted_devices
from everstep.service.scheduler.claims import Shares, aged_usage
from everstep.service.scheduler.closures import UNCHECKED
from everstep.service.scheduler.restrictions import Bar, Restriction, barred
from everstep.service.store.cluster_records import ClusterView, Holding
from everstep.service.store.database import OUTAGES
from everstep.service.store.store import Job, Store
from everstep.service.store.transactions import DeposedError

_log = logging.getLogger(__name__)
_BUSY_PASS_SECONDS = 0.2
_CALM_PASS_SECONDS = 1.0  # requests and events start a pass at once
_LONGEST_PASS_SECONDS = 3.0
_SWEEP_SECONDS = 10


class Reconciler:
    def __init__(self, jobs: Jobs, node_list: NodeList, detached: bool) -> None:
        """With `detached`, jobs go on when this process dies."""
        self._jobs = jobs
        self._store = jobs.store
        self._node_list = node_list
        self._detached = detached
        self._drivers: dict[str, JobDriver] = {}
        self._other_work = OtherWork()
        self._ledger = ShareLedger(jobs.store)
        self._watchers = GpuWatchers(own_host, start_watcher_on)
        self._idle_gpus = IdleGpus(jobs.store, self._watchers)
        self._retests = Retests(jobs.store, jobs.changed.set)
        self._follow_ups = FollowUps(jobs)
        self._autoscaler = Autoscaler(inherits_request=detached)
        self._published: ClusterView | None = None
        self._swept_at = 0.0
        self._pause_seconds = _BUSY_PASS_SECONDS
        self._stopping = False
        self._lacks_database = False
        self.moved_at = time.monotonic()  # it stands still only while Ray does not answer
        self.has_seen_cluster = threading.Event()
        self._thread = threading.Thread(target=self._run, name="reconciler", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """After one more pass, which frees what the jobs that just ended had held."""
        self._stopping = True
        self._jobs.changed.set()
        self._thread.join(timeout=10)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._jobs.changed.clear()
            is_last = self._stopping
            try:
                self._reconcile()
                self._lacks_database = False
            except DeposedError:
                break
            except OUTAGES as error:
                if not self._lacks_database:
                    _log.warning(
                        "The database does not answer, and jobs go on as they are: %s", str(error).split("\n")[0]
                    )
                self._lacks_database, self._pause_seconds = True, _CALM_PASS_SECONDS
            except Exception:
                _log.exception("A pass of the reconciler failed, and will be repeated.")
            self._jobs.changed.wait(0 if self._stopping else self._pause_seconds)
        for driver in self._drivers.values():
            driver.close()
        self._follow_ups.close()
        self._watchers.close()

    def _reconcile(self) -> None:
        nodes, preempted, reservations = self._node_list.refresh(), draining_nodes(), Reservations(self._detached)
        if self._node_list.head_id in preempted:  # every node goes with the head, so all jobs save
            preempted = [node.id for node in nodes]
        self.moved_at = time.monotonic()
        self._store.confirm_lead()
        active = self._store.active_jobs()
        self._pause_seconds = _seconds_until_news(active)
        self._remove_orphans(reservations, {job.id for job in active})
        reservations.free_idle_gpus()  # any that a process did not live to free
        self._publish(nodes, preempted, reservations)
        self._ledger.note(active, reservations.holdings)
        self._idle_gpus.check(nodes, active)
        self._retests.advance(nodes, reservations.holdings)
        self._follow_ups.advance()
        self._keep_drivers(active)
        if active:
            carry_out_drills(self._store, actors.inject)
            self._drive(active, nodes, frozenset(preempted), reservations)
            self._publish(nodes, preempted, reservations)
        else:
            self._autoscaler.ask_for([])

    def _drive(
        self, active: Sequence[Job], nodes: list[Node], preempted: frozenset[str], reservations: Reservations
    ) -> None:
        claims = {job.id: claim for job in active if (claim := self._claim(job))}
        unclaimed = [job for job in active if job.id not in claims]
        shares = self._ledger.shares(unclaimed, reservations.holdings)
        restrictions = [*self._store.cluster.restrictions(), *(Restriction(Bar.PREEMPTED, node) for node in preempted)]
        grants = {}
        if claims:
            others = self._other_work.devices(nodes, reservations)
            holdings = {job_id: devices - others for job_id, devices in reservations.holdings.items()}
            holdings |= {"other Ray work": others, UNCHECKED: self._watchers.unread}
            grants = allocate(list(claims.values()), nodes, holdings, shares, time.time(), restrictions)
        by_id = {node.id: node for node in nodes}
        for job in (job for job in active if job.id in claims):
            self._store.confirm_lead()
            with _failing_alone(job):
                self._drivers[job.id].drive(job, claims[job.id], grants[job.id], reservations, by_id, preempted)
            self.moved_at = time.monotonic()
        early = (claim for job in unclaimed if (claim := self._drivers[job.id].claim_on_empty_cluster(job)))
        useless = barred(nodes, restrictions, Bar.CORDONED, Bar.DRAINING, Bar.QUARANTINED) - reservations.granted_by_ray
        has_gpus, groups = self._node_list.has_gpus, self._jobs.settings.worker_groups
        wanted = wanted_devices([*claims.values(), *early], nodes, shares, has_gpus, groups, len(useless))
        self._autoscaler.ask_for(wanted)

    def _claim(self, job: Job) -> Claim | None:
        with _failing_alone(job):
            return self._drivers[job.id].claim(job)
        return None

    def _keep_drivers(self, active: Sequence[Job]) -> None:
        unended = {job_id: driver for job_id, driver in self._drivers.items() if not driver.has_ended}
        self._drivers = {
            job.id: unended.pop(job.id) if job.id in unended else JobDriver(self._jobs, job, self._detached)
            for job in active
        }
        for driver in unended.values():
            driver.close()

    def _publish(self, nodes: list[Node], preempted: list[str], reservations: Reservations) -> None:
        shares = collections.defaultdict[tuple[str, str], list[str]](list)
        for job_id, devices in reservations.holdings.items():
            for node_id, device in devices:
                shares[job_id, node_id].append(device)
        holdings = tuple(Holding(*owner, tuple(sorted(devices))) for owner, devices in sorted(shares.items()))
        if (view := ClusterView(tuple(nodes), tuple(sorted(preempted)), holdings)) != self._published:
            self._store.cluster.publish(view)
            self._published = view
        self.has_seen_cluster.set()

    def _remove_orphans(self, reservations: Reservations, active: set[str]) -> None:
        """Only of this database's jobs: others on the cluster may be another service's."""
        names: set[str] = set()
        if time.monotonic() - self._swept_at > _SWEEP_SECONDS:
            names, self._swept_at = actors.all_names(), time.monotonic()
        if owners := {*reservations.holdings, *map(actors.job_of, names)} - active:
            ended = self._store.ended_among(owners)
            actors.end_actors(name for name in names if actors.job_of(name) in ended)
            for job_id in ended:
                reservations.hold(job_id, frozenset(), {})


@contextlib.contextmanager
def _failing_alone(job: Job) -> Iterator[None]:
    try:
        yield
    except (DeposedError, *OUTAGES):
        raise
    except Exception:
        _log.exception("Job %s could not be driven, and will be tried again.", job.id)


def _seconds_until_news(active: Sequence[Job]) -> float:
    if not all(
        job.status.state in (JobState.RUNNING, JobState.QUEUED) and job.wish is DesiredState.RUN for job in active
    ):
        return _BUSY_PASS_SECONDS
    # Long steps leave little to store, and on CPUs each pass takes time from the trainers.
    news_seconds = min((2 * (job.status.step_seconds or 0) for job in active), default=0)
    return min(_LONGEST_PASS_SECONDS, max(_CALM_PASS_SECONDS, news_seconds))


_STORE_SECONDS = 30


class ShareLedger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._usage: Mapping[str, float] | None = None
        self._noted_at = self._stored_at = time.monotonic()

    def note(self, jobs: Sequence[Job], holdings: Mapping[str, Devices]) -> None:
        held = _held_by_owner(jobs, holdings)
        before, now = self._store.cluster.usage() if self._usage is None else self._usage, time.monotonic()
        self._usage, self._noted_at = aged_usage(before, held, now - self._noted_at), now
        if self._usage and now - self._stored_at > _STORE_SECONDS:
            self._store.cluster.store_usage(self._usage)
            self._stored_at = now

    def shares(self, unclaimed: Sequence[Job], holdings: Mapping[str, Devices]) -> Shares:
        """The scheduler does not see the `unclaimed`, so what they hold comes off their owners' quotas."""
        held, users = _held_by_owner(unclaimed, holdings), self._store.accounts.users()
        quotas = {
            user.name: max(0, user.max_devices - held[user.name]) for user in users if user.max_devices is not None
        }
        return Shares(quotas, self._usage or {})


def _held_by_owner(jobs: Sequence[Job], holdings: Mapping[str, Devices]) -> collections.Counter[str]:
    held = collections.Counter[str]()
    for job in jobs:
        held[job.owner] += len(holdings.get(job.id, ()))
    return held
