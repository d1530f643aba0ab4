"""Runs that are resolved and recorded, and whose steps are only pretended."""

import json

import numpy as np

from everstep.service.runs.resolving import record_run, resolve
from everstep.workers.contract.config import learning_rate
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.data.batches import Batches
from everstep.workers.records.run_record import require_record
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.pieces import Piece
from everstep.workers.storage.json_lines import append_lines
from everstep.workers.storage.output import Output
from tests.support.specs import merged, tiny_spec

DOCUMENTS = {"a": 23, "b": 7, "c": 40}
PIECE = Piece.whole("weight", (3,))


def steerable_spec(folder, **changes):
    """Each document is a row. An epoch of `a` is 6 steps, of which the last is short."""
    for name, count in DOCUMENTS.items():
        if not (path := folder / f"{name}.jsonl").exists():
            path.write_text("".join(json.dumps({"text": f"{name}{number:03d}"}) + "\n" for number in range(count)))
    fields = {"data": {"train": "a.jsonl", "seq_len": 8, "pack": False}, "train": {"global_batch_size": 4}}
    return tiny_spec(folder, **merged(fields, changes))


def mixture(**weights):
    return [{"path": f"{name}.jsonl", "weight": weight} for name, weight in weights.items()]


def recorded(spec, made=None):
    resolved = resolve(spec, (), made=made)
    Output(spec.output).root.make_folder(parents=True)
    record_run(spec, resolved)
    return resolved


def pretend_step(spec, step):
    append_lines(Output(spec.output).steps, [{"step": step, "generation": 1, "loss": None}])


def pretend_checkpoint(spec, step, generation=1):
    """Its values are its step."""

    class Source:
        def read(self, stored, part):
            return np.full(part.shape, step, np.float32)

    files = CheckpointFiles(Output(spec.output), CheckpointId(step, generation))
    files.commit([files.write_index(0, [files.write_shard(0, [PIECE], Source())])])


def course(spec, first=1):
    """The rate and the documents of each step, as a trainer finds them in the output."""
    config = require_record(Output(spec.output)).config
    batches = Batches.of_run(config)
    return [
        (
            learning_rate(config.train, step),
            [bytes(row[:4].tolist()).decode() for row in batches.of_step(step).input_ids],
        )
        for step in range(first, config.train.steps + 1)
    ]


def assert_whole_epochs(steps):
    documents = [document for _, batch in steps for document in batch]
    for name, count in DOCUMENTS.items():
        own = [document for document in documents if document[0] == name]
        epochs = [own[start : start + count] for start in range(0, len(own), count)]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)
