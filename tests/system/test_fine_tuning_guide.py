"""The fine-tuning guide's own files and commands, on the real model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.specs import ROOT, wait_for
from tests.support.system import Command, Run

pytestmark = [pytest.mark.slow, pytest.mark.long]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs/guides/fine-tune.md").read_text(), re.M | re.S)


def python(folder, script):
    return subprocess.run([sys.executable, "-c", script], cwd=folder, check=True, stdout=subprocess.PIPE, text=True)


@pytest.mark.timeout(1200)
def test_chats_become_an_sft_model_and_then_one_that_prefers_the_chosen_answers(tmp_path):
    write_data, use_model = blocks("python")
    python(tmp_path, write_data)
    for name, spec in zip(("sft.yaml", "dpo.yaml"), blocks("yaml"), strict=True):
        (tmp_path / name).write_text(spec)
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with Command(tmp_path, "".join(blocks("sh")), program=("bash", "-ec"), environment=environment) as commands:
        wait_for(lambda: commands.process.poll() is not None, "the commands", seconds=1000)
        printed = commands.log.read_text()
        assert commands.wait() == 0
    sft, dpo = Run(tmp_path / "runs/tutor"), Run(tmp_path / "runs/tutor-dpo")
    assert sft.events("evaluation")[-1]["loss"] < sft.events("evaluation")[0]["loss"]
    before, *_, after = dpo.events("evaluation")
    assert after["reward_accuracy"] == 1 > before["reward_accuracy"]
    assert after["reward_margin"] > 0.5
    assert [event["share"] for event in dpo.events("reference")][-1] == 1
    (sample,) = dpo.events("samples")[-1]["samples"]
    assert sample["text"].startswith("Good question!")
    assert sample["text"] in printed
    merged, adapted = python(tmp_path, use_model).stdout.splitlines()
    assert merged == adapted
    assert merged.startswith("Good question!")
