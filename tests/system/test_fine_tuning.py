"""The three-line spec, on a real model and real chats."""

import json
import math
import os
import signal

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from everstep.workers.data.batches import Batches
from tests.support.data import sequences
from tests.support.reference import losses_of
from tests.support.specs import SHARED, needs_shared, wait_for
from tests.support.system import Command, Run

pytestmark = [pytest.mark.slow, pytest.mark.long, needs_shared]


def finish_through_a_kill(command, run):
    run.advance(2)
    forks = [process for process in command.processes() if "everstep.workers.trainer.forked" in process.cmdline()]
    os.kill(max(forks, key=psutil.Process.create_time).pid, signal.SIGKILL)
    wait_for(lambda: command.process.poll() is not None, "the end", seconds=600)
    assert command.wait() == 0
    assert run.events("recovered")[0]["source"] == "memory"
    assert "Warning" not in command.log.read_text()


@pytest.mark.parametrize(
    ("name", "corpus"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "glaive_toolcall_en_demo.json"),
        ("distilbert/distilgpt2", "c4_demo.jsonl"),
        ("EleutherAI/pythia-70m", "c4_demo.jsonl"),
    ],
)
def test_published_model_has_the_tokens_and_first_loss_of_transformers(tmp_path, name, corpus):
    path, is_chat = SHARED / "data/corpora" / corpus, "glaive" in corpus
    without_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"] * ("gpt2" in name), 0)
    model = {"from": name, "overrides": without_dropout}
    data, train = {"train": str(path), "seq_len": 384 if is_chat else 128}, {"steps": 5, "global_batch_size": 1}
    spec = {"name": "real", "model": model, "data": data, "train": train, "resources": {"devices": 1}}
    (tmp_path / "job.yaml").write_text(json.dumps(spec))
    run = Run(tmp_path / "runs/real")
    with Command(tmp_path, "run", "job.yaml") as command:
        finish_through_a_kill(command, run)
    batch, tokenizer = Batches.of_run(run.config).of_step(1), AutoTokenizer.from_pretrained(name)
    if is_chat:
        for ids, _ in sequences(batch):
            assert tokenizer(tokenizer.decode(ids))["input_ids"] == ids
            assert tokenizer.decode(ids).startswith("<|im_start|>system\n")
    else:
        texts = [json.loads(line)["text"] + tokenizer.eos_token for line in path.read_text().splitlines()]
        stream = np.concatenate(tokenizer(texts)["input_ids"])
        assert batch.input_ids[0].astype(stream.dtype).tobytes() in stream.tobytes()
    loss, _ = losses_of(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), batch)
    assert run.steps()[0]["loss"] == pytest.approx(loss.item() / batch.trained_tokens, rel=1e-5)
    _, report = AutoModelForCausalLM.from_pretrained(run.output.model, output_loading_info=True)
    assert not any(report.values())
    sample = path.read_text()[:9999]
    assert AutoTokenizer.from_pretrained(run.output.model)(sample) == tokenizer(sample)


@pytest.mark.timeout(900)
def test_smollm2_instruct_under_pp_2_survives_a_kill_lowers_held_out_loss_and_answers(tmp_path):
    examples = json.loads((SHARED / "data/corpora/alpaca_en_demo.json").read_text())
    short = [example for example in examples if len("".join(example.values())) < 300][:60]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, short)))
    (tmp_path / "job.yaml").write_text("name: tutor\nmodel: HuggingFaceTB/SmolLM2-135M-Instruct\ndata: chats.jsonl\n")
    for_two_cores = ("data.eval=0.2", "data.seq_len=192", "train.global_batch_size=4", "train.lr=5e-5", "parallel.pp=2")
    run = Run(tmp_path / "runs/tutor")
    with Command(tmp_path, "run", "job.yaml", *(f"--set={setting}" for setting in for_two_cores)) as command:
        finish_through_a_kill(command, run)
    assert run.events("recovered")[0]["layout"]["pp"] == 2
    before, *_, after = run.events("evaluation")
    print(before["message"], after["message"])
    assert after["loss"] < before["loss"]
    assert after["perplexity"] == pytest.approx(math.exp(after["loss"]))
    model, tokenizer = (kind.from_pretrained(run.output.model) for kind in (AutoModelForCausalLM, AutoTokenizer))
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :])
    assert "Paris" in answer
    assert answer.endswith("<|im_end|>")
