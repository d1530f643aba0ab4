"""`everstep export` to a stand-in for the hub, on loopback."""

import base64
import hashlib
import json

import numpy as np
import pytest
from huggingface_hub import ModelCard, constants
from safetensors.numpy import load

from everstep.workers.storage.json_lines import append_lines
from everstep.workers.storage.output import Output
from tests.support.hub import HubHandler, local_hub
from tests.support.models import save_model
from tests.support.random_checkpoints import random_checkpoint
from tests.support.specs import TINY, start_run, tiny_spec


class Repository(HubHandler):
    """The routes by which the hub's library makes a repository and commits to it. Weights go by Git LFS."""

    def do_GET(self):
        is_tree = self.path.startswith("/api/models/Org/Name/tree/")
        files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.server.files]
        self.reply(files) if is_tree else self.answer(404, b"", {})

    def do_PUT(self):
        content = self.body()
        self.server.blobs[hashlib.sha256(content).hexdigest()] = content
        self.reply({})

    def do_POST(self):
        body, address = self.body(), f"http://127.0.0.1:{self.server.server_port}"
        if self.headers.get("Authorization") != "Bearer may-write":
            self.reply({"error": "no"}, 403)
        elif self.path == "/api/repos/create":
            self.server.asked.append(json.loads(body))
            self.reply({"url": f"{address}/Org/Name"}, 409 if self.server.files else 200)
        elif "/preupload/" in self.path:
            modes = ((one["path"], one["path"].endswith(".safetensors")) for one in json.loads(body)["files"])
            files = [
                {"path": path, "uploadMode": "lfs" if big else "regular", "shouldIgnore": False} for path, big in modes
            ]
            self.reply({"files": files})
        elif self.path.endswith("/info/lfs/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{address}/blob"}}}
            self.reply({"objects": [one | actions for one in json.loads(body)["objects"]]})
        elif "/commit/" in self.path:
            self.commit(map(json.loads, body.splitlines()))
            self.reply({"commitUrl": f"{address}/Org/Name/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.reply({})

    def commit(self, lines):
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del self.server.files[value["path"]]
            elif kind != "header":
                content = self.server.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                self.server.files[value["path"]] = content

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def reply(self, document, status=200):
        self.send_response(status)
        self.send_header("Content-Length", len(content := json.dumps(document).encode()))
        self.end_headers()
        self.wfile.write(content)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "may-write")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
    with local_hub(Repository, tmp_path, monkeypatch) as server:
        server.files, server.blobs = {}, {}
        yield server


@pytest.fixture
def config(tmp_path):
    (tmp_path / "confidential.txt").write_text("Some text. " * 500)
    return start_run(tiny_spec(tmp_path, data={"train": "confidential.txt"}, env={"KEY": "confidential"}))


def test_upload_is_private_has_the_steps_weights_and_a_card_that_names_no_path(everstep, hub, config, tmp_path):
    weights, _ = random_checkpoint(config, 10)[1], random_checkpoint(config, 20)
    append_lines(Output(config.output).events, [{"kind": "evaluation", "step": 10, "loss": 3.25, "tokens": 1200}])
    done = everstep("export", config.output, "hf://Org/Name", "--step", 10, "--json")
    assert json.loads(done.out) == {"step": 10, "path": "hf://Org/Name"}
    assert hub.asked[0].get("visibility") == "private" or hub.asked[0]["private"]
    for name, values in load(hub.files["model.safetensors"]).items():
        np.testing.assert_array_equal(values, weights[name])
    card = ModelCard(text := hub.files["README.md"].decode())
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)
    for words in ("from random weights", "step 10 of 20", "| 0.001, cosine", "1,200 held-out tokens is 3.2500"):
        assert words in text
    assert not [word for word in ("confidential", str(tmp_path)) if word in text]


def test_upload_replaces_earlier_weights_and_keeps_other_files(everstep, hub, config):
    of_tokenizer = ["special_tokens_map.json", "added_tokens.json", "tokenizer.model", "additional_chat_templates/x"]
    old = ["model-00001-of-00002.safetensors", "adapter_config.json", *of_tokenizer, "LICENSE"]
    hub.files = dict.fromkeys(old, b"old")
    for step in (10, 20):
        random_checkpoint(config, step)
    assert everstep("export", config.output, "hf://Org/Name/", "--average", "10,20", "--public").status == 0
    assert [name for name, content in hub.files.items() if content == b"old"] == ["LICENSE"]
    assert "the mean of steps 10, 20" in hub.files["README.md"].decode()
    assert hub.asked[0].get("visibility") != "private"


def test_adapter_replaces_a_merged_model_and_no_file_of_either_names_a_path(everstep, hub, tmp_path):
    model = save_model(tmp_path, TINY)
    settings = tmp_path / model["from"] / "config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"_name_or_path": str(tmp_path / "earlier")}))
    config = start_run(tiny_spec(tmp_path, model=model | {"lora": {"rank": 2}}))
    random_checkpoint(config, 10)
    for options in ([], ["--adapter"]):
        assert everstep("export", config.output, "hf://Org/Name", *options).status == 0
        assert [name for name, content in hub.files.items() if str(tmp_path).encode() in content] == []
    assert ModelCard(hub.files["README.md"].decode()).data.library_name == "peft"
    everstep("export", config.output, tmp_path / "local", "--adapter")
    assert hub.files.keys() == {"README.md", *(path.name for path in (tmp_path / "local").iterdir())}
    local = json.loads((tmp_path / "local/adapter_config.json").read_text())
    assert local.pop("base_model_name_or_path") == str(settings.parent)
    assert json.loads(hub.files["adapter_config.json"]) == local


@pytest.mark.parametrize(
    ("arguments", "token", "words"),
    [
        (["hf://Name"], "may-write", "as hf://Org/Name"),
        (["hf://Org/Name", "--format", "dcp"], "may-write", "the hub takes a Hugging Face folder"),
        (["folder", "--public"], "may-write", "DEST is not on the hub"),
        (["hf://Org/Name"], "", "needs a token"),
        (["hf://Org/Name"], "may-read", "does not let this token write"),
    ],
)
def test_upload_that_cannot_work_is_refused_with_the_cause(everstep, hub, config, monkeypatch, arguments, token, words):
    random_checkpoint(config, 10)
    monkeypatch.setenv("HF_TOKEN", token)
    done = everstep("export", config.output, *arguments)
    assert (done.status, words in done.err, hub.files) == (2, True, {})
