"""The trainer's end of the line to its agent."""

from multiprocessing.connection import Connection
from typing import Protocol

from everstep.workers.contract.link import Signal, SlotFilled, SlotGrant, SlotRequest
from everstep.workers.contract.reports import TrainerMessage


class Link(Protocol):
    def send(self, message: TrainerMessage | SlotFilled) -> None: ...

    def request_slot(self, request: SlotRequest) -> SlotGrant: ...

    def take_signal(self, signal: Signal) -> bool:
        """Whether it has come since it was last taken. Never waits."""


class AgentLink:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._signals: set[Signal] = set()

    def send(self, message: TrainerMessage | SlotFilled) -> None:
        self._connection.send(message)

    def request_slot(self, request: SlotRequest) -> SlotGrant:
        self._connection.send(request)
        while not isinstance(answer := self._connection.recv(), SlotGrant):
            self._signals.add(answer)
        return answer

    def take_signal(self, signal: Signal) -> bool:
        while self._connection.poll():
            self._signals.add(self._connection.recv())
        has_come = signal in self._signals
        self._signals.discard(signal)
        return has_come

    def wait_for_the_end(self) -> None:
        """A rank that left by itself would fail the others, and they would report that as a fault."""
        while True:
            self._connection.recv()
