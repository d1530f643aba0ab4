"""What people and programs touch. Programs begin with `from everstep.api import Client`, or with `run`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from everstep.api.client import Client
    from everstep.api.running import run
else:
    _HOMES = {"Client": "client", "run": "running"}

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Only now, as the command line must start at once.
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


__all__ = ["Client", "run"]
