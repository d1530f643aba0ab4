"""Writes into a spec what its run resolved by looking around: commits on the hub, precision, objective, fork step."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from everstep.service.runs.data_resolving import sources_of
from everstep.service.spec.changes import with_mixtures
from everstep.service.spec.schema import JobSpec
from everstep.service.spec.sections import SourceSpec
from everstep.workers.contract.config import ModelSource, Revision, RunConfig
from everstep.workers.data.timetable import completed
from everstep.workers.records.run_record import RunRecord
from everstep.workers.storage.hub_datasets import HUB_PREFIX


def with_revisions(config: RunConfig, spec: JobSpec, tokenizer: ModelSource | None = None) -> RunConfig:
    """Notes the commit of all that it has from the hub. `spec` is the one that it was resolved from."""
    data, model = completed(config), config.model.source
    found = [Revision(spec.model.source, spec.model.revision, model.revision)] if model.revision else []
    if tokenizer and tokenizer.revision and tokenizer != model:
        found.append(Revision(tokenizer.location, spec.model.tokenizer_revision, tokenizer.revision))
    for entry, source in sources_of(spec, data):
        if (location := data.files_of(source)[0].path).startswith(HUB_PREFIX):
            commit = location.partition("@")[2].partition("/")[0]
            found.append(Revision(HUB_PREFIX + entry.source.path, entry.source.revision or "main", commit))
    named = (revision for revision in found if revision.asked != revision.commit)
    return dataclasses.replace(config, revisions=tuple(dict.fromkeys([*config.revisions, *named])))


def pinned_record(record: RunRecord) -> RunRecord:
    """An earlier release stored the spec as it was given."""
    spec = JobSpec.model_validate(record.spec)
    config = with_revisions(record.config, spec)
    return RunRecord(pinned(spec, config).plain(), config)


def pinned(spec: JobSpec, config: RunConfig) -> JobSpec:
    plain = at_commits(spec, config.revisions).plain()
    if spec.train.precision == "auto":
        plain["train"]["precision"] = config.train.precision.value
    if spec.train.objective == "auto":
        plain["train"]["objective"] = config.train.objective.value
    if spec.fork_from and spec.fork_from.step is None and config.fork:
        plain["fork_from"]["step"] = config.fork.step
    return JobSpec.model_validate(plain)


def at_commits(spec: JobSpec, revisions: Sequence[Revision]) -> JobSpec:
    commits = {(revision.name, revision.asked): revision.commit for revision in revisions}
    plain, pin = spec.plain(), functools.partial(_pinned_sources, commits)
    plain["model"]["revision"] = commits.get((spec.model.source, spec.model.revision), spec.model.revision)
    if (tokenizer := spec.model.tokenizer) not in (None, spec.model.source) or spec.model.tokenizer_revision != "main":
        asked = spec.model.tokenizer_revision
        plain["model"]["tokenizer_revision"] = commits.get((str(tokenizer), asked), asked)
    plain["data"] |= {field: pin(plain["data"][field]) for field in ("train", "eval")}
    plain["changes"] = with_mixtures(spec, lambda data: pin(data.model_dump(mode="json")["train"]))
    return JobSpec.model_validate(plain)


def _pinned_sources(commits: dict[tuple[str, str], str], given: Any) -> Any:
    if isinstance(given, list):
        return [_pinned_sources(commits, item) for item in given]
    if not isinstance(given, str | dict):
        return given
    source = SourceSpec(path=given) if isinstance(given, str) else SourceSpec(**given)
    commit = commits.get((HUB_PREFIX + source.path, source.revision or "main"))
    return source.model_dump(mode="json") | {"revision": commit} if commit else given
