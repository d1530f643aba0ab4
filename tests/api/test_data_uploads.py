import shutil

import numpy as np

from everstep.api import Client
from everstep.service.runs.resolving import resolve
from everstep.service.spec.loading import load_spec
from tests.support.data import TEMPLATE, chat, megatron, write_lines
from tests.support.specs import write_spec


def test_every_source_and_the_template_travel_with_the_job(served, jobs, tmp_path, monkeypatch):
    laptop = tmp_path / "laptop"
    write_lines(laptop / "chats.jsonl", [chat("q", "a"), chat("r", "b")])
    write_lines(laptop / "held.jsonl", [chat("s", "c")])
    (laptop / "t.jinja").write_text(TEMPLATE)
    megatron(laptop / "tokens", [[5, 6, 0], [7, 0]])
    sources = [{"path": "chats.jsonl", "weight": 2}, {"path": "tokens", "weight": 1}]
    write_lines(laptop / "later.jsonl", [chat("t", "d")])
    data = {"train": sources, "eval": ["held.jsonl"], "chat_template": "t.jinja"}
    spec = write_spec(laptop, output=None, data=data, changes=[{"at_step": 3, "set": {"data.train": "later.jsonl"}}])
    local = resolve(load_spec(spec), ()).batches
    monkeypatch.setenv("EVERSTEP_TOKEN", Client().create_token("ann")["token"])  # who may not read the laptop's folder
    job = Client().submit_file(spec)
    shutil.rmtree(laptop)
    remote = resolve(jobs.get(job["id"]).spec, ()).batches
    assert all(np.array_equal(remote.of_step(step).labels, local.of_step(step).labels) for step in (2, 3))
    assert np.array_equal(remote.held_out(range(1)).labels, local.held_out(range(1)).labels)
