"""The rows of a source, estimated from its start, against those that it turns out to have."""

import gzip
import random
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from everstep.service.runs.data_estimate import estimate_sources
from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.workers.data import sizes
from everstep.workers.data.tokenizer import Tokenizer
from tests.support.data import TEMPLATE, chat, megatron, write_lines
from tests.support.specs import tiny_spec
from tests.support.steering import mixture, steerable_spec


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("corpus"), random.Random(0)
    texts = [chance.randbytes(chance.randrange(100, 400)).hex() for _ in range(3000)]
    records = [{"url": "x" * 200, "text": text} for text in texts]
    write_lines(folder / "a.jsonl", records)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress((folder / "a.jsonl").read_bytes(), 1))
    (folder / "a.txt").write_text("é".join(texts))
    for shard in range(20):
        write_lines(folder / f"part-{shard}.jsonl", records[: 10 * shard + 5])
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(records), folder / "a.parquet")
    with pyarrow.ipc.new_stream(folder / "a.arrow", table.schema) as stream:
        stream.write_table(table, 500)
    write_lines(folder / "chats.jsonl", [chat("q", text[: len(text) // 8]) for text in texts[:400]])
    write_lines(folder / "ids.jsonl", [{"input_ids": list(text.encode())} for text in texts[:400]])
    np.save(folder / "a.npy", np.ones(50_000, np.uint16))
    megatron(folder / "m", [[1] * 500] * 100)
    return folder


@pytest.mark.parametrize(
    "data",
    [
        *({"train": name} for name in ("a.jsonl", "a.jsonl.gz", "a.txt", "part-*", "a.parquet", "a.arrow")),
        *({"train": name} for name in ("ids.jsonl", "a.npy", "m")),
        {"train": "a.jsonl", "pack": False, "seq_len": 512, "eval": 0.5},
        {"train": "chats.jsonl", "chat_template": TEMPLATE, "seq_len": 512},
        {"train": "chats.jsonl", "chat_template": TEMPLATE, "pack": False, "seq_len": 80, "too_long": "drop"},
    ],
    ids=lambda data: f"{data['train']}-{len(data)}",
)
def test_estimate_is_near_the_rows_that_tokenising_gives(folder, monkeypatch, data):
    monkeypatch.setattr(sizes, "_UNPACKED_BYTES", 1 << 20)
    run = resolve(tiny_spec(folder, data=data), ())
    ((rows, _),) = estimate_sources(run.spec, Tokenizer.of_bytes().with_chat_template(TEMPLATE), 331)
    assert rows == pytest.approx(run.config.data.sources[0].tally.rows, rel=0.1)


def test_validation_says_when_a_warm_up_outlasts_a_run_in_epochs(tmp_path):
    def notes(warmup_steps):
        sources = [*mixture(a=1, b=0), {"path": "c.jsonl", "weight": 1, "max_epochs": 0.5}]
        train = {"steps": None, "epochs": 2, "warmup_steps": warmup_steps}
        return validate(steerable_spec(tmp_path, data={"train": sources}, train=train), ()).notes

    assert re.search("ends at step 18, but the run ends at about step 17", *notes(18))
    assert not notes(17)
