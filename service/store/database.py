"""Opens the database, and migrates it to this version."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy.exc import SQLAlchemyError

from everstep.workers.contract.errors import InputError

_EXAMPLE = "Give a URL such as sqlite:///everstep.db, in a folder that exists."


def open_database(url: str) -> sa.Engine:
    try:
        engine = sa.create_engine(url, pool_pre_ping=True)
        if engine.dialect.name == "sqlite":
            if engine.url.database in (None, "", ":memory:"):
                raise InputError(f"--db names a database in memory, which would lose every job. {_EXAMPLE}")
            sa.event.listen(engine, "connect", _set_up_sqlite)
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with engine.begin() as config.attributes["connection"]:
            command.upgrade(config, "head")
    except CommandError as error:
        raise InputError(f"--db was written by a later Everstep ({error}). Upgrade Everstep.") from None
    except (SQLAlchemyError, ImportError) as error:
        raise InputError(f"--db cannot be opened: {str(error).splitlines()[0]}. {_EXAMPLE}") from None
    return engine


def _set_up_sqlite(connection: Any, _: object) -> None:
    for pragma in ("journal_mode=WAL", "busy_timeout=30000", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
