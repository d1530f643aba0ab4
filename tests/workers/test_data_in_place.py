"""A large source of Megatron's files is trained where it lies, and gives what its copy would."""

import os

import numpy as np
import pytest

from benchmarks.scale import sparse_megatron
from everstep.service.runs.resolving import resolve
from everstep.workers.contract.errors import InputError
from everstep.workers.data import fingerprints, in_place
from everstep.workers.data.batches import UNTRAINED, Batches, prepare_data
from tests.support.data import all_batches, megatron, resolved
from tests.support.specs import start_run, tiny_spec
from tests.support.steering import pretend_checkpoint, recorded


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVERSTEP_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Each token occurs once."""
    monkeypatch.setattr(in_place, "_MOST_COPIED_BYTES", 0)
    monkeypatch.setattr(in_place, "_STRETCH_TOKENS", 16)
    monkeypatch.setattr(fingerprints, "_SAMPLE_BYTES", 1)
    (folder := tmp_path / "corpus").mkdir()
    documents = np.split(np.arange(1, 301), [2, 30, 33, 100, 128, 130, 200, 290])
    megatron(folder / "a", documents[:4])
    megatron(folder / "b", documents[4:], dtype="<i4", code=4)
    return folder


def is_copied(tmp_path):
    return bool(list((tmp_path / "cache").rglob("tokens.bin")))


def labels(batches):
    return {token for batch in batches for token in batch.labels[batch.labels != UNTRAINED].tolist()}


@pytest.mark.parametrize("data", [{}, {"separate_documents": True}, {"pack": False}])
def test_rows_and_their_origins_are_those_of_a_copy(tmp_path, corpus, monkeypatch, data):
    def seen():
        run = resolved(tmp_path, "corpus", seq_len=7, **data)
        arrays = [
            [array.tolist() for array in (batch.input_ids, batch.labels, batch.position_ids)]
            for batch in all_batches(run)
        ]
        return arrays, [run.batches.origins(step + 1) for step in range(len(arrays))], run.config.data.sources[0].tally

    where_it_lies = seen()
    assert not is_copied(tmp_path)
    monkeypatch.setattr(in_place, "_MOST_COPIED_BYTES", 1 << 30)
    assert seen() == where_it_lies
    assert is_copied(tmp_path)


def test_start_reads_and_keeps_little_of_eight_billion_tokens(tmp_path):
    def bytes_read():
        with open("/proc/self/io") as counts:
            return int(counts.readline().split()[1])

    sparse_megatron(tmp_path / "tokens", 8000, 1_000_000)
    spec = tiny_spec(tmp_path, data={"train": "tokens", "eval": 0.01, "separate_documents": True})
    resolve(tiny_spec(tmp_path), ())  # which imports what is needed
    before, config = bytes_read(), start_run(spec)
    prepare_data(config)
    assert len(Batches.of_run(config).of_step(1)) == 8
    assert bytes_read() - before < 20_000_000
    assert config.data.sources[0].tally.tokens + config.data.held_out[0].tally.tokens == 8_000_000_000
    assert config.data.held_out[0].tally.tokens == pytest.approx(80_000_000, rel=0.02)


def test_id_outside_the_vocabulary_is_named_when_its_row_is_read(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr("everstep.workers.data.token_files._BLOCK_TOKENS", 5)  # all that `validate` looks at
    megatron(corpus / "c", [[1] * 50, [2, 331, 3]])
    run = resolved(tmp_path, "corpus")
    with pytest.raises(InputError, match=r"c\.bin has the id 331 as token 52, outside .* vocabulary of 331"):
        all_batches(run)


@pytest.mark.parametrize("name", ["b.bin", "b.idx"])
def test_file_that_is_edited_is_named_by_a_trainer_a_node_and_a_resume(tmp_path, corpus, name):
    spec = tiny_spec(tmp_path, data={"train": "corpus", "separate_documents": True})
    batches = Batches.of_run(config := start_run(spec))
    pretend_checkpoint(spec, 1)
    with open(corpus / name, "r+b") as file:
        file.seek(4 if name == "b.bin" else 36)  # where no sample lies
        file.write(b"\7")
    os.utime(corpus / name, (1, 1))
    for action in (lambda: [batches.of_step(1), batches.of_step(2)], lambda: prepare_data(config)):
        with pytest.raises(InputError, match=f"{name} has changed since the run began"):
            action()
    with pytest.raises(InputError, match=f"{name} has changed .*modification time"):
        resolve(spec, ())


def test_run_resumes_after_its_files_are_moved_or_get_other_permissions(tmp_path, corpus):
    spec = tiny_spec(tmp_path, data={"train": "corpus"})
    first = Batches.of_run(start_run(spec)).of_step(2).input_ids
    pretend_checkpoint(spec, 1)
    (corpus / "a.bin").chmod(0o444)
    assert np.array_equal(resolve(spec, ()).batches.of_step(2).input_ids, first)
    os.utime(corpus.rename(tmp_path / "moved") / "a.bin", (1, 1))
    moved = resolve(tiny_spec(tmp_path, data={"train": "moved"}), ())
    assert (moved.resumes, np.array_equal(moved.batches.of_step(2).input_ids, first)) == (True, True)
    assert f"another modification time: {tmp_path}/moved/a.bin. " in moved.notices[0]


def test_tokens_that_do_not_end_where_their_index_does_are_refused(tmp_path, corpus):
    (corpus / "a.bin").write_bytes((corpus / "a.bin").read_bytes()[:-2])
    with pytest.raises(InputError, match=r"a\.bin is damaged or cut short"):
        resolved(tmp_path, "corpus")


@pytest.mark.parametrize("was_copied", [False, True])
def test_fork_on_one_of_the_files_reads_it_as_its_parent_did_and_keeps_its_held_out_tokens_out(
    tmp_path, corpus, monkeypatch, was_copied
):
    monkeypatch.setattr(in_place, "_MOST_COPIED_BYTES", 1 << 30 if was_copied else 0)
    data = {"train": "corpus", "eval": 0.3, "seq_len": 7}
    parent = recorded(tiny_spec(tmp_path, data=data))
    pretend_checkpoint(parent.spec, 1)
    held_out = labels([parent.batches.held_out(range(100))])
    monkeypatch.setattr(in_place, "_MOST_COPIED_BYTES", 0 if was_copied else 1 << 30)
    changes = {"output": str(tmp_path / "fork"), "fork_from": {"output": "out"}}
    fork = resolve(tiny_spec(tmp_path, data=data | {"train": "corpus/b"}, **changes), ())
    trained = labels(fork.batches.of_step(step) for step in range(2, 21))
    assert (max(held_out) > 100, len(trained) > 50, trained & held_out) == (True, True, set())
    assert is_copied(tmp_path) == was_copied


def test_run_says_that_a_named_held_out_source_is_not_compared(tmp_path, corpus):
    (notice,) = resolved(tmp_path, "corpus/a", {"warmup_steps": 0}, eval="corpus/b").notices
    assert "is read in place" in notice
