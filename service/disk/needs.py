"""What jobs still need: to start, to resume, or to be forked."""

import bisect
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from everstep.service.runs.inputs import data_locations
from everstep.service.spec.schema import JobSpec
from everstep.service.store.disk_records import ENDED
from everstep.service.store.store import Job, Store
from everstep.workers.state import pins
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.hub import is_folder
from everstep.workers.storage.locations import canonical
from everstep.workers.storage.output import Output


def is_unfinished(job: Job) -> bool:
    return job.status.state not in ENDED


def has_taken_output(job: Job) -> bool:
    return bool(job.run_id or job.epoch)


class Needs:
    """Of all jobs, also deleted ones whose output remains."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._canonical = functools.cache(canonical)
        self._jobs = {job.id: job for job in store.output_holders()}
        self.unfinished = {job.id: job for job in self._jobs.values() if is_unfinished(job)}

    def catch_up(self) -> None:
        """With the jobs that were submitted, resumed or updated since."""
        for job in self._store.active_jobs():
            known = self._jobs.get(job.id)
            if not known or (known.plain_spec, known.acts) != (job.plain_spec, job.acts):
                for read in self._inputs_of(job):
                    bisect.insort(self._inputs, read)
            self._jobs[job.id] = self.unfinished[job.id] = job

    def by_output(self) -> dict[str, list[Job]]:
        """Each output's jobs, oldest first."""
        found: dict[str, list[Job]] = {}
        for job in sorted(self._jobs.values(), key=lambda job: job.number):
            found.setdefault(self._canonical(job.plain_spec["output"]), []).append(job)
        return found

    def readers_of(self, folder: str) -> Iterator[tuple[Job, str]]:
        """Each job that needs a model, data or code in that folder, with where that lies."""
        inside = f"{self._canonical(folder)}/"
        # "0" is the character after "/".
        first, stop = (bisect.bisect_left(self._inputs, (edge, "")) for edge in (inside, f"{inside[:-1]}0"))
        for place, job_id in dict.fromkeys(self._inputs[first:stop]):
            if _may_go_on(self._jobs[job_id]):
                yield self._jobs[job_id], place.removesuffix("/")

    def followers_of(self, output: str) -> Iterator[tuple[Job, int | None]]:
        """Each unfinished job that has yet to take a checkpoint of that output or waits for it, with any step."""
        for job in self.unfinished.values():
            spec = job.spec
            named = [(wait.output, wait.step) for wait in spec.waits if job.is_waiting]
            named += [(spec.evaluates.output, spec.evaluates.step)] if spec.evaluates else []
            yield from ((job, step) for place, step in named if self._canonical(place) == self._canonical(output))
            is_fork = spec.fork_from and self._canonical(spec.fork_from.output) == self._canonical(output)
            if spec.fork_from and is_fork and not list_checkpoints(Output(str(spec.output))):
                yield job, spec.fork_from.step

    def hub_names(self) -> set[str]:
        """Every `owner/name` or `name` that an unfinished job's spec has as a value."""
        specs = (json.dumps(job.plain_spec) for job in self.unfinished.values())
        return {name for spec in specs for name in re.findall(r'"([\w.-]+(?:/[\w.-]+)?)"', spec)}

    @functools.cached_property
    def _inputs(self) -> list[tuple[str, str]]:
        return sorted(read for job in self._jobs.values() for read in self._inputs_of(job))

    def _inputs_of(self, job: Job) -> set[tuple[str, str]]:
        """Each place, as a folder, with the job's id."""
        places = [place for act in job.acts for place in _paths_within(act.settings)]
        if not job.spec.brings_code:  # a fork of a pin has the data that the run had then
            for spec in pins.specs_at_pins(Output(job.plain_spec["output"])):
                places += _paths_within([spec.get(field) for field in ("model", "data", "changes", "milestone_job")])
        return {(f"{self._canonical(one)}/", job.id) for one in (*places, *inputs_of(job.spec)) if is_folder(one)}


def _may_go_on(job: Job) -> bool:
    """A run that cannot be found may be on a volume that is not mounted. Only deleting its output says it is gone."""
    has_had_run = has_taken_output(job) and not job.plain_spec.get("evaluates")
    return is_unfinished(job) or has_had_run or Output(job.plain_spec["output"]).record.exists()


def _paths_within(value: Any) -> list[str]:
    """At any depth, as settings can be written in several forms."""
    if isinstance(value, str):
        return [*([value] if is_folder(value) else []), *_paths_among([value])]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [path for part in parts for path in _paths_within(part)]


def inputs_of(spec: JobSpec) -> list[str]:
    """Paths, globs and hub ids. A command may name files among its arguments or in its environment."""
    named = [spec.workdir, *_paths_among([*(spec.command or ()), *spec.restart_command, *spec.env.values()])]
    if job := spec.milestone_job:
        named += [job.workdir, *_paths_among([*job.command, *job.env.values()])]
    if not spec.brings_code:
        named += [
            spec.model.source,
            spec.model.tokenizer,
            spec.model.adapter,
            spec.train.teacher,
            *(place for _, place in data_locations(spec)),
        ]
        named += [spec.fork_from.output] if spec.fork_from and spec.fork_from.is_dcp else []
    return [place for place in named if place]


def _paths_among(words: list[str]) -> list[str]:
    parts = (part for word in words for part in re.split(r"[=,\s]", word))
    return [part for part in parts if is_folder(part)]
