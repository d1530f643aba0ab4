"""Resolves `train.objective`, and says how each source is read for it."""

from collections.abc import Callable, Mapping

from everstep.service.spec.changes import stages
from everstep.service.spec.data_sources import Entry
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import Objective
from everstep.workers.contract.data_config import DataKind
from everstep.workers.contract.errors import InputError

_HOLDS = {
    DataKind.TEXT: "text",
    DataKind.CHAT: "chats",
    DataKind.TOKENS: "tokens",
    DataKind.LABELLED: "tokens",
    DataKind.PAIRS: "pairs of a chosen and a rejected answer",
    DataKind.UNPAIRED: "answers with a label",
}


def choose_objective(spec: JobSpec, kinds: Callable[[], Mapping[Entry, DataKind]] = dict) -> Objective:
    """`kinds` gives what the first training sources hold, as far as that is known."""
    if spec.train.objective != "auto":
        return Objective(spec.train.objective)
    if spec.train.teacher:
        return Objective.DISTILL
    examples = {kind: entry for entry, kind in kinds().items()}
    preferences = [kind for kind in examples if kind.is_preference]
    if preferences and (others := [kind for kind in examples if not kind.is_preference]):
        one, other = (f"{examples[kind].source.path} holds {_HOLDS[kind]}" for kind in (preferences[0], others[0]))
        raise InputError(
            f"data.train mixes two kinds of data: {one}, and {other}. Train them in two jobs, or set train.objective "
            "to next_token, which trains only the chosen or desirable answers."
        )
    return Objective.KTO if DataKind.UNPAIRED in examples else Objective.DPO if preferences else Objective.NEXT_TOKEN


def with_objective(spec: JobSpec, objective: Objective) -> JobSpec:
    return spec.model_copy(update={"train": spec.train.model_copy(update={"objective": objective.value})})


def as_read_for(objective: Objective, entry: Entry, kind: DataKind) -> DataKind:
    """KTO takes each side of a pair as an example."""
    if not objective.is_preference:
        return DataKind.CHAT if kind.is_preference else kind
    if objective is Objective.KTO and kind.is_preference:
        return DataKind.UNPAIRED
    if kind is not DataKind.PAIRS:
        needs = "`chosen` and `rejected`" + ", or a `label` of true or false" * (objective is Objective.KTO)
        raise InputError(
            f"{entry.field} is {entry.source.path}, which holds {_HOLDS[kind]}, but the objective is {objective}, "
            f"whose records need {needs}. Give other data, name those columns in the source's `columns`, or set "
            "train.objective."
        )
    return kind


def notices_on_reading(objective: Objective, entry: Entry, kind: DataKind) -> list[str]:
    if objective.is_preference or not kind.is_preference:
        return []
    return [
        f"{entry.source.path} holds {_HOLDS[kind]}, but the run's objective is {objective}, so only the chosen or "
        "desirable answers are trained. DPO or KTO needs a run of its own, whose model.from may be this run's model/."
    ]


def check_objective(spec: JobSpec) -> None:
    """Refuses each setting that the resolved objective would pass over."""
    objective, trains = choose_objective(spec), [stage.train for stage in stages(spec)]
    if (objective is Objective.DISTILL) != bool(spec.train.teacher):
        problem = f"is set, but train.objective is {objective}" if spec.train.teacher else "is missing, to distill from"
        raise InputError(f"train.teacher {problem}. Set both, or neither.")
    if not objective.is_preference:
        if "beta" in spec.train.model_dump(exclude_defaults=True):
            raise InputError(f"train.beta is set, but the objective is {objective}, and not dpo or kto. Remove it.")
        return
    for name in ("z_loss", "router_z_loss"):
        if any(getattr(train, name) for train in trains):
            raise InputError(f"train.{name} is a mean over tokens, and does not go with {objective}. Remove it.")
    if spec.model.lora and spec.model.lora.dropout:
        raise InputError(
            f"model.lora.dropout is set, but {objective} trains without dropout, which its reference lacks. Remove it."
        )
    sizes = [*(train.global_batch_size for train in trains), *([ramp.start] if (ramp := spec.train.batch_ramp) else [])]
    if objective is Objective.KTO and min(sizes) < 2:
        raise InputError(
            "train.global_batch_size is 1, but KTO pairs each prompt with another example's answer. Use at least 2."
        )
    if spec.fork_from and spec.fork_from.is_dcp:
        raise InputError(
            f"fork_from is a DCP checkpoint, but the reference of {objective} is model.from. "
            "Export the checkpoint as a model, and name that in model.from."
        )
