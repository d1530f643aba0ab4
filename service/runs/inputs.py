"""Opens what a spec points to: its data, its model and its tokenizer."""

from dataclasses import dataclass

from everstep.service.runs.adapters import check_adapters_tokens
from everstep.service.runs.data_samples import Sample
from everstep.service.runs.model_inputs import (
    adapter_files,
    check_seq_len,
    check_vocabulary,
    model_files,
    model_notices,
    open_tokenizer,
    open_trained_model,
    tokenizer_files,
    tokenizer_source,
)
from everstep.service.runs.teachers import TEACHER, open_teacher, teacher_spec
from everstep.service.spec.changes import all_entries
from everstep.service.spec.data_sources import distinct, read_template, template_file
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import ModelConfig, ModelSource, Objective
from everstep.workers.data.sources import list_files
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.storage.hub import is_folder
from everstep.workers.storage.output import Output


@dataclass(frozen=True)
class Inputs:
    sample: Sample
    model: ModelConfig
    tokenizer: Tokenizer
    tokenizer_source: ModelSource | None
    notices: list[str]
    teacher: ModelConfig | None = None


def open_inputs(spec: JobSpec) -> Inputs:
    """Quick: it reads a sample of the data, and of the weights only their headers."""
    sample, template = Sample(spec), read_template(spec.data)
    sample.check_held_out_is_apart()
    model = open_trained_model(spec)
    check_seq_len(model, spec.data.seq_len)
    source = tokenizer_source(spec.model, model.source)
    tokenizer = open_tokenizer(spec.model, source, model.settings)
    check_vocabulary(tokenizer, model.architecture.vocab_size)
    check_adapters_tokens(model, tokenizer, spec.model.trust_remote_code)
    if template is not None:
        tokenizer = tokenizer.with_chat_template(template)
    sample.check_with(tokenizer, model.architecture.vocab_size)
    teacher = open_teacher(spec, model.architecture, tokenizer) if sample.objective is Objective.DISTILL else None
    return Inputs(sample, model, tokenizer, source, model_notices(model, spec.data.seq_len), teacher)


def data_locations(spec: JobSpec) -> list[tuple[str, str]]:
    """Each path or URL under `data` and `changes`, with its field. It reads nothing."""
    named = [(entry.field, entry.source.path) for entry in distinct(all_entries(spec))]
    named.append(("data.chat_template", template_file(spec.data) or ""))
    return [(field, location) for field, location in named if is_folder(location)]


def model_locations(spec: JobSpec) -> list[tuple[str, str]]:
    """The same for its model, its tokenizer, its adapter and its teacher."""
    named = {"model.from": spec.model.source, "model.tokenizer": spec.model.tokenizer, TEACHER: spec.train.teacher}
    named["model.lora.from"] = spec.model.adapter
    return [(field, location) for field, location in named.items() if location and is_folder(location)]


def read_locations(spec: JobSpec) -> list[str]:
    """Every local file and URL that the job would read. It lists folders, and reads only a model's index."""
    output = Output(str(spec.output))
    local = (entry for entry in distinct(all_entries(spec)) if is_folder(entry.source.path))
    files = [file for entry in local for file in list_files(entry.source.path, output, entry.field)]
    template = filter(None, [template_file(spec.data)])
    models = filter(None, [spec.model, teacher_spec(spec)])
    of_models = [file for model in models for file in (*model_files(model), *tokenizer_files(model))]
    return list(map(str, [*files, *template, *of_models, *adapter_files(spec.model)]))
