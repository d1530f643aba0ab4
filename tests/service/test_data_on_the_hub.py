"""Data sets by name, from a small stand-in for the hub on loopback."""

import hashlib
import json
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from everstep.service.runs.resolving import record_run, resolve
from everstep.service.runs.validation import validate
from everstep.service.spec.changes import all_entries, with_change
from everstep.workers.contract.errors import InputError
from everstep.workers.data.batches import Batches
from everstep.workers.storage.hub_access import using_token
from everstep.workers.storage.json_lines import append_lines
from everstep.workers.storage.output import Output
from tests.support.data import all_batches, resolved, trained_text
from tests.support.hub import HubHandler, local_hub
from tests.support.specs import start_run, tiny_spec

FIRST, SECOND = "a" * 40, "b" * 40
CONFIGS = [
    {"config_name": "en", "data_files": [{"split": "train", "path": "en/train-*"}, {"split": "dev", "path": "en/d*"}]},
    {"config_name": "fr", "data_files": "fr/**/*.jsonl"},
]
REPOSITORIES = {
    "Org/Plain": (None, ["README.md", "data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"]),
    "Org/Loose-v1.0": (None, ["dataset_infos.json", ".hidden.jsonl", "all.jsonl"]),
    "Org/Many": (CONFIGS, ["en/train-0.jsonl", "en/dev.jsonl", "fr/a/b.jsonl"]),
    "Org/Private": (None, ["train.jsonl"]),
}


class Hub(HubHandler):
    """Each file holds one document: a dash, its own name and the first letter of its commit."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.asked.append(path)
        _, _, organisation, name, _, revision, *file = [*path.removeprefix("/api").split("/"), "", ""]
        name, commit = f"{organisation}/{name}", revision if len(revision) == 40 else self.server.head
        if name not in REPOSITORIES or ("Private" in name and self.headers["Authorization"] != "Bearer key"):
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        configs, files = REPOSITORIES[name]
        if path.startswith("/api"):
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": file, "size": 50} for file in files]}
            return self.answer(200, json.dumps(info | {"cardData": {"configs": configs}}).encode(), {})
        content = json.dumps({"text": f"-{'/'.join(filter(None, file))} {commit[0]}"}).encode()
        return self.answer(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()})


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with local_hub(Hub, tmp_path, monkeypatch) as server:
        server.head = FIRST
        yield server


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("Org/Plain", "data/train-00000-of-00001.jsonl a"),
        ("Org/Loose-v1.0", "all.jsonl a"),
        ({"path": "Org/Plain", "split": "test", "revision": SECOND}, "data/test-00000-of-00001.jsonl b"),
        ({"path": "Org/Many", "config": "en"}, "en/train-0.jsonl a"),
        ([{"path": "Org/Many", "config": "en", "split": "dev"}], "en/dev.jsonl a"),
        ({"path": "Org/Many", "config": "fr"}, "fr/a/b.jsonl a"),
    ],
)
def test_name_config_and_split_choose_the_files(tmp_path, source, text):
    assert trained_text(*all_batches(resolved(tmp_path, source, seq_len=64))) == f"{text}\0"


def test_run_keeps_its_commit_on_a_new_node_after_the_data_set_has_moved_on(tmp_path, hub, monkeypatch):
    spec = tiny_spec(tmp_path, data={"train": "Org/Plain", "eval": "Org/Plain", "seq_len": 64})
    config = start_run(spec)
    append_lines(Output(config.output).steps, [{"step": 1, "generation": 1}])
    hub.head = SECOND
    monkeypatch.setenv("EVERSTEP_CACHE", str(tmp_path / "new"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "new/hub"))
    assert trained_text(Batches.of_run(config).held_out(range(1))) == "data/test-00000-of-00001.jsonl a\0"
    assert resolve(spec, ()).config == config
    steered = resolve(with_change(spec, 5, {"data.train": [{"path": "Org/Plain", "weight": 2}]}, tmp_path), ())
    assert steered.config.data.files == config.data.files
    assert {entry.source.revision for entry in all_entries(steered.spec)} == {FIRST}
    record_run(spec, steered)
    assert resolve(spec, ()).config == config


def test_private_data_set_needs_the_token_even_after_it_was_fetched(tmp_path):
    with using_token("key"):
        assert trained_text(*all_batches(resolved(tmp_path, "Org/Private"))) == "train.jsonl a\0"
    with pytest.raises(InputError, match="a private one needs the secret HF_TOKEN"):
        resolved(tmp_path, "Org/Private")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"train": "Org/Absent"}, "data.train: Org/Absent is no file or folder here, and the hub has no such"),
        ({"train": "Org/Many"}, "has several configs: en, fr"),
        ({"train": {"path": "Org/Many", "config": "de"}}, "has no config de, only en, fr"),
        ({"eval": "Org/Loose-v1.0"}, "data.eval: Org/Loose-v1.0 has no split validation or test, only train"),
    ],
)
def test_what_the_hub_lacks_is_named(tmp_path, data, words):
    with pytest.raises(InputError, match=words):
        validate(tiny_spec(tmp_path, data=data), ())


@pytest.mark.parametrize("path", ["data/train.jsonl", "tiny/corpus", "corpus"])
def test_missing_file_is_not_looked_for_on_the_hub(tmp_path, hub, path):
    with pytest.raises(InputError, match="which does not exist"):
        validate(tiny_spec(tmp_path, data={"train": path}), ())
    assert hub.asked == []
