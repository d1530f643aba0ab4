"""The three-line spec, on a real model and real chats."""

import json
import math
import os
import signal

import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.specs import SHARED, needs_shared, wait_for
from tests.support.system import Command, Run

pytestmark = [pytest.mark.slow, pytest.mark.long, needs_shared]


@pytest.mark.timeout(900)
def test_smollm2_instruct_survives_a_kill_lowers_held_out_loss_and_answers(tmp_path):
    examples = json.loads((SHARED / "data/corpora/alpaca_en_demo.json").read_text())
    short = [example for example in examples if len("".join(example.values())) < 300][:60]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, short)))
    (tmp_path / "job.yaml").write_text("name: tutor\nmodel: HuggingFaceTB/SmolLM2-135M-Instruct\ndata: chats.jsonl\n")
    for_two_cores = ("data.eval=0.2", "data.seq_len=192", "train.global_batch_size=4", "train.lr=5e-5")
    run = Run(tmp_path / "runs/tutor")
    with Command(tmp_path, "run", "job.yaml", *(f"--set={setting}" for setting in for_two_cores)) as command:
        run.advance(2)
        forks = [process for process in command.processes() if "everstep.workers.trainer.forked" in process.cmdline()]
        os.kill(max(forks, key=psutil.Process.create_time).pid, signal.SIGKILL)
        wait_for(lambda: command.process.poll() is not None, "the end", seconds=600)
        assert command.wait() == 0
    assert run.events("recovered")[0]["source"] == "memory"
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
