"""Opens the database, and migrates it to this version."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic_core
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.exc import InterfaceError, InternalError, OperationalError, SQLAlchemyError

from everstep.workers.contract.errors import InputError

# The database is away, busy or failing over, or has ended a stalled transaction. The same request may work later.
OUTAGES = (OperationalError, InterfaceError, InternalError, sa.exc.TimeoutError)

_EXAMPLE = "Give a URL such as sqlite:///everstep.db, in a folder that exists, or postgresql://user@host/everstep."
_MIGRATION_LOCK = 8470
_IDLE_SECONDS = 10
_POSTGRESQL_PATIENCE = {"connect_timeout": "5", "tcp_user_timeout": "10000", "keepalives_idle": "5"}


def open_database(url: str) -> sa.Engine:
    engine = connect_to_database(url)
    try:
        _migrate(engine)
    except CommandError as error:
        raise InputError(f"--db was written by a later Everstep ({error}). Upgrade Everstep.") from None
    except SQLAlchemyError as error:
        raise InputError(f"--db cannot be opened: {str(error).splitlines()[0]}. {_EXAMPLE}") from None
    return engine


def connect_to_database(url: str) -> sa.Engine:
    """It neither migrates nor, as yet, asks anything."""
    try:
        address = _complete(sa.make_url(url))
        engine = sa.create_engine(
            address,
            pool_pre_ping=True,
            json_serializer=_strict_json,
            json_deserializer=_read_json,
            hide_parameters=True,
            # Behind PgBouncer each transaction may get another session, which lacks what an earlier one prepared.
            connect_args={"prepare_threshold": None} if address.drivername == "postgresql+psycopg" else {},
        )
    except ImportError as error:
        raise InputError(f"--db needs a driver that is not installed: {error}. {_EXAMPLE}") from None
    except (SQLAlchemyError, ValueError):  # their words would show a password
        raise InputError(f"--db is not the URL of a database. {_EXAMPLE}") from None
    if engine.dialect.name == "sqlite":
        sa.event.listen(engine, "connect", _set_up_sqlite)
    return engine


@contextlib.contextmanager
def transaction(engine: sa.Engine) -> Iterator[sa.Connection]:
    """A service that freezes within one does not hold its locks for ever."""
    with engine.begin() as connection:
        if engine.dialect.name == "postgresql":  # not for the session, which a pooler would pass on to others
            connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{_IDLE_SECONDS}s'")
        yield connection


def _complete(address: sa.URL) -> sa.URL:
    if address.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return address.set(drivername="postgresql+psycopg", query={**_POSTGRESQL_PATIENCE, **address.query})
    if address.get_backend_name() not in ("sqlite", "postgresql"):
        raise InputError(f"--db is for {address.drivername}, and Everstep has SQLite and PostgreSQL. {_EXAMPLE}")
    if address.get_backend_name() == "sqlite" and address.database in (None, "", ":memory:"):
        raise InputError(f"--db names a database in memory, which would lose every job. {_EXAMPLE}")
    return address


def _migrate(engine: sa.Engine) -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with transaction(engine) as connection:
        # Whole or not at all, and by one service at a time.
        is_sqlite = engine.dialect.name == "sqlite"
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE" if is_sqlite else f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
        )
        config.attributes["connection"] = connection
        command.upgrade(config, "head")


def _strict_json(value: Any) -> str:
    """PostgreSQL takes no NaN or infinity, so they become null."""
    with contextlib.suppress(ValueError):
        return json.dumps(value, allow_nan=False)
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def _read_json(text: str | bytes) -> Any:
    try:
        return pydantic_core.from_json(text)  # three times as fast
    except ValueError:  # half a surrogate pair
        return json.loads(text)


def _set_up_sqlite(connection: Any, _: object) -> None:
    for pragma in ("busy_timeout=30000", "journal_mode=WAL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
