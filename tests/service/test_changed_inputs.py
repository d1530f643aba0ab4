"""A run's data and base model are its files as they were at its first start. `validate` and `run` agree on that."""

import os

import pytest

from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.workers.agent.node_setup import prepare_node
from everstep.workers.contract.errors import InputError
from everstep.workers.data import fingerprints
from everstep.workers.data.token_cache import tokens_folder
from everstep.workers.records.run_record import require_record
from everstep.workers.storage.output import Output
from tests.support.data import all_batches, trained_text
from tests.support.models import save_model
from tests.support.specs import TINY, tiny_spec
from tests.support.steering import pretend_checkpoint, pretend_step, recorded


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setenv("EVERSTEP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.txt").write_text("Some words. " * 100)
    spec = recorded(tiny_spec(tmp_path, model=save_model(tmp_path, TINY), data={"train": "set"})).spec
    pretend_step(spec, 4)
    return spec


def assert_both_refuse(spec, words):
    for action in (validate, resolve):
        with pytest.raises(InputError, match=words):
            action(spec, ())


def test_edited_or_removed_data_is_refused(spec, tmp_path):
    (tmp_path / "set/a.txt").write_text("Same length " * 100)
    assert_both_refuse(spec, r"set/a\.txt has changed")
    (tmp_path / "set/a.txt").rename(tmp_path / "set/b.txt")
    assert_both_refuse(spec, r"set/a\.txt is gone")


def test_replaced_base_model_is_refused(spec, tmp_path):
    save_model(tmp_path, TINY | {"initializer_range": 0.03})
    assert_both_refuse(spec, "the weights in .* have changed since the run began")


def test_only_a_file_whose_size_or_time_changed_is_hashed_again(spec, tmp_path, monkeypatch):
    hashed, digest = [], fingerprints.hashlib.file_digest
    monkeypatch.setattr(fingerprints.hashlib, "file_digest", lambda *given: hashed.append(1) or digest(*given))
    assert (validate(spec, ()).resumes, len(hashed)) == (True, 0)
    os.utime(tmp_path / "set/a.txt", (1, 1))
    assert (validate(spec, ()).resumes, len(hashed)) == (True, 1)


def test_damaged_token_cache_is_made_again(spec):
    before = trained_text(*all_batches(resolve(spec, ())))
    tokens = max((path for path in tokens_folder().rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    tokens.write_bytes(tokens.read_bytes().replace(b"w", b"x"))
    assert trained_text(*all_batches(resolve(spec, ()))) == before


def test_node_with_another_transformers_is_refused(spec, monkeypatch):
    monkeypatch.setattr("everstep.workers.agent.node_setup.version_of", lambda _: "4.0.0")
    with pytest.raises(InputError, match=r"this node has transformers 4\.0\.0"):
        prepare_node(require_record(Output(spec.output)).config)


def test_fork_from_a_damaged_checkpoint_is_refused_by_validate(spec, tmp_path):
    pretend_checkpoint(spec, 4)
    (shard,) = (tmp_path / "out/checkpoints").rglob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    fork = spec.model_copy(update={"output": str(tmp_path / "fork")}).plain() | {"fork_from": {"output": "out"}}
    with pytest.raises(InputError, match="fork_from: the checkpoint of step 4 is damaged"):
        validate(tiny_spec(tmp_path, **fork), ())
