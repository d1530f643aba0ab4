"""What an admin has set for a service."""

import secrets
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from everstep.service.domain.bad_values import in_words, path_of
from everstep.service.domain.home import home_folder
from everstep.service.domain.users import Roots
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.files import cache_folder


class WorkerGroup(BaseModel, extra="forbid", frozen=True):
    devices: Annotated[int, Field(ge=1, le=4096)]  # of each node
    max_nodes: Annotated[int, Field(ge=0)]
    labels: dict[str, str] = {}


def parse_groups(text: str) -> tuple[WorkerGroup, ...]:
    try:
        return TypeAdapter(tuple[WorkerGroup, ...]).validate_json(text)
    except ValidationError as failure:
        first = failure.errors()[0]
        raise InputError(
            f"In --worker-groups, {in_words(path_of(first) or 'the value', first)} "
            'Write it as [{"devices": 8, "max_nodes": 16, "labels": {}}].'
        ) from None


def default_roots() -> Roots:
    return Roots(str(home_folder() / "users"), private=(str(home_folder()), str(cache_folder())))


MOST_DAYS = 100_000


@dataclass(frozen=True)
class DiskRetention:
    """In days since a job ended, or since a cache entry was last used. None keeps all."""

    log_days: float | None = None
    export_days: float | None = None
    cache_days: float | None = None


@dataclass(frozen=True)
class Settings:
    roots: Roots = field(default_factory=default_roots)
    secret_key: str = field(default_factory=secrets.token_urlsafe, repr=False)
    webhooks: tuple[str, ...] = field(default=(), repr=False)
    webhook_secret: str | None = field(default=None, repr=False)
    announces_checkpoints: bool = False  # to the webhooks
    gpus_only: bool = False
    worker_groups: tuple[WorkerGroup, ...] = ()
    max_upload_bytes: int = 100 * 10**9  # of one file
    retention: DiskRetention = field(default_factory=DiskRetention)
