"""What a step logs beside its loss. test_techniques.py holds the figures to the plain loop on every layout."""

import random
import string

import pytest
from safetensors.torch import load_file, save_file

from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import LogLine
from tests.support.local_training import LocalJob, ending_at
from tests.support.models import pretrained_run, save_model
from tests.support.reference import column
from tests.support.specs import TINY, start_run, tiny_spec

pytestmark = pytest.mark.slow
SYMBOLS = string.ascii_letters + string.digits + string.punctuation


def unigram_run(folder):
    """Its hidden state h is constant and its logits are 0, so a token's gradient is (uniform - one-hot) x h."""
    model = save_model(folder, TINY | {"tie_word_embeddings": False, "num_hidden_layers": 2})
    weights = load_file(path := folder / "pretrained/model.safetensors")
    for name, tensor in weights.items():
        if name.split(".")[-2] in ("o_proj", "down_proj", "lm_head", "embed_tokens"):
            tensor.fill_("embed_tokens" in name)
    save_file(weights, path, {"format": "pt"})
    (folder / "text.txt").write_text("".join(random.Random(0).choices(SYMBOLS, k=40_000)))
    train = {"steps": 40, "lr": 1e-12, "global_batch_size": 16}
    return start_run(tiny_spec(folder, model=model, data={"train": "text.txt"}, train=train))


@pytest.mark.parametrize(
    "layout",
    [
        Layout(micro_batch_size=2),
        Layout(dp=2, zero=3, tp=2, micro_batch_size=8),
        Layout(cp=2, pp=2, zero=1, micro_batch_size=4),
    ],
    ids=str,
)
def test_noise_scale_is_within_a_fifth_of_its_closed_form(tmp_path, warm_parent, layout):
    noise, signal = 1 - 1 / len(SYMBOLS), 1 / len(SYMBOLS) - 1 / TINY["vocab_size"]
    with LocalJob(unigram_run(tmp_path), warm_parent) as job:
        last = job.launch(layout, norms_every_steps=10).finish()[-1]
    print(last["noise_scale"], noise / signal)
    assert last["noise_scale"] == pytest.approx(noise / signal, rel=0.2)


def test_noise_scale_with_experts_is_that_of_plain_replicas_and_survives_a_restart(tmp_path, warm_parent):
    config, found = pretrained_run(tmp_path, "qwen3_moe", train={"steps": 16, "lr": 1e-12}), []
    for layout in (Layout(dp=2, micro_batch_size=1), Layout(dp=2, ep=2, micro_batch_size=1)):
        with LocalJob(config, warm_parent) as job:
            found.append(column(job.launch(layout, norms_every_steps=10).finish(), "noise_scale"))
    with LocalJob(ending_at(config, 8), warm_parent) as job:
        job.launch(layout, norms_every_steps=10).finish()
        job.config = config
        restarted = job.launch(layout, job.source().state, norms_every_steps=10).finish()
    assert found[1][-1] == pytest.approx(found[0][-1], rel=0.2)
    assert column(restarted, "noise_scale") == found[1]


def test_norms_come_at_the_first_step_and_then_as_often_as_asked(tmp_path, warm_parent):
    config = pretrained_run(tmp_path, "llama", train={"steps": 7})
    for every, steps in ((3, [1, 3, 6]), (0, [])):
        with LocalJob(config, warm_parent) as job:
            made = job.launch(Layout(), norms_every_steps=every).finish()
        assert [record["step"] for record in made if record["weight_norms"] and record["grad_norms"]] == steps
        assert any(column(made, "noise_scale")) == bool(every)


def test_step_has_no_collective_beside_those_of_its_gradients_and_one_for_all_figures(tmp_path, telling_parent):
    (tmp_path / "other.txt").write_text("Another source. " * 100)
    data = {"train": [{"path": "sample:python-stdlib", "weight": 1}, {"path": "other.txt", "weight": 1}]}
    config = pretrained_run(tmp_path, "llama", data=data, train={"steps": 4, "z_loss": 1e-4})
    with LocalJob(config, telling_parent) as job:
        made = job.launch(Layout(dp=2, zero=0, micro_batch_size=4), norms_every_steps=3).finish()
    counts = [int(line.text.split()[-2]) for line in job.heard(LogLine) if line.text.endswith(" collectives")]
    buckets = TINY["num_hidden_layers"] + 2  # with the embedding's and the last norm's
    assert all(made[2][name] for name in ("source_losses", "max_logit", "z_loss", "grad_norms"))
    assert sorted(counts)[:6] == [buckets + 1] * 6
