"""Keeps what transformers or `datasets` answered, by the content of the question and the library's version."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Callable
from typing import Any

from everstep.workers.storage.files import cache_folder, mark_used, replace_file

_FORMAT_VERSION = 2  # raised whenever a question would now get another answer


@functools.cache
def version_of(library: str) -> str:
    return importlib.metadata.version(library)


def cached_answer(library: str, question: object, ask: Callable[[], Any]) -> Any:
    """`ask` gives plain values. Bytes in the question count by their digest."""
    key = json.dumps([_FORMAT_VERSION, version_of(library), question], default=_digest).encode()
    path = cache_folder() / "answers" / _digest(key)[:32]
    with contextlib.suppress(OSError):
        digest, _, content = path.read_bytes().partition(b"\n")
        if digest.decode(errors="replace") == _digest(content):
            mark_used(path)
            return json.loads(content)
    content = json.dumps(ask()).encode()
    with contextlib.suppress(OSError):  # it is only slower without a cache
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, _digest(content).encode() + b"\n" + content)
    return json.loads(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
