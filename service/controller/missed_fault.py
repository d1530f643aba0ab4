"""Finds the fault that ended a lost controller's trainers, if that controller did not live to tell of it."""

import collections
import dataclasses

from everstep.service.controller.messages import UPGRADED, ControllerSettings
from everstep.service.controller.status_recorder import StatusRecorder
from everstep.service.health.diagnosis import Signals, diagnose
from everstep.service.health.limits import learn_limits
from everstep.workers.contract.reports import TrainerError, TrainerExit, TrainerMessage


class MissedFault:
    """It earns no strike, since the signals are only those that agents have kept."""

    def __init__(self, settings: ControllerSettings, generation: int, recorder: StatusRecorder) -> None:
        is_lost = settings.replaces_lost_controller and settings.how_lost != UPGRADED
        self._generation = generation if is_lost and generation > settings.totals.faulted_generation else None
        workers = settings.inherited_workers if settings.status.generation == generation else ()
        self._places = collections.defaultdict(
            lambda: ("", ""), {worker.rank: (worker.node_id, worker.device) for worker in workers}
        )
        self._recorder = recorder
        self._heard: list[TrainerExit | TrainerError] = []

    def hear(self, message: TrainerMessage) -> None:
        if message.generation == self._generation and isinstance(message, TrainerExit | TrainerError):
            self._heard.append(message)

    def tell(self) -> None:
        """Call it once those trainers have been halted."""
        if not (self._heard and self._generation):
            return
        exits = [one for one in self._heard if isinstance(one, TrainerExit)]
        errors = [one for one in self._heard if isinstance(one, TrainerError)]
        ranks = [*(one.rank for one in self._heard), *(rank for error in errors for rank in error.suspects)]
        nodes = [self._places[rank][0] for rank in range(max(ranks) + 1)]
        if found := diagnose(Signals(nodes, exits=exits, errors=errors), learn_limits(None, 0, (), None)):
            device = None if found.rank is None else self._places[found.rank][1] or None
            found = dataclasses.replace(found, node_id=found.node_id or None)
            self._recorder.fault(found, min(one.time for one in self._heard), device, generation=self._generation)
        self._generation = None
