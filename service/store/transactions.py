"""Reads, pages and writes. A leader's writes take effect only while it leads."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import sqlalchemy as sa

from everstep.service.store.tables import LeadRow

_SURE_SECONDS = 2  # far less than a follower waits


class DeposedError(Exception):
    """Another service has taken the lead."""


class Transactions:
    def __init__(self, engine: sa.Engine, term: int | None = None) -> None:
        self._engine = engine
        self._term = term
        self._led_at = -math.inf

    def reading(self) -> sa.Connection:
        return self._engine.connect()

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        began = time.monotonic()
        with self._engine.begin() as connection:
            if self._term is not None:
                # The row stays locked, so nobody takes the lead before this is committed.
                beat = sa.update(LeadRow).where(LeadRow.term == self._term).values(beat=LeadRow.beat + 1)
                if not connection.execute(beat).rowcount:
                    raise DeposedError
            yield connection
        self._led_at = began

    def confirm_lead(self) -> None:
        """Before a deed outside the database. It also shows the followers that the leader lives."""
        if self._term is not None and time.monotonic() - self._led_at > _SURE_SECONDS:
            with self.writing():
                pass


T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    last: int | None  # the key of the last item
    has_more: bool


def page_of(keyed: Sequence[tuple[int, T]], limit: int) -> Page[T]:
    """`keyed` has one item beyond the limit, if there is one."""
    shown = keyed[:limit]
    return Page([item for _, item in shown], shown[-1][0] if shown else None, len(keyed) > limit)
