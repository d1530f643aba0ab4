"""What goes wrong and when, by chance or by a trace, and when the real diagnosis names each fault."""

import bisect
import collections
import json
import random
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from everstep.service.domain.bad_values import in_words
from everstep.service.health.diagnosis import Diagnosis, Signals, diagnose
from everstep.service.health.limits import HangLimits, find_silent
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.gpu_reports import GpuReport, GpuSignal
from everstep.workers.contract.reports import ErrorKind, Group, Phase, RankProgress, TrainerError, TrainerExit

DAY_SECONDS = 86400
MOST_FAULTS = 100_000
MOST_DAYS = 3650


class Kind(StrEnum):
    DEVICE = "device"  # NVML reports it
    CRASH = "crash"
    HANG = "hang"
    NETWORK = "network"  # a node's links fail, and its agent still answers
    NODE_LOST = "node_lost"  # without notice, and with its memory
    CORRUPTION = "corruption"  # a GPU keeps erring, and passes the known-answer test


# Table 5 of The Llama 3 Herd of Models.
LLAMA_3_MIX = {
    Kind.DEVICE: 148 + 72 + 19 + 17 + 6,  # faulty GPU, HBM3, SRAM, system processor, thermal
    Kind.CRASH: 54 + 2,  # software bug, dependency
    Kind.NODE_LOST: 32 + 3 + 3 + 2 + 2 + 2 + 2,  # maintenance, SSD, power, chassis, IO board, CPU, memory
    Kind.NETWORK: 35 + 7,  # switch or cable, NIC
    Kind.HANG: 7,  # NCCL watchdog timeouts
    Kind.CORRUPTION: 6,
}


@dataclass(frozen=True)
class Fault:
    at: float
    kind: Kind
    node: int | None = None  # None: the one at `place` among those that the job trains on
    place: float = 0  # from 0 to 1
    repair_seconds: float | None = None  # if a trace says for how long the node was away


@dataclass(frozen=True)
class History:
    faults: tuple[Fault, ...]  # in order of time
    seconds: float
    notes: tuple[str, ...] = ()


def random_history(count: int, days: float, seed: int) -> History:
    """Draws faults at independent times, with causes as near to Llama 3's shares as `count` allows."""
    if count > MOST_FAULTS:
        raise InputError(f"that makes {count:,} faults, and at most {MOST_FAULTS:,} are simulated. Give fewer days.")
    chance, seconds = random.Random(seed), days * DAY_SECONDS
    mix, offset = [kind for kind, share in LLAMA_3_MIX.items() for _ in range(share)], chance.random()
    kinds = (mix[int((index + offset) * len(mix) / count)] for index in range(count))
    faults = [Fault(chance.uniform(0, seconds), kind, place=chance.random()) for kind in kinds]
    return History(tuple(sorted(faults, key=lambda fault: fault.at)), seconds)


_SOUND = "sound"
_CULPRIT = 0


class Detection(NamedTuple):
    seconds: float
    diagnosis: Diagnosis


def detect(kind: Kind, node: int, step: int, limits: HangLimits) -> Detection:
    """Returns the diagnosis and its delay. `step` is the one under way or, for corruption, the one replayed."""

    def diagnosis_after(seconds: float) -> Diagnosis | None:
        return diagnose(_signals(kind, str(node), step, seconds), limits)

    enough = 1  # agents report each second
    while not (diagnosis := diagnosis_after(enough)):
        enough *= 2
    sooner = range(enough // 2 + 1, enough)
    return Detection(
        sooner.start + bisect.bisect_left(sooner, True, key=lambda at: bool(diagnosis_after(at))), diagnosis
    )


def _signals(kind: Kind, node_id: str, step: int, seconds: float) -> Signals:
    nodes = node_id, _SOUND
    if kind is Kind.DEVICE:
        return Signals(nodes, gpu_reports=[(_CULPRIT, GpuReport(node_id, "GPU", 0, GpuSignal.UNCORRECTED_ECC, 1))])
    if kind is Kind.CRASH:
        return Signals(nodes, exits=[TrainerExit(0, _CULPRIT, 0, status=1)])
    if kind is Kind.CORRUPTION:
        error = TrainerError(0, _CULPRIT, 0, step, ErrorKind.MISMATCH, "a replay differs", suspects=(_CULPRIT,))
        return Signals(nodes, errors=[error])
    if kind is Kind.NODE_LOST:
        silent = find_silent({node_id: seconds, _SOUND: 0}, starting=())
        return Signals(nodes, dict.fromkeys(silent, "its agent is silent"), lost_nodes_silent_seconds=seconds)
    waits = None if kind is Kind.HANG else Group.DP, Group.DP
    progress = [RankProgress(0, rank, step, Phase.COMPUTING, group, seconds, False) for rank, group in enumerate(waits)]
    return Signals(nodes, progress=progress)


_EXAMPLE = '{"node_id": "a", "event_time": 3.5, "event_type": "fault_start", "fault_type": "node_lost"}'


class _Entry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    node_id: Annotated[str, Field(min_length=1)]
    event_time: Annotated[float, Field(ge=0, le=MOST_DAYS)]
    event_type: Literal["fault_start", "fault_end"]
    fault_type: Kind = Kind.NODE_LOST

    @field_validator("fault_type", mode="before")
    @classmethod
    def _kind_of(cls, told: object) -> object:
        """What is known of the rest is only that the node went away."""
        if not isinstance(told, dict):
            return told
        part, description = (str(told.get(name, "")).strip().lower() for name in ("Class", "Desc"))
        if "silent data corruption" in description:
            return Kind.CORRUPTION
        if part == "gpu":
            return Kind.DEVICE
        return Kind.NETWORK if part == "nic" or part.endswith("cable") else Kind.NODE_LOST


def read_trace(path: Path, nodes: int, seed: int, days: float | None = None) -> History:
    """Reads StepFun's InfiniteHBD format. Nodes are placed by chance, and a fault with no end lasts to the end."""
    entries = sorted(_entries(path), key=lambda pair: pair[1].event_time)
    if not (last_day := days or entries[-1][1].event_time):
        raise InputError(f"{path} ends on day 0. Give --days.")
    names = sorted({entry.node_id for _, entry in entries})
    places = dict(zip(names, random.Random(seed).sample(range(max(nodes, len(names))), len(names)), strict=True))
    faults = tuple(
        Fault(start.event_time * DAY_SECONDS, start.fault_type, places[start.node_id], 0, away_days * DAY_SECONDS)
        for start, away_days in _with_days_away(path, entries, last_day)
        if places[start.node_id] < nodes and start.event_time <= last_day
    )
    rest = f"Only the faults of {nodes:,} of them count" if len(names) > nodes else "The others never fail"
    note = f"The trace names {len(names):,} nodes, and the cluster has {nodes:,}. {rest}."
    return History(faults, last_day * DAY_SECONDS, (note,) if len(names) != nodes else ())


def _entries(path: Path) -> list[tuple[int, _Entry]]:
    try:
        listed = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.\nA trace is a list such as [{_EXAMPLE}].") from None
    if not isinstance(listed, list) or not listed:
        raise InputError(f"{path} holds no list of entries.\nA trace is a list such as [{_EXAMPLE}].")
    return [(number, _entry(path, number, plain)) for number, plain in enumerate(listed, 1)]


def _entry(path: Path, number: int, plain: object) -> _Entry:
    try:
        return _Entry.model_validate(plain)
    except ValidationError as failure:
        error = failure.errors()[0]
        if not error["loc"]:
            problem = f"{plain!r:.80} is not an object"
        else:
            problem = in_words(str(error["loc"][0]), error).removesuffix(".")
        raise InputError(f"{path}, entry {number}: {problem}.\nWrite it as {_EXAMPLE}, with time in days.") from None


def _with_days_away(path: Path, entries: list[tuple[int, _Entry]], last_day: float) -> list[tuple[_Entry, float]]:
    starts = {number: entry for number, entry in entries if entry.event_type == "fault_start"}
    unended: dict[str, collections.deque[int]] = collections.defaultdict(collections.deque)
    for number, start in starts.items():
        unended[start.node_id].append(number)
    ends: dict[int, float] = {}
    for number, end in entries:
        if number not in starts:
            waiting = unended[end.node_id]
            if not waiting or starts[waiting[0]].event_time > end.event_time:
                raise InputError(
                    f"{path}, entry {number}: a fault of node {end.node_id:.80} ends on day {end.event_time:g}, "
                    "and none has started. Add its fault_start, or remove the entry."
                )
            ends[waiting.popleft()] = end.event_time
    return [(start, ends.get(number, last_day) - start.event_time) for number, start in starts.items()]
