"""Reads, pages and writes, and which service leads. A leader's writes take effect only while it leads."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import sqlalchemy as sa

from everstep.service.store.database import transaction
from everstep.service.store.tables import LeadRow

_SURE_SECONDS = 2  # far less than a follower waits


class DeposedError(Exception):
    """Another service has taken the lead."""


class Transactions:
    def __init__(self, engine: sa.Engine, term: int | None = None) -> None:
        self._engine = engine
        # Outside a transaction, a reader that freezes holds no lock, and no session of a pooler's.
        is_postgresql = engine.dialect.name == "postgresql"
        self._reader = engine.execution_options(isolation_level="AUTOCOMMIT") if is_postgresql else engine
        self._term = term
        self._led_at = -math.inf

    def reading(self) -> sa.Connection:
        return self._reader.connect()

    def rows(self, query: sa.Executable) -> Sequence[Any]:
        with self.reading() as connection:
            return connection.execute(query).all()

    def write(self, statement: sa.Executable) -> int:
        """Runs one statement as a transaction, and returns the number of rows that it has changed."""
        with self.writing() as connection:
            return connection.execute(statement).rowcount

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        began = time.monotonic()
        with transaction(self._engine) as connection:
            if self._term is not None:
                # The row stays locked, so nobody takes the lead before this is committed.
                beat = sa.update(LeadRow).where(LeadRow.term == self._term).values(beat=LeadRow.beat + 1)
                if not connection.execute(beat).rowcount:
                    raise DeposedError
            yield connection
        self._led_at = began

    def confirm_lead(self) -> None:
        """Before an action outside the database. It also shows the followers that the leader lives."""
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


_FROZEN_SECONDS = 5
_PATIENCE_SECONDS = 12  # longer than a transaction may be idle
# A session whose client froze amid a batch of statements counts as active, so no timeout frees the row that it locked.
_END_FROZEN_SESSION = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity, lead WHERE backend_xid = lead.xmax AND state = 'active' "
    "AND wait_event_type = 'Client' AND query_start < now() - :seconds * interval '1 second'"
)


@dataclass(frozen=True)
class Lead:
    term: int
    beat: int  # each of the leader's writes raises it
    holder: str  # empty if nobody leads


class LeadRecord:
    def __init__(self, transactions: Transactions) -> None:
        self._transactions = transactions

    def read(self) -> Lead:
        return Lead(*self._transactions.rows(sa.select(LeadRow.term, LeadRow.beat, LeadRow.holder))[0])

    def take(self, seen: Lead, holder: str) -> bool:
        """Begins the next term, unless the leader has stirred or a rival was quicker."""
        change = sa.update(LeadRow).filter_by(term=seen.term, beat=seen.beat).values(term=seen.term + 1, holder=holder)
        with self._transactions.writing() as connection:
            if connection.dialect.name == "postgresql":
                connection.execute(_END_FROZEN_SESSION, {"seconds": _FROZEN_SECONDS})
                connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_PATIENCE_SECONDS}s'")
            return connection.execute(change).rowcount == 1

    def give_up(self, term: int) -> None:
        self._transactions.write(sa.update(LeadRow).filter_by(term=term).values(term=term + 1, holder=""))
