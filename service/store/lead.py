"""Which of a database's services leads."""

from dataclasses import dataclass

import sqlalchemy as sa

from everstep.service.store.tables import LeadRow
from everstep.service.store.transactions import Transactions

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
        with self._transactions.reading() as connection:
            return Lead(*connection.execute(sa.select(LeadRow.term, LeadRow.beat, LeadRow.holder)).one())

    def take(self, seen: Lead, holder: str) -> bool:
        """Begins the next term, unless the leader has stirred or a rival was quicker."""
        change = sa.update(LeadRow).filter_by(term=seen.term, beat=seen.beat).values(term=seen.term + 1, holder=holder)
        with self._transactions.writing() as connection:
            if connection.dialect.name == "postgresql":
                connection.execute(_END_FROZEN_SESSION, {"seconds": _FROZEN_SECONDS})
                connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_PATIENCE_SECONDS}s'")
            return connection.execute(change).rowcount == 1

    def give_up(self, term: int) -> None:
        with self._transactions.writing() as connection:
            connection.execute(sa.update(LeadRow).filter_by(term=term).values(term=term + 1, holder=""))
