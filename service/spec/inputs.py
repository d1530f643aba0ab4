"""Opens what a spec points to: its data, its model and its tokenizer."""

from dataclasses import dataclass

from everstep.service.spec.changes import all_entries
from everstep.service.spec.data_samples import Sample
from everstep.service.spec.data_sources import read_template, template_file
from everstep.service.spec.model_inputs import model_files, open_model, open_tokenizer, tokenizer_files
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.config import ModelConfig
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.storage.hub import is_folder
from everstep.workers.storage.output import Output


@dataclass(frozen=True)
class Inputs:
    files: list[str]
    model: ModelConfig
    tokenizer: Tokenizer


def open_inputs(spec: JobSpec) -> Inputs:
    """Quick: it reads a sample of the data, and fetches no weights."""
    sample, template = Sample(spec), read_template(spec.data)
    sample.check_held_out_is_apart()
    model = open_model(spec.model)
    tokenizer = open_tokenizer(spec.model, model)
    if template is not None:
        tokenizer = tokenizer.with_chat_template(template)
    sample.check_with(tokenizer, model.architecture.vocab_size)
    return Inputs(sample.locations, model, tokenizer)


def sample_data(spec: JobSpec) -> list[str]:
    return Sample(spec).locations


def data_locations(spec: JobSpec) -> list[tuple[str, str]]:
    """Each path or URL under `data` and `changes`, with its field. It reads nothing."""
    named = [(entry.field, entry.source.path) for entry in all_entries(spec)]
    named.append(("data.chat_template", template_file(spec.data) or ""))
    return [(field, location) for field, location in named if is_folder(location)]


def read_locations(spec: JobSpec) -> list[str]:
    """Every local file and URL that the job would read. It lists folders, and reads only a model's index."""
    output = Output(str(spec.output))
    files = [file for entry in all_entries(spec) if is_folder(entry.source.path) for file in entry.files(output)]
    template = filter(None, [template_file(spec.data)])
    return list(map(str, [*files, *template, *model_files(spec.model), *tokenizer_files(spec.model)]))
