"""A run's data and base model are its files as they were at its first start. This finds out whether they still are."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from everstep.service.runs.data_resolving import distinct_sources_of
from everstep.service.runs.records import to_start_over
from everstep.service.runs.teachers import same_teacher
from everstep.service.spec.changes import until
from everstep.service.spec.data_sources import TEMPLATE, Entry, read_template
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import ModelConfig, RunConfig
from everstep.workers.contract.data_config import DataFile
from everstep.workers.contract.errors import EverstepError, InputError
from everstep.workers.data.fingerprints import (
    SAME_TIME,
    fingerprint,
    fingerprints,
    is_as_written,
    is_sampled,
    open_location,
    version_of,
)
from everstep.workers.data.records import about
from everstep.workers.data.sources import list_files
from everstep.workers.data.summary import listed
from everstep.workers.data.timetable import completed
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.models.pretrained import needs_base_weights
from everstep.workers.models.weight_files import current_versions, open_adapter_file, same_base
from everstep.workers.state.checkpoints import steps_made
from everstep.workers.storage.output import Output


@dataclass(frozen=True)
class SameInputs:
    config: RunConfig  # with the paths, sizes and times that its files have now
    added: tuple[str, ...]  # files that its folders and globs have gained
    only_sampled: tuple[str, ...] = ()  # files that are read in place, and have moved without keeping their time

    @property
    def notices(self) -> list[str]:
        added = (
            f"These files were added after the run began, and are left out: {listed(self.added)}. "
            "To train on them, name their folder in a change of data.train."
        )
        moved = (
            f"These files have moved and have another modification time: {listed(self.only_sampled)}. "
            "They are read in place, so only their sizes and samples were compared with those that the run began with."
        )
        return [added] * bool(self.added) + [moved] * bool(self.only_sampled)


def same_inputs(spec: JobSpec, config: RunConfig, made: int) -> SameInputs:
    """Refuses any that has changed, also of those that the `changes` up to step `made` have added."""
    began = f"is not what the run in {config.output} began with"
    start_over = to_start_over(Output(config.output))
    if spec.data.chat_template is not None and not has_same_template(spec, config):
        raise InputError(
            f"{TEMPLATE} {began}: {spec.data.chat_template} has changed. Restore it to resume that run. {start_over}"
        )
    data, added = completed(config), list[str]()
    files = list(data.files)
    for entry, source in distinct_sources_of(until(spec, made), data):
        try:
            now, more = find_again(entry, data.files_of(source), Output(str(spec.output)))
        except ChangedError as error:
            raise InputError(
                f"{entry.field} {began}: {error}. Restore the data to resume that run. {start_over}"
            ) from None
        files[source.first_file : source.first_file + source.file_count] = now
        added += more
    own = {file.path for file in (*files, *data.files)}
    config = replace(config, model=_same_model(spec, config, made), data=replace(config.data, files=tuple(files)))
    config = replace(config, teacher=same_teacher(spec, config.teacher))
    pairs = zip(data.files, files, strict=True)
    moved = tuple(new.path for old, new in pairs if is_sampled(old) and not is_as_written(old, new.version))
    return SameInputs(config, tuple(path for path in added if path not in own), moved)


def have_changed(spec: JobSpec, config: RunConfig) -> bool:
    """Whether a job that has waited should read its inputs again. It compares only names, sizes and times."""
    output, data = Output(config.output), completed(config)
    try:
        is_new = not steps_made(output)
        for entry, source in (
            (entry, source) for entry, source in distinct_sources_of(spec, data) if not entry.is_on_hub
        ):
            files = data.files_of(source)
            if any(version_of(open_location(file.path)) != file.version for file in files):
                return True
            if is_new and list(entry.listing(output)[0]) != [file.path for file in files]:
                return True
        models = [one for one in (config.model, config.teacher) if one and one.base_versions]
        return any(current_versions(model) not in (None, model.base_versions) for model in models)
    except (EverstepError, OSError):
        return True  # reading them again gives the reason


def has_same_template(spec: JobSpec, config: RunConfig) -> bool:
    return read_template(spec.data) == Tokenizer.of_run(config).facts.chat_templates.get("default")


class ChangedError(Exception):
    pass


def find_again(entry: Entry, before: Sequence[DataFile], output: Output) -> tuple[list[DataFile], list[str]]:
    """The files where they are now, and those that the entry has gained. A hub data set stays at its commit."""
    if entry.is_on_hub:
        return list(before), []
    with about(entry.field):
        present = dict.fromkeys(map(str, list_files(entry.source.path, output, entry.field)))
        stayed = {file.path: file for file in fingerprints([one.path for one in before if one.path in present], before)}
        others = [path for path in present if path not in stayed]
        now = [stayed.get(file.path) or _moved(file, others) for file in before]
    for old, new in zip(before, now, strict=True):
        if old.sha256 != new.sha256:
            raise ChangedError(f"{new.path} has changed{SAME_TIME * is_sampled(old)}")
    if others:
        with contextlib.suppress(InputError):  # what was added cannot make the run's own files wrong
            chosen = entry.listing(output)[0]
            others = [path for path in others if path in chosen]
    return now, others


def _moved(file: DataFile, others: list[str]) -> DataFile:
    """Takes it out of `others`."""
    name = file.path.rpartition("/")[2]
    is_in_order = bool(others) and others[0].endswith(f"/{name}")  # as when a whole folder has moved
    for path in others if is_in_order else sorted(others, key=lambda one: not one.endswith(f"/{name}")):
        if (found := fingerprint(path, file)).sha256 == file.sha256:
            others.remove(path)
            return found
    namesake = next((path for path in others if path.endswith(f"/{name}")), None)
    raise ChangedError(f"{namesake} has changed" if namesake else f"{file.path} is gone")


def _same_model(spec: JobSpec, config: RunConfig, made: int) -> ModelConfig:
    model = replace(config.model, source=replace(config.model.source, location=spec.model.source))
    if model.adapter:
        place = replace(model.adapter.place, location=str(spec.model.adapter))
        model = replace(model, adapter=replace(model.adapter, place=place))
    if model.adapter and config.train.objective.is_preference:
        open_adapter_file(model.adapter.place, model.adapter.sha256)
    is_needed = rereads_model(config) or not (made or config.fork)
    return same_base(model) if is_needed or current_versions(model) else model


def rereads_model(config: RunConfig) -> bool:
    """After its first step: for weights that no checkpoint holds, or as the reference of any new answer."""
    return needs_base_weights(config.model) or bool(config.model.unused_tensors) or config.train.objective.is_preference
