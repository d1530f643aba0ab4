"""Each start of the trainers claims a number in the output folder, and records the step that it resumes from."""

import json
import time

from everstep.workers.contract.errors import InputError
from everstep.workers.storage.files import create_file
from everstep.workers.storage.output import Output, check_version

FORMAT_VERSION = 1


class SupersededError(Exception):
    """Someone else has claimed a later generation, so the caller must not touch the run again."""


class Generations:
    def __init__(self, output: Output) -> None:
        self._folder = output.generations
        self._resume_steps: dict[int, int] = {}
        for path in self._folder.glob("[0-9]*.json"):
            try:
                claim = json.loads(path.read_bytes())
                check_version(path, claim["version"], FORMAT_VERSION)
                self._resume_steps[int(claim["generation"])] = int(claim["resume_step"])
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f"output holds {path}, which is not the record of a generation ({error!r}). Restore the file."
                ) from None
        self.newest = max(self._resume_steps, default=0)

    def claim(self, resume_step: int) -> int:
        number = self.newest + 1
        claim = {"version": FORMAT_VERSION, "generation": number, "resume_step": resume_step, "time": time.time()}
        self._folder.mkdir(exist_ok=True)
        # Set first: another thread must not take this very claim for someone else's.
        self.newest = number
        try:
            create_file(self._folder / _file_name(number), json.dumps(claim).encode())
        except OSError as error:
            self.newest = number - 1
            if isinstance(error, FileExistsError):
                raise SupersededError from None
            raise
        self._resume_steps = {**self._resume_steps, number: resume_step}
        return number

    def check_current(self) -> None:
        successor = self.newest + 1
        if (self._folder / _file_name(successor)).exists() and self.newest < successor:
            raise SupersededError

    def counts(self, generation: int, step: int) -> bool:
        """False for what a generation made beyond the step that any later one resumed from."""
        return all(step <= resumed for number, resumed in self._resume_steps.items() if number > generation)


def _file_name(generation: int) -> str:
    return f"{generation:06d}.json"
