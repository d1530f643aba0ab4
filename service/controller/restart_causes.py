"""Says why a job's trainers start again, when no fault, wait or rollback is the cause."""

from everstep.service.controller.generation import Generation
from everstep.service.domain.job_state import Because
from everstep.service.scheduler.allocation import devices_of


def why_restarted(before: Generation, now: Generation, is_updated: bool, eviction: str | None) -> tuple[Because, str]:
    """`is_updated` says whether the two were planned for different demands."""
    old, new, step = devices_of(before.plan.nodes), devices_of(now.plan.nodes), now.source.step
    if eviction and old - new:
        return Because.CLOSED_NODE, eviction
    if is_updated:
        return Because.UPDATE, "An update has changed its resources or its layout."
    if len(new) > len(old):
        return Because.SCHEDULER, "The scheduler has given it more devices."
    if len(new) < len(old):
        return Because.SCHEDULER, "The scheduler has taken devices back, for another job or for a quota."
    if new != old:
        return Because.SCHEDULER, "The scheduler has given it other devices."
    if now.plan.layout.row_shares != before.plan.layout.row_shares:
        return Because.PACE, "The speeds of its devices have changed."
    if set(now.protection.needed_steps) - set(before.protection.needed_steps):
        return Because.MILESTONE, "Another job needs one of its steps."
    if before.has_failed_milestone or before.is_at_milestone or before.protection.is_milestone(step):
        return Because.MILESTONE, "It had stopped to save a milestone."
    if before.was_told_to_stop:  # and the cause has gone since
        return Because.SCHEDULER, "It had stopped for a move that is no longer needed."
    return Because.UPDATE, "An update needs new trainers."
