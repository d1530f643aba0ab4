"""From a file or a request's body to a spec whose paths are absolute."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from everstep.service.domain.privacy import commands_of
from everstep.service.spec.changes import check_one_length, with_checked_changes
from everstep.service.spec.data_sources import absolute_data
from everstep.service.spec.documents import MAX_BYTES, parse_document, parse_value
from everstep.service.spec.explain import validated
from everstep.service.spec.limits import check_limits
from everstep.service.spec.milestones import about_milestone_job, milestone_spec
from everstep.service.spec.schema import DeviceRange, JobSpec
from everstep.workers.contract.errors import InputError
from everstep.workers.own_code.commands import command_of_rank
from everstep.workers.storage.hub import is_hub_id
from everstep.workers.storage.locations import is_within
from everstep.workers.storage.paths import absolute_location, lasting_location

_BARE_FIELDS = {"model": "from", "data": "train"}


def load_spec(path: Path, settings: Sequence[str] = ()) -> JobSpec:
    """`settings` are the `a.b=value` of `--set`."""
    return parse_spec(load_document(path, settings), path.absolute().parent)


def load_document(path: Path, settings: Sequence[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"the spec {path} cannot be read: {error.strerror}. Give a YAML or JSON file.") from None
    return document_of(content, str(path), settings)


def document_of(content: bytes, origin: str, settings: Sequence[str]) -> dict[str, Any]:
    document = _as_mapping(parse_document(content, origin), origin)
    for setting in settings:
        _apply_setting(document, setting)
    return document


def parse_spec(document: Any, folder: Path) -> JobSpec:
    """Relative paths start at `folder`."""
    document = _as_mapping(document, "the spec")
    # `train:` with nothing under it is an empty section.
    sections = ("env", "train", "parallel", "resources", "checkpoint", "health", "tracking", "changes")
    document = {key: value for key, value in document.items() if value is not None or key not in sections}
    spec = validated(document)
    check_kind(spec)
    spec = with_checked_changes(_with_absolute_paths(spec, folder), folder)
    _check_across_fields(spec)
    return spec


def _as_mapping(document: Any, origin: str) -> dict[str, Any]:
    if not isinstance(document, dict):
        problem = "is empty" if document is None else "is not a mapping of fields"
        raise InputError(f"{origin} {problem}. A spec needs at least name, model and data.")
    return document


def _apply_setting(document: dict[str, Any], setting: str) -> None:
    field, equals, text = setting.partition("=")
    if not (equals and field):
        raise InputError(f"--set {setting} has no field and value. Write it as --set train.lr=3e-4.")
    set_field(document, field, parse_value(field, text))


def set_field(document: dict[str, Any], field: str, value: Any) -> None:
    if field in _BARE_FIELDS and isinstance(value, str | list):  # the rest of the section stays
        field = f"{field}.{_BARE_FIELDS[field]}"
    *sections, name = field.split(".")
    for section in sections:
        present = document.get(section)
        if not isinstance(present, dict):
            document[section] = {_BARE_FIELDS[section]: present} if present and section in _BARE_FIELDS else {}
        document = document[section]
    document[name] = value


def _check_across_fields(spec: JobSpec) -> None:
    train, devices = spec.train, spec.resources.devices
    check_one_length(train)
    check_limits(spec)
    if spec.health.on_spike != "rollback" and "max_rollbacks" in spec.health.model_dump(exclude_defaults=True):
        raise InputError("health.max_rollbacks is set, but health.on_spike is not rollback. Set that, or remove this.")
    if spec.fork_from and spec.fork_from.output == spec.output:
        raise InputError(f"fork_from.output is {spec.output}, this job's own output. Give the fork another output.")
    if (fork := spec.fork_from) and fork.generation is not None and (fork.step is None or fork.wait or fork.is_dcp):
        raise InputError("fork_from.generation needs fork_from.step, and does not go with wait or format dcp.")
    _check_waits(spec)
    if devices == 0 and (not spec.command or spec.resources.gpu or spec.resources.spares):
        why = "beside resources.gpu or resources.spares" if spec.command else "without a command"
        raise InputError(f"resources.devices cannot be 0 {why}. Make it at least 1, or leave it at auto.")
    if spec.milestone_job:
        with about_milestone_job():
            check_kind(evaluation := milestone_spec(spec))
            _check_across_fields(evaluation)
    if train.micro_batch_size != "auto" and train.micro_batch_size > spec.largest_batch_size:
        raise InputError(
            f"train.micro_batch_size is {train.micro_batch_size}, more than train.global_batch_size of "
            f"{spec.largest_batch_size}. Lower it, or leave it at auto."
        )
    if isinstance(devices, DeviceRange) and devices.max is not None and devices.min > devices.max:
        raise InputError(f"resources.devices has min {devices.min} above max {devices.max}. Lower min, or raise max.")
    for name, value in spec.env.items():
        if not name or "=" in name or "\0" in name + value:
            raise InputError(f"env has {name!r}, which no environment can hold. Remove any = or NUL from it.")


def _check_waits(spec: JobSpec) -> None:
    if spec.fork_from and spec.fork_from.wait and spec.fork_from.is_dcp:
        raise InputError("fork_from.wait is set, but a DCP checkpoint is no job's output. Name its job in wait_for.")
    if spec.evaluates and spec.evaluates.output == spec.output:
        raise InputError(f"evaluates.output is {spec.output}, this job's own output. Give the job another output.")
    if any(wait.output == spec.output for wait in spec.wait_for):
        raise InputError(f"wait_for names {spec.output}, this job's own output, so it would never start. Remove it.")


def _with_absolute_paths(spec: JobSpec, folder: Path) -> JobSpec:
    def folder_or_hub_id(field: str, location: str) -> str:
        absolute = absolute_location(field, location, folder)
        is_to_come = any(is_within(absolute, wait["output"]) for wait in plain["wait_for"])
        return location if is_hub_id(location) and not (is_to_come or os.path.exists(absolute)) else absolute

    plain = spec.plain()
    plain["output"] = lasting_location("output", spec.output or f"runs/{spec.name}", folder)
    for wait in plain["wait_for"]:
        wait["output"] = lasting_location("wait_for", wait["output"], folder)
    if spec.evaluates:
        plain["evaluates"]["output"] = lasting_location("evaluates.output", spec.evaluates.output, folder)
    if job := plain["milestone_job"]:
        job["workdir"] = absolute_location("milestone_job.workdir", job["workdir"] or ".", folder)
    if spec.brings_code:
        return validated(plain | {"workdir": absolute_location("workdir", spec.workdir or ".", folder)})
    if spec.fork_from:
        plain["fork_from"]["output"] = lasting_location("fork_from.output", spec.fork_from.output, folder)
    model = plain["model"]
    model["from"] = folder_or_hub_id("model.from", model["from"])
    if model["tokenizer"] not in (None, "bytes"):
        model["tokenizer"] = folder_or_hub_id("model.tokenizer", model["tokenizer"])
    if adapter := spec.model.adapter:
        model["lora"]["from"] = folder_or_hub_id("model.lora.from", adapter)
    if teacher := spec.train.teacher:
        plain["train"]["teacher"] = folder_or_hub_id("train.teacher", teacher)
    plain["data"] = absolute_data(spec.data, folder)
    return validated(plain)


_ONLY_FOR_MODELS = (
    *("model", "data", "train", "parallel", "changes", "fork_from", "milestone_job", "checkpoint.keep_every_steps"),
    *("health.verify_every_steps", "health.on_spike", "health.on_non_finite", "tracking.norms_every_steps"),
    "checkpoint.keep_best",
)


_NOT_FOR_RAY_TRAIN = ("checkpoint.every_steps", "checkpoint.keep")


def check_kind(spec: JobSpec) -> None:
    """A job has a model and data, or code, and no field that only the other kind heeds."""
    if spec.resume_command and not spec.command:
        how = "Ray Train resumes from its own checkpoints" if spec.ray_train else "there is no command to start again"
        raise InputError(f"resume_command is set, but {how}. Remove it.")
    if spec.evaluates and not spec.command:
        raise InputError("evaluates is set, but there is no command to give the model to. Add one, or remove it.")
    if not spec.brings_code:
        for field, value in (("model", spec.given_model), ("data", spec.given_data)):
            if value is None:
                raise InputError(f"{field} is missing. Add it, or give a command in place of model and data.")
        if spec.workdir:
            raise InputError("workdir is set, but there is no command or ray_train to run in it. Remove it.")
        return
    if spec.command and spec.ray_train:
        raise InputError("command and ray_train are both set, and each says what to run. Remove one.")
    if str(spec.checkpoint.every_steps).endswith("%"):
        raise InputError(
            "checkpoint.every_steps is a share, but the steps of your own code are not known. Give a number."
        )
    given, kind = spec.model_dump(exclude_defaults=True), "command" if spec.command else "ray_train"
    for field in (*_ONLY_FOR_MODELS, *(_NOT_FOR_RAY_TRAIN if spec.ray_train else ())):
        section, _, name = field.partition(".")
        if section in given and (not name or name in given[section]):
            raise InputError(f"{field} has no effect on a job that runs its own {kind}. Remove one of the two.")
    for field, command in commands_of(spec.plain()).items():
        command_of_rank(command, field)
