"""Each start of the trainers claims a number in the output folder, and records the step that it resumes from."""

import json
import math
import time
from dataclasses import dataclass

from everstep.workers.contract.errors import InputError
from everstep.workers.storage.output import Output, check_version
from everstep.workers.storage.path import StoragePath

FORMAT_VERSION = 1
AFTER_A_SPIKE = "spike at batch"  # begins the name of a rollback that no user has asked for


class SupersededError(Exception):
    """Someone else has claimed a later generation, so the caller must not touch the run again."""


@dataclass(frozen=True)
class _Claim:
    resume_step: int
    time: float
    rollback: str | None  # the id of the operation, if it is one


class Generations:
    def __init__(self, output: Output) -> None:
        self._folder = output.generations
        self._claims = dict(self._folder.map(_read_claim, self._folder.glob("[0-9]*.json")))
        self._sent: set[bytes] = set()  # the content of each claim that this object has tried to make
        self._unanswered_step: float = math.inf  # the earliest in those that may have arrived, or may yet arrive
        self.newest = max(self._claims, default=0)

    def claim(self, resume_step: int, rollback: str | None = None) -> int:
        number = self.newest + 1
        claim, path = _Claim(resume_step, time.time(), rollback), self._place(number)
        content = json.dumps({"version": FORMAT_VERSION, "generation": number, **vars(claim)}).encode()
        self._folder.make_folder()
        # Noted first: the request may fail and yet arrive, and another thread must not take it for someone else's.
        self._sent.add(content)
        self._unanswered_step = min(self._unanswered_step, resume_step)
        try:
            path.create(content)
        except FileExistsError:
            if not self._is_own(path):
                raise SupersededError from None
            self._claims, self.newest = dict([*self._claims.items(), _read_claim(path)]), number
            return self.claim(resume_step, rollback)
        self._claims, self.newest, self._unanswered_step = {**self._claims, number: claim}, number, math.inf
        return number

    def check_current(self) -> None:
        successor = self.newest + 1
        while (path := self._place(successor)).exists() and self.newest < successor:
            if not self._is_own(path):
                raise SupersededError
            successor += 1

    def counts(self, generation: int, step: int) -> bool:
        """False for what a generation made beyond the step that any later one resumed from, or may have."""
        if generation <= self.newest and step > self._unanswered_step:
            return False
        return all(step <= claim.resume_step for number, claim in self._claims.items() if number > generation)

    def not_rolled_back(self, generation: int, step: int) -> int:
        """The last of a generation's steps up to `step` that no user has abandoned."""
        later = (claim for number, claim in self._claims.items() if number > generation and claim.rollback)
        return min([step, *(claim.resume_step for claim in later)])

    def has_rollback(self, act_id: str) -> bool:
        return any(claim.rollback == act_id for claim in self._claims.values())

    @property
    def last_rollback(self) -> int:
        return max((number for number, claim in self._claims.items() if claim.rollback), default=0)

    @property
    def ends_with_users_rollback(self) -> bool:
        """Then no trainer has started since."""
        claim = self._claims.get(self.newest)
        return bool(claim and claim.rollback and not claim.rollback.startswith(AFTER_A_SPIKE))

    def first_after(self, unix_seconds: float) -> int | None:
        return min((number for number, claim in self._claims.items() if claim.time > unix_seconds), default=None)

    @property
    def began_at(self) -> float:
        return min((claim.time for claim in self._claims.values()), default=time.time())

    def _is_own(self, claim: StoragePath) -> bool:
        return bool(self._sent) and claim.read_bytes() in self._sent

    def _place(self, generation: int) -> StoragePath:
        return self._folder / f"{generation:06d}.json"


def _read_claim(path: StoragePath) -> tuple[int, _Claim]:
    try:
        claim = json.loads(path.read_bytes())
        check_version(path, claim["version"], FORMAT_VERSION)
        return int(claim["generation"]), _Claim(int(claim["resume_step"]), claim["time"], claim.get("rollback"))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"output holds {path}, which is not the record of a generation ({error!r}). Restore the file."
        ) from None
