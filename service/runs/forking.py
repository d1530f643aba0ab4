"""What a fork may differ in, and what it takes from its parent."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from everstep.service.runs.course import auto_lr, check_outlasts_parent, expected_steps
from everstep.service.runs.dcp import dcp_folders
from everstep.service.runs.inputs import Inputs
from everstep.service.runs.model_inputs import open_tokenizer, open_trained_model, tokenizer_source
from everstep.service.runs.objectives import with_objective
from everstep.service.runs.pinning import at_commits, pinned_record
from everstep.service.spec.changes import LENGTHS, skips_after, stages, until, with_skips
from everstep.service.spec.data_sources import TRAIN, entries
from everstep.service.spec.fields import shown
from everstep.service.spec.schema import ForkSpec, JobSpec
from everstep.workers.contract.architecture import Lora
from everstep.workers.contract.config import (
    CoolDown,
    Fork,
    ModelConfig,
    Objective,
    RunConfig,
    Schedule,
    SourcePlace,
    WarmupStart,
    learning_rate,
)
from everstep.workers.contract.data_config import DataConfig
from everstep.workers.contract.errors import DamagedStateError, InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.data.row_tokens import row_tokens_until, rows_until
from everstep.workers.data.timetable import Timetable, completed
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.models.weight_files import fingerprinted
from everstep.workers.records.run_record import RunRecord, read_any_record, require_record
from everstep.workers.state import pins
from everstep.workers.state.checkpoint_files import MANIFEST, CheckpointFiles
from everstep.workers.state.checkpoints import choose_checkpoint, find_checkpoint, list_checkpoints, remove_files
from everstep.workers.state.pins import holding
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output


@dataclass(frozen=True)
class Origin:
    """What a fork must agree with. It is known before the parent has begun."""

    spec: JobSpec
    model: ModelConfig
    tokenizer: Tokenizer
    output: str

    def check_fits(self, spec: JobSpec, inputs: Inputs, step: int, is_format_3: bool = False) -> None:
        run, own, theirs = f"the run in {self.output}", inputs.tokenizer, self.tokenizer
        if (own.vocabulary, own.end_id) != (theirs.vocabulary, theirs.end_id):
            raise InputError(f"model.tokenizer is not that of {run}, whose weights know no other. Use the same.")
        self._check_model(spec, inputs.model, run, is_format_3)
        check_outlasts_parent(stages(spec)[-1].train.steps or step + 1, step)
        for change in until(spec, step).changes:
            for key in [*change.set, *(LENGTHS if change.set.keys() & LENGTHS else ())]:
                name = key.removeprefix("train.")
                if name != key and getattr(spec.train, name) != getattr(self.spec.train, name):
                    raise _replaced(key, change.at_step)

    def _check_model(self, spec: JobSpec, model: ModelConfig, run: str, is_format_3: bool) -> None:
        old = self.model
        if _without_dropout(model.architecture.lora) != _without_dropout(old.architecture.lora):
            lora = self.spec.plain()["model"]["lora"]
            raise InputError(f"model.lora is not that of {run}, which is {shown(lora)}. Use the same.")
        if _frozen_by(spec, model) != _frozen_by(self.spec, old):
            raise InputError(
                f"model.freeze and model.train_only do not freeze the same weights as in {run}, whose checkpoints hold "
                "only what it trains. Use the same, or export the model and start a new run from that."
            )
        if model.architecture.uses_muon != old.architecture.uses_muon:
            raise InputError(
                f"train.optimizer is not that of {run}, which is {self.spec.train.optimizer}, and a fork goes on with "
                "its optimizer's state. Use the same, or export the model and start a new run from that."
            )
        shapes = [
            {found.name: found.in_module(found.shape) for found in one.architecture.parameters()}
            for one in (old, model)
        ]
        if is_format_3:  # such a run also trained the parameters that text never reaches
            shapes[0] = {
                name: shape for name, shape in shapes[0].items() if name in shapes[1] or not model.unused_tensors
            }
        if name := next((name for name in shapes[0] | shapes[1] if shapes[0].get(name) != shapes[1].get(name)), None):
            keys = [key for key in old.settings | model.settings if old.settings.get(key) != model.settings.get(key)]
            raise InputError(
                f"model differs from that of {run} in {', '.join(keys)}, so {name} would be "
                f"{shapes[1].get(name, 'absent')} and not {shapes[0].get(name, 'absent')}. A fork keeps the shape of "
                "every parameter. Correct model.from or model.overrides."
            )


@dataclass(frozen=True)
class Parent:
    spec: JobSpec
    config: RunConfig
    checkpoint: CheckpointId

    def inherited_by(self, spec: JobSpec) -> JobSpec:
        """Returns the fork's spec with the parent's commits, its passed skips, and any preference objective."""
        skips = skips_after(spec.data.skip, self.config, self.checkpoint.step)
        spec = with_skips(at_commits(spec, self.config.revisions), skips)
        objective = self.config.train.objective
        return with_objective(spec, objective) if objective.is_preference and spec.train.objective == "auto" else spec

    def check_fits(self, spec: JobSpec, inputs: Inputs) -> None:
        origin = Origin(self.spec, self.config.model, Tokenizer.of_run(self.config), self.config.output)
        origin.check_fits(spec, inputs, self.checkpoint.step, is_format_3=self.config.transformers_version == "")
        self._check_base(spec, inputs.model)
        self.check_objective(inputs.sample.objective)

    def check_objective(self, objective: Objective) -> None:
        theirs = self.config.train.objective
        if objective is not theirs and (objective.is_preference or theirs.is_preference):
            raise InputError(
                f"The objective is {objective}, and that of the run in {self.config.output} is {theirs}. A fork keeps "
                "the reference and the optimizer's state of its parent. To go on as it did, set train.objective to "
                f"{theirs}. Otherwise remove fork_from, and name that run's model in model.from."
            )

    def check_checkpoint(self) -> None:
        with self._reading_checkpoint() as files:
            files.check()

    def fork(self, spec: JobSpec, data: DataConfig, places: Sequence[SourcePlace], given: int) -> Fork:
        """`data` has the fork's own sources, which count as having `given` so many rows."""
        step, old, earlier = self.checkpoint.step, completed(self.config), self.config.fork
        past = next((change for change in until(spec, step).changes if TRAIN in change.set), None)
        if past and _first_mixture(spec, data) != _first_mixture(self.spec, old):
            raise _replaced(TRAIN, past.at_step)
        timetable, known = Timetable(old), {old.contents_of(source) for source in old.sources}
        return replace(
            self.outline(spec),
            places=(*places, *(place for place in (earlier.places if earlier else ()) if place.contents not in known)),
            drawn=timetable.drawn_until(step),
            counted=given * rows_until(old, step) // max(1, timetable.rows_until(step)),  # skipped batches do not count
        )

    def outline(self, spec: JobSpec) -> Fork:
        """The fork without its position in the data."""
        step, train = self.checkpoint.step, self.config.train
        return Fork(
            step=step,
            places=(),
            drawn=0,
            counted=0,
            warmup_steps=train.rate_phase(step).warmup_steps,
            cool_down=self._cool_down(spec),
            warmup_start=self._warmup_start(spec),
            lr=learning_rate(train, max(1, step)),
            row_tokens=row_tokens_until(completed(self.config), self.config.fork, step),
            longest_seq_len=self.config.longest_seq_len,
        )

    def copy_checkpoint(self, output: Output) -> None:
        with self._reading_checkpoint() as files, holding(Output(self.config.output), self.checkpoint):
            CheckpointFiles(output, CheckpointId(self.checkpoint.step, 0)).copy_from(files)

    @contextlib.contextmanager
    def _reading_checkpoint(self) -> Iterator[CheckpointFiles]:
        try:
            yield CheckpointFiles(Output(self.config.output), self.checkpoint)
        except DamagedStateError as error:
            raise InputError(
                f"fork_from: the checkpoint of step {self.checkpoint.step} is damaged: {error}. Fork from another step."
            ) from None

    def _check_base(self, spec: JobSpec, model: ModelConfig) -> None:
        old, run = self.config.model, f"the run in {self.config.output}"
        known = replace(model, base_sha256=old.base_sha256, base_versions=old.base_versions)
        is_same = functools.cache(lambda: _base(fingerprinted(known), spec) == _base(old, self.spec))
        is_alike = (model.settings, _adapter_of(model)) == (old.settings, _adapter_of(old))
        if self.config.train.objective.is_preference and not (is_same() and is_alike):
            raise InputError(
                f"model.from does not give the reference of {run}, which a fork inherits. Use the same model.from, "
                "model.revision, model.init, model.overrides and model.lora.from."
            )
        if (old.architecture.lora or _frozen_by(self.spec, old)) and not is_same():
            raise InputError(
                f"model.from does not give the frozen weights of {run}, whose checkpoints hold only what it trains. "
                "Use the same model.from, model.revision, model.init and, with random weights, train.seed and "
                "model.scaled_init."
            )

    def _warmup_start(self, spec: JobSpec) -> WarmupStart:
        """A fork warms up again if it gives the warm-up another length, or goes on past the end of its parent."""
        step = self.checkpoint.step
        phase, wanted = self.config.train.rate_phase(step), stages(until(spec, step))[-1].train.warmup_steps
        is_over = step >= self.config.train.steps and phase.rate(step) < phase.lr
        if isinstance(wanted, str) and wanted not in ("auto", stages(until(self.spec, step))[-1].train.warmup_steps):
            raise InputError(
                f"train.warmup_steps is {wanted}, but a fork's own warm-up needs a number of steps. Give one."
            )
        if (
            not wanted
            or isinstance(wanted, str)
            or step < max(1, phase.warmup_end)
            or (wanted == phase.warmup_steps and not is_over)
        ):
            return phase.warmup_start
        return WarmupStart(step, phase.rate(step))

    def _cool_down(self, spec: JobSpec) -> CoolDown | None:
        step = self.checkpoint.step
        old, new = (stages(until(one, step))[-1].train for one in (self.spec, spec))
        is_same = (new.schedule, new.decay_steps, new.wsd_decay) == (old.schedule, old.decay_steps, old.wsd_decay)
        last, own = self.config.train.rate_phase(step).steps, completed(self.config)
        if new.tokens:
            ends_sooner = new.tokens <= row_tokens_until(own, self.config.fork, last - 1)
        else:
            ends_sooner = new.steps is not None and new.steps < last
        if is_same and not (new.schedule is Schedule.WSD and ends_sooner):
            return self.config.fork.cool_down if self.config.fork else None
        if new.schedule not in (Schedule.WSD, Schedule.LINEAR):
            return None
        lr = auto_lr(self.spec) if old.lr == "auto" else old.lr
        return CoolDown(step, lr, learning_rate(self.config.train, max(1, step)))


def open_parent(spec: JobSpec) -> Parent | None:
    if spec.fork_from is None or spec.fork_from.is_dcp:
        return None
    output = Output(spec.fork_from.output)
    try:
        if not output.record.exists() and dcp_folders(output.root):
            raise InputError(
                f"fork_from.output is {output.root}, which holds a DCP checkpoint. Its metadata is a pickle, so "
                "reading it can run code. If you trust it, set fork_from.format to dcp."
            )
        if not output.record.exists():
            raise InputError(f"fork_from.output is {output.root}, which holds no run. Give the `output` of a job.")
        checkpoint, record = _checkpoint_to_fork(output, spec.fork_from)
        record = pinned_record(record)
    except OSError as error:
        raise InputError(f"fork_from.output {output.root} cannot be read: {error.strerror}.") from None
    return Parent(JobSpec.model_validate(record.spec), record.config, checkpoint)


def _checkpoint_to_fork(output: Output, fork: ForkSpec) -> tuple[CheckpointId, RunRecord]:
    """A pinned checkpoint that a rollback has abandoned comes with the record of the run that made it."""
    record, generations = require_record(output), Generations(output)
    current = list_checkpoints(output, generations)
    meant = [
        found
        for found in (*pins.abandoned(output, generations), *current)
        if found.step == fork.step and fork.generation in (None, found.generation)
    ]
    if not meant and fork.generation is not None:
        raise InputError(
            f"fork_from.generation is {fork.generation}, but {output.root} keeps no checkpoint of step {fork.step} of "
            "that generation. Leave it out."
        )
    if not meant or meant[-1] in current:
        return choose_checkpoint(output, current, fork.step, "fork_from.step"), record
    if not (
        (copy := pins.record_at_pin(output, meant[-1])) and isinstance(then := read_any_record(output, copy), RunRecord)
    ):
        raise InputError(
            f"fork_from.step is {fork.step}, which an earlier release rolled back, so its place in the data is not "
            "known. Fork from another step."
        )
    return meant[-1], then


def check_fits_coming_parent(spec: JobSpec, inputs: Inputs, parent: JobSpec) -> None:
    """As far as the spec of a parent tells, whose checkpoint is yet to come."""
    assert spec.fork_from
    if parent.brings_code:
        raise InputError(f"fork_from.output is {parent.output}, whose job runs its own code, and cannot be forked.")
    if parent.model.trust_remote_code and not spec.model.trust_remote_code:
        return  # the fork's owner has not agreed to run that code
    try:
        model = open_trained_model(parent)
        tokenizer = open_tokenizer(parent.model, tokenizer_source(parent.model, model.source), model.settings)
    except InputError:  # it may wait for its model too, or have another login to the hub
        return
    last = stages(parent)[-1].train.steps if parent.fork_from else expected_steps(parent, None)
    Origin(parent, model, tokenizer, str(parent.output)).check_fits(spec, inputs, spec.fork_from.step or last or 0)


def clear_for_fork(output: Output) -> None:
    """Clears a run that ran no step. Its checkpoint is another fork's, and its claims would set a new one aside."""
    files = sorted(output.checkpoints.glob("step-*/*"), key=lambda path: not path.name.endswith(MANIFEST))
    remove_files(list(itertools.chain(files, output.generations.glob("*.json"))))
    output.checkpoints.remove_if_empty()


def _replaced(field: str, step: int) -> InputError:
    return InputError(
        f"{field} would have no effect, as the entry of changes for step {step} replaces it before the fork begins. "
        "Set it in that entry, or remove the entry."
    )


def _first_mixture(spec: JobSpec, data: DataConfig) -> list[tuple[str, float | None]]:
    pairs = zip(entries(spec.data, TRAIN), data.sources, strict=False)
    return [(data.contents_of(source), entry.source.weight) for entry, source in pairs]


def _without_dropout(lora: Lora | None) -> Lora | None:
    return lora and replace(lora, dropout=0)


def _adapter_of(model: ModelConfig) -> str | None:
    return model.adapter.place.revision or model.adapter.sha256 if model.adapter else None


def _frozen_by(spec: JobSpec, model: ModelConfig) -> set[str]:
    weights = model.architecture.weights if spec.model.freeze or spec.model.train_only else ()
    return {found.name for found in weights if not found.is_trained}


def _base(model: ModelConfig, spec: JobSpec) -> tuple[object, ...]:
    if model.pretrained:
        return model.source.revision, model.base_sha256
    return spec.train.seed, spec.model.scaled_init, model.architecture.init_std


@contextlib.contextmanager
def holding_parent(spec: JobSpec) -> Iterator[None]:
    """Keeps the checkpoint that a fork begins with, while the fork waits and reads its data."""
    with contextlib.ExitStack() as stack:
        if spec.fork_from and not Output(str(spec.output)).checkpoints.exists():
            with contextlib.suppress(InputError, OSError):  # which resolving explains
                output = Output(spec.fork_from.output)
                stack.enter_context(holding(output, find_checkpoint(output, spec.fork_from.step)))
        yield
