"""Takes spares from running jobs and shrinks them, a little at a time."""

import heapq
from collections.abc import Mapping, Sequence

from everstep.service.scheduler.candidates import dearest_first
from everstep.service.scheduler.claims import Claim, Grant, count_of
from everstep.service.scheduler.cluster import Scope
from everstep.service.scheduler.ledger import Ledger
from everstep.service.scheduler.placement import fit, fit_smallest

_PARTS = 10  # a job gives a tenth at a time, so that a small need restarts one job and not many


class Shrinker:
    """Frees devices in `scope`, and the quota of `owner`."""

    def __init__(
        self, ledger: Ledger, owner: str, scope: Scope, donors: Sequence[Claim], floors: Mapping[str, int] | None = None
    ) -> None:
        """A donor that has a floor keeps its spares, and is not asked for more than what it has above that."""
        self._ledger, self._owner, self._scope, self._floors = ledger, owner, scope, floors or {}
        self._donors = [donor for donor in donors if donor.is_elastic or ledger.target(donor).spares]
        self._before: dict[str, Grant] = {}
        self._limits = {donor.job_id: ledger.target(donor).size for donor in self._donors}

    def shrunk(self) -> list[Claim]:
        return [donor for donor in self._touched() if self._ledger.target(donor).size < self._before[donor.job_id].size]

    def at_most(self) -> int:
        """What it could free in the scope."""
        ledger = self._ledger
        return sum(
            count_of(ledger.target(donor).spares) + (self._surplus(donor) if ledger.count_in(donor, self._scope) else 0)
            for donor in self._donors
        )

    def tighten(self, wanted: int, at_least: int = 1) -> bool:
        """One move toward room for `wanted` more devices. False if nothing is left to take."""
        ledger = self._ledger
        if (lacking := wanted - ledger.quota_left(self._owner)) > 0:
            donors = [donor for donor in self._donors if donor.owner == self._owner]
        else:
            lacking, donors = wanted - ledger.vacancies(self._scope), list(filter(self._can_help, self._donors))
        lacking = max(lacking, at_least)
        return self._take_spares(donors, lacking) or self._shrink(donors, lacking)

    def give_back(self) -> None:
        """What has not been needed after all."""
        ledger = self._ledger
        for donor in sorted(self._touched(), key=lambda donor: -donor.priority):
            before, now = self._before[donor.job_id], ledger.target(donor)
            nodes, room = now.nodes, now.size + ledger.quota_left(donor.owner)
            if now.size < before.size:
                left = dearest_first(donor, ledger.left_to(before.nodes, donor))
                nodes = max(nodes, fit(ledger.cluster, donor, left, room), key=count_of)
            spares, room = [], room - count_of(nodes) + count_of(now.spares)
            for spare in ledger.left_to(before.spares, donor):
                if spare in before.spares and len(spare.devices) <= room:
                    spares.append(spare)
                    room -= len(spare.devices)
            ledger.assign(donor, Grant(nodes, spares=tuple(spares)))

    def _touched(self) -> list[Claim]:
        return [donor for donor in self._donors if donor.job_id in self._before]

    def _can_help(self, donor: Claim) -> bool:
        ledger = self._ledger
        frees_quota = donor.owner == self._owner and donor.owner in ledger.quotas
        has_spares = any(ledger.is_open(spare, self._scope) for spare in ledger.target(donor).spares)
        return frees_quota or has_spares or ledger.count_in(donor, self._scope) > 0

    def _surplus(self, donor: Claim) -> int:
        if donor.must_stay:
            return 0
        floor = max(self._floors.get(donor.job_id, 0), self._ledger.cluster.fewest(donor))
        return max(0, self._limits[donor.job_id] - floor)

    def _take_spares(self, donors: Sequence[Claim], lacking: int) -> bool:
        taken = 0
        for donor in sorted(donors, key=lambda donor: (donor.priority, -donor.queued_at)):
            target = self._ledger.target(donor)
            if target.spares and donor.job_id not in self._floors and taken < lacking:
                taken += count_of(target.spares)
                self._change(donor, Grant(target.nodes))
        return taken > 0

    def _shrink(self, donors: Sequence[Claim], lacking: int) -> bool:
        """The lowest priority first, and there the largest job."""

        def turn(index: int) -> tuple[int, int, float, int]:
            return donors[index].priority, -self._limits[donors[index].job_id], -donors[index].queued_at, index

        turns, cut = sorted(turn(index) for index, donor in enumerate(donors) if self._surplus(donor)), {}
        while turns and lacking > 0:
            index = heapq.heappop(turns)[-1]
            donor = cut[index] = donors[index]
            part = max(donor.demand.replica_devices, min(lacking, self._limits[donor.job_id] // _PARTS))
            part = min(part, self._surplus(donor))
            self._limits[donor.job_id] -= part
            lacking -= part
            if self._surplus(donor):
                heapq.heappush(turns, turn(index))
        for donor in cut.values():
            self._shrink_to_limit(donor)
        return bool(cut)

    def _shrink_to_limit(self, donor: Claim) -> None:
        ledger, target = self._ledger, self._ledger.target(donor)
        ranked = dearest_first(donor, self._before.get(donor.job_id, target).nodes)
        # It keeps the nodes that would be of no use to the other job.
        ranked.sort(key=lambda node: (node.id in donor.unreachable, ledger.is_open(node, self._scope)))
        nodes = fit(ledger.cluster, donor, ranked, self._limits[donor.job_id])
        if nodes := nodes or fit_smallest(ledger.cluster, donor, ranked, target.size):
            self._change(donor, Grant(nodes, spares=target.spares))

    def _change(self, donor: Claim, target: Grant) -> None:
        self._before.setdefault(donor.job_id, self._ledger.target(donor))
        self._ledger.assign(donor, target)
