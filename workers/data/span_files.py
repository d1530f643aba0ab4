"""Keeps spans of documents, by the digest of their content: in this node's cache, and in the output of their run."""

import contextlib
import hashlib
import io

import numpy as np

from everstep.workers.contract.errors import InputError
from everstep.workers.data.spans import Integers
from everstep.workers.data.token_cache import locked, tokens_folder
from everstep.workers.storage.files import replace_file
from everstep.workers.storage.output import Output


def save_spans(by_document: Integers) -> str:
    np.save(content := io.BytesIO(), np.ascontiguousarray(by_document, "<i8"))
    return _cache(content.getvalue())


def load_spans(name: str, output: Output) -> Integers:
    return np.asarray(np.load(io.BytesIO(_content(name, output))))


def copy_to_output(name: str, output: Output) -> None:
    output.data.make_folder()
    (output.data / name).overwrite(_content(name, output))


def _content(name: str, output: Output) -> bytes:
    with contextlib.suppress(OSError):
        if _name_of(content := (tokens_folder() / "spans" / name).read_bytes()) == name:
            return content
    with contextlib.suppress(FileNotFoundError):
        if _cache(content := (output.data / name).read_bytes()) == name:
            return content
    raise InputError(f"{output.data / name}, which lists documents of the run, is missing or damaged. Restore it.")


def _cache(content: bytes) -> str:
    with locked(folder := tokens_folder() / "spans"):
        replace_file(folder / _name_of(content), content)
    return _name_of(content)


def _name_of(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.npy"
