"""Runs of a random model on random text, made with nothing but the trainer's own dependencies."""

import dataclasses
import json
import random
import string
import uuid
from pathlib import Path

from everstep.workers.contract.architecture import Architecture, Lora, Role
from everstep.workers.contract.config import (
    ModelConfig,
    ModelSource,
    Objective,
    Precision,
    RunConfig,
    Schedule,
    TrainConfig,
)
from everstep.workers.contract.data_config import DataConfig, DataKind, Source, TokenCounts
from everstep.workers.data.fingerprints import fingerprint
from everstep.workers.data.run_rows import RunRows, RunTokens
from everstep.workers.data.timetable import completed
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.models.asking import describe, with_saved_names
from everstep.workers.records.run_record import RunRecord, write_record
from everstep.workers.storage.output import Output

_TEXT_BYTES = 1 << 20


def llama(vocab_size: int, hidden_size: int, mlp_size: int, layers: int, heads: int, kv_heads: int) -> dict:
    sizes = {"vocab_size": vocab_size, "hidden_size": hidden_size, "intermediate_size": mlp_size}
    counts = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": "llama", "rms_norm_eps": 1e-5, "rope_theta": 500_000.0, **sizes, **counts}


LLAMA_3_8B = llama(128_256, 4096, 14_336, 32, 32, 8)


def shape_of(settings: dict) -> Architecture:
    return describe(settings, {}, None, is_pretrained=False).architecture


def run_without_data(
    settings: dict, rows: int, seq_len: int, precision: Precision, deterministic: bool = False, lora_rank: int = 0
) -> RunConfig:
    shape = shape_of(settings)
    if lora_rank:
        targets = sorted({found.module.rpartition(".")[2] for found in shape.weights if found.role is Role.LINEAR})
        shape = dataclasses.replace(shape, lora=Lora(lora_rank, lora_rank, tuple(targets)))
    train = TrainConfig(
        100_000, rows, precision, 0, 1e-4, Schedule.CONSTANT, 0, 0, 0, (0.9, 0.95), 1e-8, 0.1, 1.0, deterministic
    )
    data = DataConfig((), seq_len, rows * seq_len, None)
    return RunConfig("", "", ModelConfig(ModelSource(""), False, settings, shape), data, train)


def new_run(
    folder: Path,
    settings: dict,
    rows: int,
    seq_len: int,
    precision: Precision = Precision.FP32,
    deterministic: bool = False,
    document_bytes: range | None = None,
    lora_rank: int = 0,
) -> RunConfig:
    """With `document_bytes`, its rows are packed with documents of those lengths, which are kept apart."""
    output = Output(folder / uuid.uuid4().hex)
    text = folder / f"{output.root.name}.jsonl"
    draw, documents, tokens = random.Random(0), [], 0
    while tokens < _TEXT_BYTES:
        documents.append("".join(draw.choices(string.ascii_letters, k=draw.choice(document_bytes or [_TEXT_BYTES]))))
        tokens += len(documents[-1]) + 1
    text.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    data = DataConfig((fingerprint(text),), seq_len, tokens, None, separate_documents=bool(document_bytes))
    config = run_without_data(settings, rows, seq_len, precision, deterministic, lora_rank)
    model = with_saved_names(config.model)
    config = dataclasses.replace(config, run_id=output.root.name, output=str(output.root), model=model, data=data)
    output.root.make_folder()
    Tokenizer.of_bytes().save(output.tokenizer)
    write_record(output, RunRecord({}, config))
    return config


def with_preferences(config: RunConfig, objective: Objective) -> RunConfig:
    """On pairs of random texts."""
    draw, file = random.Random(0), Path(config.output, "pairs.jsonl")

    def text() -> str:
        return "".join(draw.choices(string.ascii_letters, k=draw.randint(2, config.data.seq_len // 2 - 1)))

    pairs = ({"chosen": (prompt := text()) + text(), "rejected": prompt + text()} for _ in range(100))
    file.write_text("\n".join(map(json.dumps, pairs)))
    kind = DataKind.PAIRS if objective is Objective.DPO else DataKind.UNPAIRED
    data = dataclasses.replace(completed(config), files=(fingerprint(file),))
    source = Source("pairs", kind, 0, 1, TokenCounts(0, 0))
    source = dataclasses.replace(source, tally=RunRows(RunTokens.of_run(config), data).cut(source).tally)
    train = dataclasses.replace(config.train, objective=objective)
    return dataclasses.replace(config, data=dataclasses.replace(data, sources=(source,)), train=train)


def with_teacher(config: RunConfig) -> RunConfig:
    """A random one, whose weights are larger than the student's."""
    settings = config.model.settings | {"initializer_range": 0.1}
    shape = shape_of(settings)
    frozen = tuple(dataclasses.replace(found, is_trained=False) for found in shape.weights)
    teacher = with_saved_names(
        ModelConfig(ModelSource(""), False, settings, dataclasses.replace(shape, weights=frozen))
    )
    train = dataclasses.replace(config.train, objective=Objective.DISTILL)
    return dataclasses.replace(config, teacher=teacher, train=train)


def with_qlora(config: RunConfig) -> RunConfig:
    """And with dropout."""
    lora = Lora(4, 8, ("q_proj", "down_proj"), quantises=True, dropout=0.1)
    shape = dataclasses.replace(config.model.architecture, lora=lora)
    return dataclasses.replace(config, model=dataclasses.replace(config.model, architecture=shape))
