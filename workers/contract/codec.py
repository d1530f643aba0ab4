"""Rebuilds dataclasses from the JSON that `dataclasses.asdict` gave."""

import dataclasses
import functools
import types
import typing
from enum import Enum
from typing import Any, TypeVar

T = TypeVar("T")

_field_types = functools.cache(typing.get_type_hints)


def from_plain(kind: type[T], plain: Any) -> T:
    return typing.cast(T, _decode(kind, plain))


def _decode(kind: Any, plain: Any) -> Any:
    if plain is None:
        return None
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        (present,) = (argument for argument in arguments if argument is not types.NoneType)
        return _decode(present, plain)
    if origin is tuple:
        return tuple(_decode(arguments[0], item) for item in plain)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = _field_types(kind)
        return kind(**{name: _decode(fields[name], value) for name, value in plain.items()})
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind(plain)
    return plain
