import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """As torch.compiler.disable, which takes seconds to import the compiler."""

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*arguments, **named)

    return cast(F, call)
