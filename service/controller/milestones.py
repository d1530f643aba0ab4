"""Tells running trainers what has become of each milestone, whose snapshot they keep until then."""

from everstep.service.controller.committer import CheckpointCommitter
from everstep.service.controller.fleet import Fleet
from everstep.service.controller.generation import Generation
from everstep.workers.contract.link import Signal
from everstep.workers.contract.snapshots import CheckpointId, SnapshotId


def answer_milestones(generation: Generation, committer: CheckpointCommitter, fleet: Fleet) -> bool:
    """Returns False if one has failed. The trainers must then stop, so that it is saved from their snapshot."""
    while generation.milestones and not generation.has_failed_milestone:
        step = generation.milestones[0]
        if step <= committer.newest_step or committer.has_given_up(SnapshotId(generation.number, step)):
            del generation.milestones[0]
            fleet.signal(generation.node_ids, Signal.MILESTONE_SAVED)
        elif CheckpointId(step, generation.number) in committer.failures:
            generation.has_failed_milestone = True
            fleet.signal(generation.node_ids, Signal.MILESTONE_FAILED)
        else:
            break
    return not generation.has_failed_milestone
