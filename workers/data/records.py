"""What the readers of JSON, tables and Parquet all give: named values, and where in which file they stand."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from everstep.workers.contract.errors import InputError
from everstep.workers.storage.path import StoragePath

T = TypeVar("T")
# Without a limit, a quote that is never closed, or a small compressed file, could fill the memory.
MAX_RECORD_CHARACTERS = 1 << 26
_BETWEEN_WORDS = re.compile(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-z])")


class DataError(InputError):
    """A fault in a data file. Readers do not know which field of the spec led to the file: `about` does."""

    field = "data.train"

    def __str__(self) -> str:
        return f"{self.field}: {self.args[0]}"


@contextlib.contextmanager
def about(field: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        error.field = field
        raise


class BadRecordError(Exception):
    """Its message goes on from the file and line."""


@dataclass(frozen=True, slots=True)
class Position:
    path: StoragePath
    number: int
    unit: Literal["line", "row"] = "line"

    def __str__(self) -> str:
        return f"{self.path} {self.unit} {self.number}"

    def error(self, problem: str) -> InputError:
        return DataError(f"{self} {problem}")

    def too_long(self) -> InputError:
        return self.error(f"starts a record of over {MAX_RECORD_CHARACTERS:,} characters. Split it into several.")


@dataclass(frozen=True, slots=True)
class Record:
    fields: Mapping[str, object]
    position: Position


def parse_records(records: Iterable[Record], parse: Callable[[Record], T]) -> Iterator[T]:
    for record in records:
        try:
            yield parse(record)
        except BadRecordError as error:
            raise record.position.error(str(error)) from None
        except UnicodeEncodeError:
            raise record.position.error("has half of a surrogate pair. Repair or remove it.") from None
        except RecursionError:
            raise record.position.error("is nested too deeply. Repair or remove it.") from None


@functools.lru_cache(1024)
def key_of(name: str) -> str:
    """`Sample Weight`, `sample-weight` and `sampleWeight` all mean `sample_weight`."""
    return _BETWEEN_WORDS.sub("_", name.strip()).lower()


def spellings(key: str, names: Iterable[str]) -> list[str]:
    """The names that mean `key`. Beside an exact one, others do not count."""
    meant = key_of(key)
    alike = [name for name in names if key_of(name) == meant]
    return [name for name in alike if name == key] or alike


def without_nulls(value: Any) -> Any:
    """An Arrow struct has every key that any row has, with null where this one had none."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def first_present(keys: Sequence[str], names: Sequence[str]) -> str:
    """The first of `keys` that some name means, or else the very first."""
    return next((key for key in keys if spellings(key, names)), keys[0])


def why_not_one(key: str, names: Iterable[str], noun: str) -> str:
    """For names of which none, or several, mean `key`."""
    names = list(names)
    if alike := spellings(key, names):
        return f"has {len(alike)} {noun}s that may be `{key}`: {', '.join(alike)}. Rename all but one."
    others = f", only {', '.join(names)[:200]}" if names else ""
    return (
        f"has no `{key}` {noun}{others}. Put documents in `text`, or chats in `messages`, `conversations`, "
        "`instruction` and `output`, or `prompt` and `completion`. One source holds only one of the two kinds. "
        "For documents in another column, give the source that text_column. For chats in other columns, give it "
        "columns, such as {prompt: question, completion: answer}."
    )
