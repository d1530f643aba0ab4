"""Why a job waits or yields. Each change of a sentence is stored, so none has a figure that moves with other jobs."""

from everstep.service.planner.hardware import conditions
from everstep.service.planner.search import why_no_layout
from everstep.service.scheduler.claims import Claim
from everstep.service.scheduler.closures import Closures

BEING_FREED = "It waits for other jobs to free devices, which they are doing for it now."


def does_not_fit(closures: Closures, claim: Claim) -> str:
    """Of a job that would wait even if it were the only one."""
    cluster = closures.whole
    if cluster.most(claim):
        needs = _devices(cluster.fewest(claim))
        return f"It waits for nodes that are closed to jobs, as it needs {needs}. {closures.in_words(claim)}"
    why = why_no_layout(claim.demand, cluster.scope(claim.demand).classes, cluster.nodes)
    return f"It waits for a larger cluster, and can never fit this one: {why}"


def never_fits_quota(claim: Claim, fewest: int, quota: int) -> str:
    return (
        f"It can never fit the quota of {claim.owner}, which is {_devices(quota)}: it needs {fewest}. "
        "Ask for fewer, or have an admin raise the quota."
    )


def waits_for_quota(claim: Claim, fewest: int, quota: int) -> str:
    return f"It waits for other jobs of {claim.owner}, whose quota is {_devices(quota)}: it needs {fewest}."


def waits_for_devices(claim: Claim, fewest: int, is_first: bool) -> str:
    groups = f", in groups of {claim.demand.tp} on one node" if (claim.demand.tp or 1) > 1 else ""
    where = f", on nodes that match {conditions(claim.demand)}" if conditions(claim.demand) else ""
    turn = "It is first in line." if is_first else "Other jobs are ahead of it."
    return f"It waits for other jobs to free devices: it needs {fewest}{groups}{where}. {turn}"


def yields_to(victim: Claim, claim: Claim) -> str:
    why = "has a higher priority" if claim.priority > victim.priority else "was ahead of it in the queue"
    return f"It yields its devices to job {claim.job_id}, which {why}."


def yields_for_quota(claim: Claim, quota: int) -> str:
    return f"It yields its devices, as the jobs of {claim.owner} hold more than their quota of {_devices(quota)}."


def _devices(count: int) -> str:
    return f"{count} device{'s' * (count != 1)}"
