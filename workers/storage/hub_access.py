"""The token and the cache with which a job reaches the Hugging Face hub."""

import contextlib
import contextvars
import hashlib
import logging
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from everstep.workers.contract.errors import InputError
from everstep.workers.contract.launch import Login
from everstep.workers.storage.files import cache_folder

# As in the hub's library: None is the login of the process's account, if it has one, and False is no token at all.
HubToken = str | Literal[False] | None

_token: contextvars.ContextVar[HubToken] = contextvars.ContextVar("hub token")
_token_of_process: HubToken = None
_PROCESS_ID = uuid.uuid4().hex


def token_of(variables: Mapping[str, str], withheld: Collection[Login]) -> HubToken:
    """`variables` are a job's `env` and secrets."""
    return variables.get("HF_TOKEN", "").strip() or (False if Login.HUGGINGFACE in withheld else None)


@contextlib.contextmanager
def using_token(token: HubToken) -> Iterator[None]:
    """For this thread's downloads. A thread that it starts does not inherit the token."""
    token = token and token.strip()
    if token and not (token.isascii() and token.isprintable()):  # the HTTP library's own error would show it
        raise InputError("the secret HF_TOKEN cannot go in a header. Set it again, as one line of ASCII.")
    previous = _token.set(token)
    try:
        yield
    finally:
        _token.reset(previous)


def use_in_process(token: HubToken) -> None:
    """For every thread of a process that serves one job."""
    global _token_of_process
    _token_of_process = token


def access() -> dict[str, Any]:
    """The arguments with which this thread downloads."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    token = _token.get(_token_of_process)
    return {"token": token, "cache_dir": _cache_of(token)}


def environment() -> dict[str, str]:
    """What to lay over os.environ so that a subprocess has exactly this thread's access."""
    return environment_for(_token.get(_token_of_process))


def environment_for(token: HubToken) -> dict[str, str]:
    """In which another process has `token` and no other, and finds what was downloaded with it."""
    if token is None:
        return {}
    return {
        "HF_TOKEN": (token or "").strip(),
        "HUGGING_FACE_HUB_TOKEN": "",
        "HF_OIDC_RESOURCE": "",
        "HF_TOKEN_PATH": str(unused_path("huggingface") / "token"),
        "HF_HUB_CACHE": str(_cache_of(token)),
    }


def unused_path(name: str) -> Path:
    """Where a library finds no login. One that a script saves there reaches no other job."""
    return Path(tempfile.gettempdir(), f"everstep-{_PROCESS_ID}-{name}")


def _cache_of(token: HubToken) -> Path | None:
    """The hub's library hands out what it has cached to anyone who is refused, so each token has a cache of its own."""
    if token is None:
        return None
    return cache_folder() / "hub" / (hashlib.sha256(token.strip().encode()).hexdigest()[:16] if token else "anonymous")
