"""What a run of the last release held out, once it is resumed and its data is read otherwise."""

import json
import os
import re
import subprocess
import sys

import pytest

from everstep.service.spec.loading import load_spec
from tests.support.data import TEMPLATE, chat, trained_text, write_lines
from tests.support.released import install_release
from tests.support.specs import write_spec
from tests.support.steering import recorded

_STARTING = """
import json, pathlib, sys
from everstep.service.spec.loading import load_spec
from tests.support.data import trained_text
from tests.support.steering import pretend_checkpoint, pretend_step, recorded

for folder in map(pathlib.Path, sys.argv[1:]):
    run = recorded(load_spec(folder / "job.yaml"))
    pretend_step(run.spec, 20)
    pretend_checkpoint(run.spec, 20)
    (folder / "held.json").write_text(json.dumps(trained_text(run.batches.held_out(range(run.batches.held_out_rows)))))
"""
RECORDS = {
    "text": lambda name: {"text": f"-{name}"},
    "chats": lambda name: chat("q", name),
    "copies": lambda name: chat("q", f"{name[0]}00{int(name[1:]) % 2}"),
    "refused": lambda name: chat("q", name) | ({"images": ["a.png"]} if name[0] == "z" else {}),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The release trained on the test split too. Its token cache is not this one."""
    root = tmp_path_factory.mktemp("released")
    install_release(root / "site")
    for kind, record in RECORDS.items():
        for split, letter in (("train", "a"), ("test", "z")):
            write_lines(root / kind / f"set/{split}.jsonl", [record(f"{letter}{n:03d}") for n in range(100)])
        data = {"train": "set", "eval": 0.1, "pack": False} | ({} if kind == "text" else {"chat_template": TEMPLATE})
        write_spec(root / kind, data=data, train={"steps": 90, "global_batch_size": 4})
    variables = {"PYTHONPATH": str(root / "site"), "EVERSTEP_CACHE": str(root / "cache")}
    command = [sys.executable, "-c", _STARTING, *(str(root / kind) for kind in RECORDS)]
    subprocess.run(command, cwd=root / "site", env=os.environ | variables, check=True)
    return root


def resumed(folder):
    """Its notice, what it holds out, and what it trains from now on."""
    run = recorded(load_spec(folder / "job.yaml"))
    (notice,) = run.notices
    held, trained = [run.batches.held_out(range(run.batches.held_out_rows))], map(run.batches.of_step, range(21, 91))
    return notice, *(set(re.findall(r"[az]\d{3}", trained_text(*batches))) for batches in (held, trained))


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_held_out_documents_stay_the_same_without_the_old_token_cache(root, kind):
    before = set(re.findall(r"a\d{3}", json.loads((root / kind / "held.json").read_text())))
    notice, held, trained = resumed(root / kind)
    assert before
    assert (held, trained) == (before, {f"a{n:03d}" for n in range(100)} - before)
    assert notice.endswith("keeps its length.")


def test_run_that_held_out_copies_of_all_that_it_trains_still_resumes(root):
    assert resumed(root / "copies")[2] == {"a000", "a001"}


def test_notice_says_when_the_held_out_documents_cannot_be_told(root):
    notice, held, trained = resumed(root / "refused")
    assert "What it held out cannot be told exactly" in notice
    assert (len(held), len(trained), held & trained) == (10, 90, set())
