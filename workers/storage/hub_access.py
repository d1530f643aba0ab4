"""The token and the cache with which a job reaches the Hugging Face hub."""

import contextlib
import contextvars
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from everstep.workers.contract.errors import InputError
from everstep.workers.storage.files import cache_folder

_token: contextvars.ContextVar[str | None] = contextvars.ContextVar("hub token", default=None)


@contextlib.contextmanager
def using_token(token: str | None) -> Iterator[None]:
    """For this thread's downloads. With None, they use the process's own token, if it has one."""
    token = token and token.strip()
    if token and not (token.isascii() and token.isprintable()):  # the HTTP library's own error would show it
        raise InputError("the secret HF_TOKEN cannot go in a header. Set it again, as one line of ASCII.")
    previous = _token.set(token)
    try:
        yield
    finally:
        _token.reset(previous)


def access() -> dict[str, Any]:
    """The arguments with which this thread downloads."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    return {"token": _token.get(), "cache_dir": _cache_of(_token.get())}


def environment_for(token: str | None) -> dict[str, str]:
    """In which another process finds what was downloaded with `token`."""
    return {"HF_HUB_CACHE": str(_cache_of(token))} if token else {}


def _cache_of(token: str | None) -> Path | None:
    """The hub's library hands out what it has cached to anyone who is refused, so each token has a cache of its own."""
    return cache_folder() / "hub" / hashlib.sha256(token.strip().encode()).hexdigest()[:16] if token else None
