"""Keeps account of the devices that each user has had."""

import collections
import time
from collections.abc import Mapping, Sequence

from everstep.service.scheduler.allocation import Devices
from everstep.service.scheduler.claims import Shares, aged_usage
from everstep.service.store.store import Job, Store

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
