"""Lists how long things take, each with the origin of its figure."""

import dataclasses
import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from everstep.workers.contract.errors import InputError

_LEAST_RATE, _MOST = 1e3, 1e15


class Origin(StrEnum):
    MEASURED = "measured"
    PUBLISHED = "published"
    ASSUMED = "assumed"
    GIVEN = "given"  # by the user


@dataclass(frozen=True)
class Cost:
    name: str
    value: float
    origin: Origin
    about: str


def _cost(value: float, origin: Origin, about: str) -> Any:
    return field(default=value, metadata={"origin": origin, "about": about})


def _assumed(value: float, about: str) -> Any:
    return _cost(value, Origin.ASSUMED, about)


def _measured(value: float, about: str) -> Any:
    return _cost(value, Origin.MEASURED, f"{about}; on CPUs, in docs/benchmarks.md")


@dataclass(frozen=True)
class Costs:
    """Rates are bytes a second."""

    fork_seconds: float = _measured(0.25, "from a killed trainer to new ones")
    agent_start_seconds: float = _measured(8.1, "until a node with no agent is warm")
    cold_start_seconds: float = _measured(6.1, "the baseline's new processes, as under torchrun")
    cuda_seconds_a_gpu: float = _cost(
        1, Origin.PUBLISHED, "for each GPU of a node; 'over 1 s' in github.com/rapidsai/dask-cuda/issues/198"
    )
    nccl_seconds_a_gpu: float = _cost(
        265 / 96_000, Origin.PUBLISHED, "for each GPU of the job; 265 s at 96,000 in a summary of arXiv:2510.20171"
    )
    pin_rate: float = _cost(
        32e6 / 11.6e-3, Origin.PUBLISHED, "of a node; 32 MB in 11.6 ms in github.com/rapidsai/dask-cuda/issues/106"
    )
    halt_seconds: float = _assumed(5, "to end all trainers, get their memory back, plan and launch")
    link_test_seconds: float = _assumed(4, "stacks and link tests after a network fault")
    first_step_seconds: float = _assumed(5, "what a first step takes beyond a later one")
    snapshot_seconds: float = _assumed(0.01, "to start a snapshot's copies")
    device_copy_rate: float = _assumed(10e9, "between a GPU and host memory")
    checksum_rate: float = _assumed(500e9, "of a GPU over its state")
    node_copy_rate: float = _assumed(1e9, "of a node, to or from a peer or storage")
    storage_rate: float = _assumed(100e9, "of all nodes together")
    save_slowdown: float = _assumed(0.02, "the share of training lost while a checkpoint is written")
    repair_seconds: float = _assumed(86400, "until a node is back, where no trace says")
    resume_seconds: float = _assumed(1800, "until someone resumes a job that has failed")
    timeout_seconds: float = _assumed(600, "until the baseline notices a hang or a broken link")

    def __post_init__(self) -> None:
        object.__setattr__(self, "save_slowdown", min(1, self.save_slowdown))  # a share, however much worse

    def worse(self, times: float, origin: Origin = Origin.ASSUMED) -> "Costs":
        changes = {
            cost.name: cost.value / times if _is_rate(cost.name) else cost.value * times
            for cost in self.listed()
            if cost.origin is origin
        }
        return dataclasses.replace(self, **changes)

    def listed(self, given: Sequence[str] = ()) -> list[Cost]:
        """Returns every cost. `given` names those that the user has set."""
        return [
            Cost(one.name, getattr(self, one.name), Origin.GIVEN, "from --cost")
            if one.name in given
            else Cost(one.name, getattr(self, one.name), **one.metadata)
            for one in dataclasses.fields(self)
        ]


def read_costs(settings: Sequence[str]) -> dict[str, float]:
    """Reads the costs that the user gave, each as NAME=VALUE."""
    names, values = [one.name for one in dataclasses.fields(Costs)], {}
    for setting in settings:
        name, _, text = (part.strip() for part in setting.partition("="))
        if name not in names:
            near = difflib.get_close_matches(name, names, 1) or names
            raise InputError(f"--cost {setting:.80} names no cost. Use {', '.join(near)}.")
        least = _LEAST_RATE if _is_rate(name) else 0
        try:
            values[name] = float(text)
        except ValueError:
            values[name] = math.nan
        if not least <= values[name] <= _MOST:
            unit = " bytes a second" if least else ""
            raise InputError(f"--cost {name} is {text[:80]!r}. Give a number from {least:g} to {_MOST:g}{unit}.")
    return values


def _is_rate(name: str) -> bool:
    return name.endswith("_rate")
