"""What the scheduler would say of a job that had the cluster to itself."""

import dataclasses
from collections.abc import Collection, Sequence

from everstep.service.domain.settings import WorkerGroup
from everstep.service.domain.users import User
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node, matching
from everstep.service.scheduler.allocation import allocate
from everstep.service.scheduler.claims import Claim, Shares, count_of
from everstep.service.scheduler.restrictions import Restriction

_MOST_IMAGINED_NODES = 4096


def why_it_would_wait(
    demand: Demand, owner: User, nodes: Sequence[Node], restrictions: Collection[Restriction] = ()
) -> str | None:
    quotas = {} if owner.max_devices is None else {owner.name: owner.max_devices}
    claim = Claim("", demand, is_saved=True, owner=owner.name)
    shortage = allocate([claim], nodes, {}, Shares(quotas), restrictions=restrictions)[""].shortage
    return shortage and shortage.replace("It waits", "It would wait", 1)


def why_it_can_never_run(
    demand: Demand, owner: User, nodes: Sequence[Node], groups: Sequence[WorkerGroup]
) -> str | None:
    """The nodes that the autoscaler can add are taken to be like those that the job could have now."""
    alike = max(matching(demand, nodes), key=lambda node: node.device_count, default=None)
    if not nodes or (groups and not alike):
        return None
    more = sum(group.devices * group.max_nodes for group in groups) - count_of(nodes)
    numbers = range(min(more // alike.device_count, _MOST_IMAGINED_NODES) if alike else 0)
    imagined = [dataclasses.replace(alike, id=f"new-{number}") for number in numbers if alike]
    return why_it_would_wait(demand, owner, [*nodes, *imagined])
