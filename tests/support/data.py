"""Small data, and ways to look at its batches."""

import dataclasses
import json
import struct
from pathlib import Path

import numpy as np

from everstep.service.runs.resolving import resolve
from everstep.workers.contract.data_config import DataConfig, DataKind, MixturePhase, Source, TokenCounts
from everstep.workers.data.batches import UNTRAINED, Batches
from everstep.workers.data.epochs import Epochs
from everstep.workers.data.preference_records import read_examples
from everstep.workers.data.row_tables import Cutting, rows_of
from everstep.workers.data.timetable import rows_per_epoch
from everstep.workers.data.token_cache import TokenCache
from tests.support.specs import tiny_spec

SOURCE_STRIDE = 1_000_000
TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


def numbered_config(token_counts, seq_len, **fields):
    tallies = [TokenCounts(rows_per_epoch(count, seq_len), count) for count in token_counts]
    sources = tuple(Source("", DataKind.TEXT, 0, 0, tally) for tally in tallies)
    data = DataConfig((), seq_len, sum(token_counts), None, sources=sources, mixtures=(MixturePhase(1, (1,)),))
    return dataclasses.replace(data, **fields)


def numbered(data, seed=0, shuffles_blocks=True):
    """Each token is its own place in its source, plus SOURCE_STRIDE for each source before."""
    counts = [source.tally.tokens for source in data.sources]
    caches = [TokenCache(Path(), np.arange(n) + SOURCE_STRIDE * at, np.array([n])) for at, n in enumerate(counts)]
    rows = [rows_of(cache, Cutting(data.seq_len)) for cache in caches]
    return Batches(data, [Epochs(one, seed + (at << 64), shuffles_blocks) for at, one in enumerate(rows)])


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def read_chats(path):
    return read_examples(DataKind.CHAT, path)


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


def megatron(prefix, documents, dtype="<u2", code=8):
    """Each document is two sequences."""
    lengths = np.array([[1, len(document) - 1] for document in documents], "<i4").flatten()
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    firsts = np.arange(0, len(lengths) + 1, 2, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(firsts))
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    np.concatenate(documents).astype(dtype).tofile(prefix.with_suffix(".bin"))


def resolved(folder, sources, train=None, **data):
    """One epoch, unless `train` says otherwise."""
    return resolve(tiny_spec(folder, data={"train": sources, **data}, train={"steps": None} | (train or {})), ())


def all_batches(run):
    return [run.batches.of_step(step) for step in range(1, run.config.train.steps + 1)]


def sequences(*batches):
    """The ids and labels of each sequence that trains something."""
    for batch in batches:
        for ids, labels, positions in zip(batch.input_ids, batch.labels, batch.position_ids, strict=True):
            starts = np.flatnonzero(positions == 0)[1:]
            pairs = zip(np.split(ids, starts), np.split(labels, starts), strict=True)
            yield from ((ids.tolist(), labels.tolist()) for ids, labels in pairs if (labels != UNTRAINED).any())


def trained_text(*batches):
    """Under the tokenizer of bytes."""
    return b"".join(bytes(batch.labels[batch.labels != UNTRAINED].tolist()) for batch in batches).decode()
