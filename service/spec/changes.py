"""A spec's `changes`, and the values that are in force at each step. Nothing here reads data."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from everstep.service.spec.data_sources import TRAIN, Entry, absolute_data, check_skips, entries
from everstep.service.spec.explain import explain_unknown, validated
from everstep.service.spec.schema import JobSpec, TrainSpec
from everstep.service.spec.sections import DataSpec
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.data.timetable import batch_of_step

Skips = tuple[tuple[int, int], ...]


def merged(skips: Iterable[tuple[int, int]]) -> Skips:
    found: list[tuple[int, int]] = []
    for first, last in sorted(skips):
        if found and first <= found[-1][1]:
            first, last = found[-1][0], max(last, found.pop()[1])
        found.append((first, last))
    return tuple(found)


def skips_after(wanted: Iterable[tuple[int, int]], run: RunConfig, made: int) -> Skips:
    """The skips of a run that continues `run` after step `made`. Batches that were already skipped stay skipped."""
    trained, following = batch_of_step(run.data, made), batch_of_step(run.data, made + 1)
    kept = [span for span in run.data.skip if span[0] <= following]
    for first, last in (wanted := merged(wanted)):
        left_out = sum(max(0, min(last, end) - max(first, start) + 1) for start, end in kept)
        if first <= trained and left_out <= last - first:
            nearest = f"[{trained + 1}, {max(last, trained + 1)}]"
            raise InputError(
                f"data.skip has [{first}, {last}], but the run in {run.output} has trained on a batch of those: its "
                f"step {made} took batch {trained}. The nearest range that would work is {nearest}. Or go back to a "
                f"checkpoint from before batch {first}."
            )
    return merged([*kept, *wanted])


LENGTHS = "train.steps", "train.epochs", "train.tokens"
BATCH_SIZE, WARMUP, EARLY_STOPPING = "train.global_batch_size", "train.warmup_steps", "train.early_stopping"
OF_OPTIMIZER = (
    *("train.betas", "train.eps", "train.weight_decay", "train.clip_grad_norm"),
    *("train.z_loss", "train.router_z_loss"),
)
STEERABLE = (
    *("train.lr", "train.min_lr", "train.schedule", WARMUP, "train.decay_steps", "train.wsd_decay"),
    *OF_OPTIMIZER,
    *(*LENGTHS, EARLY_STOPPING, BATCH_SIZE, TRAIN),
)


def check_one_length(train: TrainSpec) -> None:
    given = [field for field in LENGTHS if getattr(train, field.removeprefix("train."))]
    if len(given) > 1:
        raise InputError(f"{given[0]} and {given[1]} are both set, and each gives the length. Remove one.")


@dataclass(frozen=True)
class Stage:
    """The spec as it is from some step on."""

    first_step: int
    train: TrainSpec
    data: DataSpec
    changed: dict[str, Any]  # empty in the first


def stages(spec: JobSpec) -> list[Stage]:
    found = [Stage(1, spec.train, spec.data, {})]
    for change in spec.changes:
        values = _merged({f"train.{name}": value for name, value in found[-1].train}, change.set)
        train = TrainSpec(**{key.removeprefix("train."): value for key, value in values.items() if key != TRAIN})
        data = DataSpec(**dict(spec.data) | {"train": change.set[TRAIN]}) if TRAIN in change.set else found[-1].data
        found.append(Stage(change.at_step, train, data, change.set))
    return found


def may_stop_early(spec: JobSpec) -> bool:
    return any(stage.train.early_stopping for stage in stages(spec))


def until(spec: JobSpec, step: int) -> JobSpec:
    """The spec without its changes after that step."""
    return spec.model_copy(update={"changes": [change for change in spec.changes if change.at_step <= step]})


def all_entries(spec: JobSpec) -> list[Entry]:
    """The sources under `data`, and those in `changes`."""
    later = (entries(stage.data, TRAIN) for stage in stages(spec) if TRAIN in stage.changed)
    return list(dict.fromkeys(itertools.chain(entries(spec.data), *later)))


def with_change(spec: JobSpec, at_step: int, settings: Mapping[str, Any], folder: Path) -> JobSpec:
    """Adds a change, merged with any entry for the same step. Relative paths start at `folder`."""
    if spec.brings_code:
        raise InputError("changes has no effect on a job that runs its own code. Edit the code, and resume the job.")
    if spec.fork_from and spec.fork_from.step and at_step <= spec.fork_from.step:
        raise InputError(
            f"at_step is {at_step}, but the run was forked after step {spec.fork_from.step}, and past steps never "
            f"change. The nearest at_step that would work is {spec.fork_from.step + 1}."
        )
    plain, entry = spec.plain(), {"at_step": at_step, "set": checked_settings(spec, settings, folder)}
    return _in_order(validated(plain | {"changes": [*plain["changes"], entry]}))


def with_skips(spec: JobSpec, ranges: Iterable[Sequence[int]]) -> JobSpec:
    if spec.brings_code:
        raise InputError("data.skip has no effect on a job that runs its own code, which chooses its own batches.")
    plain = spec.plain()
    given = validated(plain | {"data": plain["data"] | {"skip": [*spec.data.skip, *ranges]}}).data
    check_skips(given)
    return spec.model_copy(update={"given_data": given.model_copy(update={"skip": list(merged(given.skip))})})


def with_checked_changes(spec: JobSpec, folder: Path) -> JobSpec:
    """One entry for each step, in order, with dotted keys and absolute paths."""
    changes = []
    for change in spec.changes:
        with at_step(change.at_step):
            changes.append(change.model_copy(update={"set": checked_settings(spec, change.set, folder)}))
    return _in_order(spec.model_copy(update={"changes": changes})) if changes else spec


def checked_settings(spec: JobSpec, settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Checks a change's settings, and returns plain values under dotted keys, with absolute paths."""
    given = dict(_dotted(settings))
    if (fixed := next((key for key in given if key not in STEERABLE), None)) is not None or not given:
        unchangeable = f"{fixed} cannot be changed within a run."
        problem = "set is empty." if fixed is None else explain_unknown(fixed) or unchangeable
        raise InputError(f"{problem} These can be changed: {', '.join(STEERABLE)}. For others, use fork_from.")
    train = {key.removeprefix("train."): value for key, value in given.items() if key != TRAIN}
    alone = validated({"name": spec.name, "train": train, "data": {"train": given.get(TRAIN, ".")}})
    check_one_length(alone.train)
    values = {f"train.{name}": value for name, value in alone.train.model_dump(mode="json").items()}
    return {key: absolute_data(alone.data, folder)["train"] if key == TRAIN else values[key] for key in given}


def with_mixtures(spec: JobSpec, new_mixture: Callable[[DataSpec], Any]) -> list[dict[str, Any]]:
    """The spec's `changes` as plain values, with each `data.train` in them replaced."""
    changes = [change.model_dump(mode="json") for change in spec.changes]
    for settings in (change["set"] for change in changes if TRAIN in change["set"]):
        settings[TRAIN] = new_mixture(DataSpec(train=settings[TRAIN]))
    return changes


def without_mixtures(changes: Any, stand_in: Any) -> Any:
    """Replaces each `data.train` in unchecked `changes`, and leaves any mistake in them for validation to find."""

    def replaced(change: Any) -> Any:
        if not (isinstance(change, dict) and isinstance(change.get("set"), dict)):
            return change
        return change | {"set": {key: stand_in if key == TRAIN else value for key, value in _dotted(change["set"])}}

    return list(map(replaced, changes)) if isinstance(changes, list) else changes


def check_begins_in_time(step: int, length_before: int) -> None:
    if step > length_before + 1:
        raise InputError(
            f"the run has ended by then, with step {length_before}. The nearest at_step that would work is "
            f"{length_before}, or {length_before + 1} in an entry that makes the run longer."
        )


def check_ends_after(step: int, length: int, other_fix: str = "") -> None:
    if length < step:
        raise InputError(
            f"the run would end with step {length}, before the change is in force. Set train.steps to at least "
            f"{step}{other_fix} in that entry, or move it to an earlier step."
        )


@contextlib.contextmanager
def at_step(step: int) -> Iterator[None]:
    """Says which entry an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"changes, at step {step}: {error}") from None


def _in_order(spec: JobSpec) -> JobSpec:
    by_step: dict[int, dict[str, Any]] = {}
    for change in sorted(spec.changes, key=lambda change: change.at_step):
        by_step[change.at_step] = _merged(by_step.get(change.at_step, {}), change.set)
    spec = validated(spec.plain() | {"changes": [{"at_step": step, "set": new} for step, new in by_step.items()]})
    # Lengths in epochs or tokens, and the step of a fork, are known only once the run is resolved.
    for before, stage in itertools.pairwise([] if spec.fork_from else stages(spec)):
        with at_step(stage.first_step):
            check_begins_in_time(stage.first_step, before.train.steps or stage.first_step)
            check_ends_after(stage.first_step, stage.train.steps or stage.first_step)
    return spec


def _merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    cleared = LENGTHS if any(map(new.get, LENGTHS)) else ()
    return {key: value for key, value in old.items() if key not in cleared} | dict(new)


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value and key not in STEERABLE:
            yield from _dotted(value, f"{key}.")
        else:
            yield TRAIN if key == "data" else key, value
