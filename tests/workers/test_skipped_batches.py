import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.service.runs.resolving import resolve
from everstep.workers.contract.data_config import SizePhase
from everstep.workers.data.batches import Batches, batch_of_step, without_batch_of
from everstep.workers.records.run_record import require_record
from everstep.workers.storage.json_lines import append_lines
from everstep.workers.storage.output import Output
from tests.support.data import numbered, numbered_config
from tests.support.specs import start_run, tiny_spec

DATA = numbered_config([401], seq_len=4, sizes=(SizePhase(1, 3),))
AS_FIRST_MADE = ["stupqr", "jklghi", "defvwx", "yz\x00abc", "mnoghi", "vwxyz\x00"]


@given(st.lists(st.integers(1, 8), max_size=6))
def test_skip_takes_one_batch_out_and_leaves_the_others_in_their_order(steps):
    data, numbers = DATA, list(range(1, 30))
    for step in steps:
        data = without_batch_of(data, step)
        del numbers[step - 1]
    assert [batch_of_step(data, step) for step in range(1, 12)] == numbers[:11]
    assert (numbered(data).of_step(9).input_ids == numbered(DATA).of_step(numbers[8]).input_ids).all()


def test_run_that_is_measured_in_epochs_keeps_its_length():
    data = without_batch_of(dataclasses.replace(DATA, row_limit=100), 2)
    assert [len(numbered(data).of_step(step)) for step in (33, 34, 35)] == [3, 1, 0]


@pytest.mark.parametrize(("version", "skip"), [(1, {}), (2, {"skip": [[2, 2]]})])
def test_record_of_an_earlier_format_gives_the_batches_that_it_gave(tmp_path, version, skip):
    (tmp_path / "a.txt").write_text("abcdefghijklmnopqrstuvwxyz")
    spec = tiny_spec(tmp_path, data={"train": "a.txt", "seq_len": 3}, train={"global_batch_size": 2})
    output = Output(start_run(spec).output)
    record = json.loads(output.record.read_text()) | {"version": version}
    data = record["config"]["data"]
    record["config"]["data"] = {key: data[key] for key in ("files", "seq_len", "token_count", "row_limit")} | skip
    output.record.write_text(json.dumps(record))
    append_lines(output.steps, [{"step": 1, "generation": 1}])
    for made in (Batches.of_run(require_record(output).config), resolve(spec, ()).batches):
        texts = [bytes(made.of_step(step).input_ids.flatten().tolist()).decode() for step in range(1, 6)]
        assert texts == [text for number, text in enumerate(AS_FIRST_MADE, 1) if not (skip and number == 2)][:5]
