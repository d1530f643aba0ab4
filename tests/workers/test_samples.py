"""Samples are transformers' greedy answers, on every layout, and change no loss."""

import pytest
import torch

from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import Evaluation
from everstep.workers.data.tokenizer import Tokenizer
from tests.support.local_training import LocalJob
from tests.support.models import MODERN, pretrained_run, short_chats
from tests.support.reference import assert_same_run, first_model, plain_loop
from tests.support.specs import start_run, tiny_spec

PROMPTS = ["a", "abc abc abc abc abc abc", [{"role": "system", "content": "b"}, {"role": "user", "content": "c"}]]
TRAIN = {"steps": 12, "lr": 1e-2, "warmup_steps": 1, "eval_every_steps": 12}
SAMPLES = {"prompts": PROMPTS, "max_tokens": 12}


def greedy(model, config):
    tokenizer, texts = Tokenizer.of_run(config), []
    for prompt in config.samples.prompts:
        most = min(config.samples.max_tokens, config.data.seq_len - len(prompt.ids))
        ids = torch.tensor([prompt.ids])
        options = {"attention_mask": torch.ones_like(ids), "eos_token_id": tokenizer.end_id, "do_sample": False}
        written = model.eval().generate(ids, max_new_tokens=most, **options)[0, len(prompt.ids) :].tolist()
        texts.append(tokenizer.decode([token for token in written if token != tokenizer.end_id]))
    return texts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (MODERN["llama"], Layout(dp=2, tp=2, micro_batch_size=4)),
        (MODERN["qwen3_moe"], Layout(pp=2, cp=2, ep=2, micro_batch_size=2)),
        (MODERN["qwen3_5_text"], Layout(dp=4, zero=1, micro_batch_size=2)),
        pytest.param(MODERN["llama"], Layout(micro_batch_size=8, compile=True), marks=pytest.mark.long),
    ],
    ids=["tp", "pp and cp", "idle replica", "compiled"],
)
def test_samples_are_those_of_transformers(tmp_path, warm_parent, family, layout):
    data = short_chats(tmp_path) | {"eval": 0.02}
    config = pretrained_run(tmp_path, family, data=data, train=TRAIN | {"samples": SAMPLES})
    records, trained, _ = plain_loop(config)
    with LocalJob(config, warm_parent) as job:
        assert_same_run(job.launch(layout).finish()[:3], records[:3])
    before, after = ([sample.text for sample in result.samples] for result in job.heard(Evaluation))
    assert (before, after) == (greedy(first_model(config), config), greedy(trained, config))
    assert before != after


def test_prompts_are_written_as_the_runs_data_is_and_may_change_at_a_resume(tmp_path):
    def prompts(spec, **options):
        return [bytes(prompt.ids).decode() for prompt in resolve(spec, (), **options).config.samples.prompts]

    assert prompts(tiny_spec(tmp_path, data={"eval": 0.001}, train={"samples": ["def "]})) == ["def "]
    data = short_chats(tmp_path) | {"eval": 0.02}
    start_run(tiny_spec(tmp_path, data=data))
    resumed = tiny_spec(tmp_path, data=data, train={"samples": [PROMPTS[0], PROMPTS[2]]})
    assert prompts(resumed, made=2) == ["u:a\0a:", "s:b\0u:c\0a:"]


@pytest.mark.parametrize(
    ("prompt", "share", "message"),
    [
        ("a", None, "train.samples is set, but there is no data.eval"),
        ("a" * 40, 0.02, "train.samples.prompts: prompt 1 has 45 tokens, and data.seq_len is 37"),
        ([{"role": "nobody", "content": "a"}], 0.02, "train.samples.prompts: prompt 1 has"),
        ([{"role": "user", "content": None}], 0.02, "prompt 1 cannot be .* whose role and content are text"),
        ([{"role": "user", "content": [{"text": "a"}]}], 0.02, "prompt 1 cannot be .* Make it text, or a list of mes"),
    ],
)
def test_prompt_that_cannot_be_answered_is_refused(tmp_path, prompt, share, message):
    with pytest.raises(InputError, match=message):
        validate(tiny_spec(tmp_path, data=short_chats(tmp_path) | {"eval": share}, train={"samples": [prompt]}), ())
