"""The pre-training guide at a small size: its own specs and commands, with a stand-in for lm-evaluation-harness."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from everstep.service.spec.documents import parse_document
from tests.support.specs import ROOT, TINY, merged

PAGE = (ROOT / "docs/guides/pre-train.md").read_text()
MILESTONES = {"base": [30, 60, 90], "cool-down": [100], "long-context": [102]}
_HARNESS = """
import argparse, json, pathlib

parser = argparse.ArgumentParser()
for option in ("--model_args", "--tasks", "--output_path"):
    parser.add_argument(option, required=True)
given = parser.parse_args()
model = pathlib.Path(given.model_args.removeprefix("pretrained="))
assert (model / "model.safetensors").exists()
step = json.loads((model / "everstep.json").read_text())["step"]
results = {"results": {given.tasks: {"acc,none": step / 1000, "acc_stderr,none": 0.1}}, "date": 1}
pathlib.Path(given.output_path, "results_now.json").write_text(json.dumps(results))
"""


def write_files(folder, most_devices):
    """`folder` stands for /shared. Each thousand steps become one."""
    for number, source in enumerate(("web", "code", "books"), 1):
        (data := folder / "data" / source).mkdir(parents=True)
        texts = (" ".join(map(str, range(start, start + 30 * number, number))) for start in range(1000))
        (data / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for name, content in (("tiny/config.json", json.dumps(TINY)), ("evals/lm_eval", f"#!{sys.executable}{_HARNESS}")):
        (folder / name).parent.mkdir()
        (folder / name).write_text(content)
    (folder / "evals/lm_eval").chmod(0o755)
    for text in re.findall(r"^```yaml\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL):
        text = re.sub(r"(steps?: \d+)000\b", r"\1", text).replace("/shared", str(folder))
        spec = parse_document(text.replace("eval: 0.0001", "eval: 0.01").encode(), "the guide")
        small = {
            "model": {"from": str(folder / "tiny"), "tokenizer": "bytes"},
            "data": {"seq_len": spec["data"]["seq_len"] // 256},
            "train": {"global_batch_size": 4},
            "resources": {"devices": {"min": 1, "max": most_devices}, "spares": 0},
            "milestone_job": {"env": {"PATH": f"{folder}/evals:{os.defpath}"}},
        }
        (folder / f"{spec['name']}.yaml").write_text(yaml.safe_dump(merged(spec, small)))


def start_commands(folder, url, token):
    """Runs them in one shell, and returns that process. It reads the scores once its input is closed."""
    pattern = r"^## {}\n.*?^```sh\n(.*?)^```"
    start, follow, scores = (
        re.search(pattern.format(name), PAGE, re.MULTILINE | re.DOTALL)[1]
        for name in ("Start it", "Follow it", "Read the scores")
    )
    script = f"{start}{follow}cat\n{scores}"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"EVERSTEP_URL": url, "EVERSTEP_TOKEN": token, "PATH": path, "no_proxy": "127.0.0.1"}
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    return subprocess.Popen(
        command, cwd=folder, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def is_over(folder, client, shell):
    """Whether each phase has an event for each of its evaluations, or the commands have failed."""
    if not (folder / "final-model").exists():
        return shell.poll() is not None
    phases = (job for job in jobs_in(folder, client) if job["name"] in MILESTONES)
    events = (event for job in phases for event in client.feed(job["id"], "events").read())
    return sum("scores" in event["kind"] for event in events) >= sum(map(len, MILESTONES.values()))


def jobs_in(folder, client):
    return [job for job in client.jobs() if job["output"].startswith(f"{folder}/")]


def assert_all_is_done(folder, client, shell):
    printed, jobs = shell.communicate(timeout=60)[0], jobs_in(folder, client)
    assert shell.returncode == 0, printed
    names = [*MILESTONES, *(f"{name} step {step}" for name, steps in MILESTONES.items() for step in steps)]
    assert sorted((job["name"], job["state"]) for job in jobs) == sorted((name, "succeeded") for name in names)
    before = 0
    for name, milestones in MILESTONES.items():
        steps = list(client.steps(next(job["id"] for job in jobs if job["name"] == name)))
        assert [step["step"] for step in steps] == list(range(before + 1, milestones[-1] + 1))
        scores = {step["step"]: step["scores"] for step in steps if "scores" in step}
        assert scores == {step: {"hellaswag/acc": step / 1000} for step in milestones}
        before = milestones[-1]
    assert '"reason": "It waits for' in printed
    assert '{"step":30,"scores":{"hellaswag/acc":0.03}}' in printed
    assert json.loads((folder / "final-model/config.json").read_text())["max_position_embeddings"] == 128
