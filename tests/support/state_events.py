"""The events that tell of each state of a job."""

from everstep.service.domain.events import STARTS

EVENTS_OF_STATE = {"queued": {"waiting", "resumed"}, "running": set(STARTS), "recovering": {"fault", "leaving"}}
EVENTS_OF_STATE |= {state: {state} for state in ("starting", "suspended", "succeeded", "failed", "cancelled")}


def names_its_cause(event):
    """A fault has a `cause`, and the others that lack `because` have their cause in their kind."""
    return bool(event.get("because") or event["kind"] in ("started", "fault", "recovered", "succeeded", "failed"))
