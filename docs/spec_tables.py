"""Writes the tables of spec.md from the schema, and those of terms.md from the table of terms. Usage: make docs"""

import json
import re
from pathlib import Path

from everstep.service.spec.explain import Schema, all_fields, describe
from everstep.service.spec.terms import Term, all_terms

PAGE = Path(__file__).with_name("spec.md")
TERMS_PAGE = PAGE.with_name("terms.md")
_GENERATED = re.compile(r"(?<=<!-- make docs writes from here -->\n).*(?=<!-- to here -->)", re.DOTALL)
_SECTIONS = ("model", "data", "train", "parallel", "resources", "checkpoint", "health", "tracking")
_LIKE_DATA_TRAIN = "data.eval."
_LINKS = {
    "output": "output.md",
    "priority": "scheduling.md#making-room",
    "env": "access.md#own-code",
    "secrets": "access.md#secrets",
    "fork_from": "steering.md#fork_from",
    "fork_from.wait": "chains.md#waiting-for-a-job",
    "wait_for": "chains.md#waiting-for-a-job",
    "milestone_job": "chains.md#evaluating-milestones",
    "evaluates": "chains.md#evaluating-milestones",
    "command": "own-code.md#commands",
    "resume_command": "own-code.md#restarts",
    "ray_train": "own-code.md#ray-train",
    "changes": "steering.md#changes",
    "model.from": "models.md",
    "model.lora": "models.md#lora",
    "model.lora.quantize": "models.md#qlora",
    "model.freeze": "models.md#freezing",
    "model.lora.from": "models.md#going-on-from-an-adapter",
    "model.new_tokens": "models.md#new-tokens",
    "model.trust_remote_code": "models.md#what-differs-between-models",
    "data.train": "data.md",
    "data.train.weight": "data.md#mixtures",
    "data.train.name": "data.md#names",
    "data.train.max_epochs": "data.md#caps-on-epochs",
    "data.train.text_column": "data.md#records",
    "data.train.dtype": "data.md#files-with-no-header",
    "data.eval": "data.md#held-out-data",
    "data.eval_tokens": "data.md#eval-sets",
    "data.pack": "data.md#rows",
    "data.train.columns": "data.md#other-column-names",
    "train.samples": "models.md#samples",
    "train.objective": "objectives.md",
    "train.teacher": "objectives.md#distillation",
    "train.batch_ramp": "data.md#steps",
    "train.micro_batch_size": "planning.md#what-auto-picks",
    "train.optimizer": "parallelism.md#muon",
    "train.early_stopping": "models.md#early-stopping",
    "checkpoint.keep_best": "models.md#the-best-step",
    "train.precision": "parallelism.md#precision-and-kernels",
    **{f"parallel.{axis}": "parallelism.md" for axis in ("tp", "pp", "cp", "ep")},
    "parallel.zero": "parallelism.md#zero",
    "parallel.schedule": "parallelism.md#pipelines",
    "parallel.recompute": "parallelism.md#memory",
    "parallel.offload": "parallelism.md#memory",
    "resources.labels": "scheduling.md#labels",
    "resources.spares": "faults.md#changing-size",
    "checkpoint.every_steps": "faults.md#checkpoints",
    "checkpoint.keep": "steering.md#which-checkpoints-stay",
    "health.hang_timeout": "faults.md#hangs",
    "health.verify_every_steps": "faults.md#silent-corruption",
    "health.on_spike": "steering.md#spikes",
    "health.on_non_finite": "faults.md#nan",
    "tracking.tensorboard": "tracking.md",
}


def current_page() -> str:
    fields = {path: field for path, field in all_fields().items() if not path.startswith(_LIKE_DATA_TRAIN)}
    text = _table({path: field for path, field in fields.items() if path.split(".")[0] not in _SECTIONS})
    for section in _SECTIONS:
        text += f"### `{section}`\n\n{fields[section]['description']}\n"
        text += _table({path: field for path, field in fields.items() if path.startswith(f"{section}.")})
    return _GENERATED.sub(lambda _: text, PAGE.read_text())


def _table(fields: dict[str, Schema]) -> str:
    rows = "".join(f"| {' | '.join(_cells(path, field))} |\n" for path, field in fields.items())
    return f"\n| field | takes | default | meaning |\n|---|---|---|---|\n{rows}\n"


def _cells(path: str, field: Schema) -> list[str]:
    default = field.get("default")
    shown = f"`{default if isinstance(default, str) else json.dumps(default)}`" if "default" in field else "required"
    takes = re.sub(r"a mapping with [\w, ]+?(?= or |$)", "a mapping", describe(field))
    return [
        f"[`{path}`]({_LINKS[path]})" if path in _LINKS else f"`{path}`",
        takes.replace(" that is not empty", "").removesuffix(" or null"),
        shown.replace("`null`", "none"),
        " ".join(field["description"].split()).replace("<", "&lt;"),
    ]


def current_terms_page() -> str:
    text = "\n## Settings and their fields\n\n| topic | other trainers call it | spec field |\n|---|---|---|\n"
    text += "".join(_term_row(term) for term in all_terms() if term.fields)
    text += "\n## Settings with no counterpart\n\n| topic | other trainers call it | in Everstep |\n|---|---|---|\n"
    text += "".join(_term_row(term) for term in all_terms() if not term.fields)
    return _GENERATED.sub(lambda _: f"{text}\n", TERMS_PAGE.read_text())


def _term_row(term: Term) -> str:
    tools_by_names: dict[tuple[str, ...], list[str]] = {}
    for tool, names in term.names.items():
        tools_by_names.setdefault(names, []).append(tool)
    theirs = "<br>".join(f"{', '.join(tools)}: {_code(names)}" for names, tools in tools_by_names.items())
    return f"| {term.topic} | {theirs} | {'. '.join(filter(None, [_code(term.fields), term.note]))} |\n"


def _code(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    PAGE.write_text(current_page())
    TERMS_PAGE.write_text(current_terms_page())
