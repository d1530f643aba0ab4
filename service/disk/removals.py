"""What a cleaning is asked to remove, and what it reports."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from everstep.workers.contract.errors import EverstepError

_DAY_SECONDS = 86400


class Kind(StrEnum):
    CHECKPOINT = "checkpoint"
    UPLOAD = "upload"
    EXPORT = "export"
    LOG = "log"
    CACHE = "cache"
    OUTPUT = "output"


@dataclass(frozen=True)
class Removal:
    kind: Kind
    location: str
    size_bytes: int
    job: str | None = None


@dataclass
class Cleaning:
    dry_run: bool
    removed: list[Removal] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def passing_over(self, place: object) -> Iterator[None]:
        """A place that cannot be read or changed stays as it is, and holds up no other."""
        try:
            yield
        except (OSError, EverstepError) as error:
            self.problems.append(f"{place} is left as it is: {str(error).rstrip('.')}.")


def days_ago(days: float) -> float:
    return time.time() - days * _DAY_SECONDS
