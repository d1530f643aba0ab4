"""Runs of a random Llama on random text, made with nothing but the trainer's own dependencies."""

import random
import string
import uuid
from pathlib import Path

from everstep.workers.contract.architecture import Architecture, Rope
from everstep.workers.contract.config import ModelConfig, ModelSource, Precision, RunConfig, Schedule, TrainConfig
from everstep.workers.contract.data_config import DataConfig
from everstep.workers.data.fingerprints import fingerprint
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.storage.output import Output, RunRecord

_TEXT_BYTES = 1 << 20


def llama(vocab_size: int, hidden_size: int, mlp_size: int, layers: int, heads: int, kv_heads: int) -> Architecture:
    sizes = vocab_size, hidden_size, mlp_size, layers, heads, kv_heads, hidden_size // heads
    return Architecture(*sizes, 1e-5, 0.02, tied=False, pad_token_id=None, rope=Rope("default", 500_000))


def new_run(
    folder: Path,
    shape: Architecture,
    rows: int,
    seq_len: int,
    precision: Precision = Precision.FP32,
    deterministic: bool = False,
) -> RunConfig:
    text, output = folder / "text.txt", Output(folder / uuid.uuid4().hex)
    text.write_text("".join(random.Random(0).choices(string.ascii_letters, k=_TEXT_BYTES)))
    data = DataConfig((fingerprint(text),), seq_len, _TEXT_BYTES + 1, None)
    train = TrainConfig(
        100_000, rows, precision, 0, 1e-4, Schedule.CONSTANT, 0, 0, 0, (0.9, 0.95), 1e-8, 0.1, 1.0, deterministic
    )
    config = RunConfig(output.root.name, str(output.root), ModelConfig(ModelSource(""), False, {}, shape), data, train)
    output.root.make_folder()
    Tokenizer.of_bytes().save(output.tokenizer)
    output.write_record(RunRecord({}, config))
    return config
