"""Writes the model card of an export. It may be published, so it names no path, variable or record."""

from collections.abc import Sequence
from typing import Any

import yaml

from everstep.service.runs.summary import evaluations_of
from everstep.service.spec.changes import stages, until
from everstep.service.spec.data_sources import TRAIN, entries
from everstep.service.spec.schema import JobSpec
from everstep.workers.records.run_record import RunRecord
from everstep.workers.storage.hub import is_hub_id
from everstep.workers.storage.output import Output


def model_card(record: RunRecord, steps: Sequence[int], repository: str, is_adapter: bool) -> str:
    """`steps` are those of the checkpoints in the export, of which the last is the latest."""
    spec, model = until(JobSpec.model_validate(record.spec), steps[-1]), record.config.model
    base = model.source.location if model.pretrained and is_hub_id(model.source.location) else None
    sources = dict.fromkeys(entry for stage in stages(spec) for entry in entries(stage.data, TRAIN))
    data_sets = list(dict.fromkeys(entry.source.path for entry in sources if entry.is_on_hub))
    library = "peft" if is_adapter else "transformers"
    metadata: dict[str, Any] = {"library_name": library, "pipeline_tag": "text-generation"}
    metadata |= {"base_model": base} if base else {}
    metadata |= {"datasets": data_sets} if data_sets else {}
    metadata |= {"tags": ["everstep", *["lora"] * bool(spec.model.lora)]}
    origin = f"`{base}`" if base else "a model that is not on the hub" if model.pretrained else "random weights"
    others = len({entry.source.path for entry in sources}) - len(data_sets)
    data = [
        *(f"`{name}`" for name in data_sets),
        *[f"{others} source{'s' * (others > 1)} not on the hub"] * bool(others),
    ]
    facts = {"Data": ", ".join(data)} | _facts(spec, record, steps)
    lines = [
        *("---", yaml.safe_dump(metadata, sort_keys=False).strip(), "---", ""),
        *(f"# {repository.partition('/')[2]}", "", f"This model was trained with Everstep, from {origin}.", ""),
        *("## Training", "", "| setting | value |", "|---|---|"),
        *(f"| {name} | {value} |" for name, value in facts.items()),
    ]
    return "\n".join([*lines, *_evaluation(record, steps), ""])


def _facts(spec: JobSpec, record: RunRecord, steps: Sequence[int]) -> dict[str, str]:
    train, shape, now = record.config.train, record.config.model.architecture, stages(spec)[-1].train
    rate, weights = train.rate_phase(steps[-1]), ", ".join(map(str, steps))
    facts = {
        "Weights": f"{'the mean of steps' if steps[1:] else 'step'} {weights} of {train.steps}",
        "Parameters": f"{shape.parameter_count():,}",
        "Objective": train.objective.value,
        "Batch size": f"{now.global_batch_size:,}, in sequences of up to {spec.data.seq_len:,} tokens",
        "Optimizer": f"{now.optimizer}, with weight decay {now.weight_decay:g}",
        "Learning rate": f"{rate.lr:g}, {rate.schedule}, after {rate.warmup_steps:,} steps of warm-up",
        "Precision": train.precision.value,
        "Seed": str(train.seed),
    }
    facts |= {"LoRA": f"rank {shape.lora.rank}"} if shape.lora else {}
    facts |= {"Forked": f"after step {record.config.fork.step} of another run"} if record.config.fork else {}
    changed = ", ".join(str(change.at_step) for change in spec.changes)
    return facts | ({"Changed": f"at step {changed}; the values above are the last"} if changed else {})


def _evaluation(record: RunRecord, steps: Sequence[int]) -> list[str]:
    """No evaluation has seen a mean of checkpoints."""
    found = {} if steps[1:] else evaluations_of(Output(record.config.output)).get(steps[0], {})
    if "loss" not in found:
        return []
    return ["", "## Evaluation", "", f"The loss on {found['tokens']:,} held-out tokens is {found['loss']:.4f}."]
