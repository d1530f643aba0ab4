"""Lets running trainers take a change of their run at a step boundary.

The ranks agree, in a step's all-reduce, that each has the change before its first step. Only then does the controller
store it, and they do not begin that step until it has. So run.json always describes what was trained.
"""

import dataclasses

from everstep.workers.contract.link import RunChange, Signal
from everstep.workers.contract.reports import ChangeHeard, Phase
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.trainer.agent_link import Link
from everstep.workers.trainer.agreement import Votes


class Changes:
    def __init__(self, generation: int, mesh: Mesh, link: Link) -> None:
        self._generation, self._mesh, self._link = generation, mesh, link
        self._offered: RunChange | None = None
        self._agreed: RunChange | None = None

    def vote(self, votes: Votes, step: int) -> Votes:
        if not (self._offered or self._agreed):
            self._offered = self._link.take_change()
        is_late = bool(self._offered and self._offered.first_step <= step)
        return dataclasses.replace(votes, lacks_change=self._offered is None, refuses_change=is_late)

    def count(self, votes: Votes) -> None:
        if not votes.lacks_change:
            self._offered, self._agreed = None, None if votes.refuses_change else self._offered
            if self._mesh.rank == 0:
                self._link.send(ChangeHeard(self._generation, is_in_time=not votes.refuses_change))

    @property
    def is_pending(self) -> bool:
        return self._agreed is not None

    def end_generation_at(self, step: int) -> bool:
        return bool(self._agreed and self._agreed.ends_generation and self._agreed.first_step == step + 1)

    def take_due(self, step: int) -> RunChange | None:
        if not (self._agreed and self._agreed.first_step == step):
            return None
        self._mesh.progress.enter(Phase.WAITING)
        self._link.wait_for(Signal.CHANGE_STORED)
        due, self._agreed = self._agreed, None
        return due
