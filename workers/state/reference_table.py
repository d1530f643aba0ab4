"""The reference model's log-probability of each answer, as DPO and KTO keep them in the output's reference/.

A file is MODEL-CONTENT.npy, by digests, with a line of keys and a line of values. One that also has -COURSE-STEP holds
all that the batches of that course need from that step on.
"""

import contextlib
import hashlib
import io
import re
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.config import ModelSource, RunConfig
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath

Keys = NDArray[np.int64]
Entries = NDArray[np.int64]  # the keys, and the bits of their values

_MOST_UNSORTED = 1 << 16
_FILE = re.compile(r"[0-9a-f]{24}-[0-9a-f]{24}[-.]")


class ReferenceTable:
    def __init__(self) -> None:
        self._sorted: Entries = np.empty((2, 0), np.int64)
        self._recent: dict[int, int] = {}

    @property
    def entries(self) -> Entries:
        self._sort()
        return self._sorted

    def add(self, entries: Entries) -> None:
        """A key that it has keeps its value."""
        if entries.shape[1] > _MOST_UNSORTED:
            self._sort(entries)
            return
        for key, bits in entries[:, np.isnan(self.find(entries[0]))].T.tolist():
            self._recent.setdefault(key, bits)
        if len(self._recent) > _MOST_UNSORTED:
            self._sort()

    def find(self, keys: Keys) -> NDArray[np.float64]:
        """NaN for those that it lacks."""
        (known, bits), missing = self._sorted, np.array(np.nan).view(np.int64).item()
        found = np.array([self._recent.get(key, missing) for key in keys.ravel().tolist()], np.int64)
        if len(known):
            places = known.searchsorted(keys.ravel()).clip(max=len(known) - 1)
            found = np.where(known[places] == keys.ravel(), bits[places], found)
        return found.view(np.float64).reshape(keys.shape)

    def _sort(self, *more: Entries) -> None:
        recent = np.array(list(self._recent.items()), np.int64).reshape(-1, 2).T
        every = np.concatenate([self._sorted, recent, *more], axis=1)
        self._sorted, self._recent = every[:, np.unique(every[0], return_index=True)[1]], {}


@dataclass(frozen=True)
class Coverage:
    course: str  # a digest of all that decides which answers each step and each evaluation has
    first_step: int

    @classmethod
    def of(cls, config: RunConfig, first_step: int) -> "Coverage":
        data, train = replace(config.data, files=()), config.train
        return cls(_digest(repr((data, train.steps, train.seed, train.global_batch_size)).encode()), first_step)

    def includes(self, other: "Coverage") -> bool:
        return self.course == other.course and self.first_step <= other.first_step


class ReferenceFiles:
    def __init__(self, config: RunConfig) -> None:
        model = replace(config.model, source=ModelSource("", config.model.source.revision), base_versions=())
        if adapter := model.adapter:
            model = replace(model, adapter=replace(adapter, place=ModelSource("", adapter.place.revision), base=""))
        seed = None if model.pretrained else config.train.seed
        self._folder = Output(config.output).reference
        self._model = _digest(repr((model, seed, config.train.precision)).encode())
        self._known: list[str] = []

    def read(self) -> tuple[Entries, list[Coverage]]:
        """A file that is damaged or gone is left out, so what it held is computed again."""
        self._known = [name for name in self._folder.names() if name.startswith(self._model)]
        whole = [name for name in self._known if name.endswith(".npy")]  # a kill may have left a part of another
        parts, coverages = [np.empty((2, 0), np.int64)], []
        for name, content in zip(whole, self._folder.map(self._content, whole), strict=True):
            _, digest, *covered = name.removesuffix(".npy").split("-")
            if digest == _digest(content):
                parts.append(np.load(io.BytesIO(content)))
                coverages += [Coverage(covered[0], int(covered[1]))] if covered else []
        return np.concatenate(parts, axis=1), coverages

    def write(self, entries: Entries, coverage: Coverage | None = None) -> None:
        """With a `coverage`, they are all that is known, and take the place of the other files."""
        np.save(content := io.BytesIO(), entries.astype("<i8"))
        covered = f"-{coverage.course}-{coverage.first_step}" if coverage else ""
        name = f"{self._model}-{_digest(content.getvalue())}{covered}.npy"
        self._folder.make_folder()
        (self._folder / name).overwrite(content.getvalue())
        if coverage:
            self._folder.map(lambda old: (self._folder / old).remove(), set(self._known) - {name})
        self._known = [name] if coverage else [*self._known, name]

    def _content(self, name: str) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / name).read_bytes()
        return b""


def reference_files(output: Output) -> list[StoragePath]:
    """With those that a kill has cut short. The folder may hold a user's files too."""
    return [output.reference / name for name in output.reference.names() if _FILE.match(name)]


def inherit_reference(parent: RunConfig, fork: RunConfig) -> None:
    """A fork with another precision finds none of these files its own, and computes its own values."""
    entries, _ = ReferenceFiles(replace(fork, output=parent.output)).read()
    if entries.size:
        ReferenceFiles(fork).write(entries)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
