"""The trainer's end of the line to its agent."""

import select
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Protocol, TypeVar

from everstep.workers.contract.link import (
    Drill,
    Listening,
    ProfileOrder,
    RunChange,
    Signal,
    SlotFilled,
    SlotGrant,
    SlotRequest,
)
from everstep.workers.contract.reports import TrainerMessage

T = TypeVar("T", Signal, Drill, ProfileOrder, RunChange)


class Link(Protocol):
    def send(self, message: TrainerMessage | SlotFilled | Listening) -> None: ...

    def request_slot(self, request: SlotRequest) -> SlotGrant: ...

    def take_signal(self, signal: Signal) -> bool:
        """Whether it has come since it was last taken. Never waits."""

    def wait_for(self, *signals: Signal) -> Signal:
        """Takes the first of them that comes."""

    def take_drill(self) -> Drill | None: ...

    def take_change(self) -> RunChange | None: ...

    def take_profile_order(self) -> ProfileOrder | None: ...


class AgentLink:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._signals: set[Signal | Drill | ProfileOrder | RunChange] = set()
        self._arrivals = select.poll()
        self._arrivals.register(connection.fileno(), select.POLLIN)

    def send(self, message: TrainerMessage | SlotFilled | Listening) -> None:
        self._connection.send(message)

    def request_slot(self, request: SlotRequest) -> SlotGrant:
        self._connection.send(request)
        while not isinstance(answer := self._connection.recv(), SlotGrant):
            self._signals.add(answer)
        return answer

    def take_signal(self, signal: Signal) -> bool:
        return self._take([signal]) is not None

    def wait_for(self, *signals: Signal) -> Signal:
        while (found := self._take(signals)) is None:
            self._arrivals.poll()
        return found

    def take_change(self) -> RunChange | None:
        """Of those that have come by the last look at the line."""
        return self._take([change for change in self._signals if isinstance(change, RunChange)])

    def take_drill(self) -> Drill | None:
        return self._take(Drill)

    def take_profile_order(self) -> ProfileOrder | None:
        """Of those that have come by the last look at the line."""
        return self._take([order for order in self._signals if isinstance(order, ProfileOrder)])

    def wait_for_the_end(self) -> None:
        """A rank that left by itself would fail the others, and they would report that as a fault."""
        while True:
            self._connection.recv()

    def _take(self, wanted: Iterable[T]) -> T | None:
        while self._arrivals.poll(0):
            self._signals.add(self._connection.recv())
        found = next((signal for signal in wanted if signal in self._signals), None)
        self._signals -= {found}
        return found
