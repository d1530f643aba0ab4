"""Every pair of techniques equals the plain transformers loop, and hands its state to another layout."""

import dataclasses
import functools
import itertools
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import Evaluation
from everstep.workers.data.batches import Batches
from everstep.workers.models.export import export_model
from tests.support.local_training import LocalJob, ending_at
from tests.support.models import FAMILIES, pretrained_run, short_chats
from tests.support.reference import (
    assert_same_figures,
    assert_same_run,
    column,
    first_model,
    held_out_loss,
    merged_weights,
    plain_loop,
)
from tests.support.specs import TINY

pytestmark = pytest.mark.slow

STEPS_EACH = 2
MOST_DEVICES = 8
FOR_FP8 = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}  # multiples of 16 under TP
JOBS = {
    "dense": ("llama", {"model": {"init": "random", "scaled_init": True}}),
    "packed": ("qwen2", {"data": short_chats}),
    "lora": ("qwen3", {"model": {"lora": {"rank": 3, "train_modules": ["norm"]}}, "data": short_chats}),
    "experts": ("qwen3_moe", {"data": short_chats}),
}
CHOICES = {
    "job": list(JOBS),
    "dp": ["one", "even", "unequal"],
    "tp": [1, 2],
    "cp": [1, 2],
    "ep": [1, 2],
    "pipeline": [None, "gpipe", "1f1b", "interleaved", "zero_bubble", "dualpipe"],
    "zero": [0, 1, 2, 3],
    "is_hybrid": [False, True],
    "recompute": ["none", "selective", "full"],
    "offload": ["none", "cpu", "disk"],
}


def layout_of(job, dp, tp, cp, ep, pipeline, zero, is_hybrid, recompute, offload):
    """None for what is no layout, or takes too many processes."""
    replicas = 1 if dp == "one" else 4 // cp if is_hybrid else 2
    layout = Layout(replicas, tp, 2 if pipeline else 1, cp, ep, zero, 2, pipeline or "1f1b", recompute, offload)
    shares = (3, 1, 2, 1)[:replicas] if dp == "unequal" else ()
    is_valid = (ep == 1 or (job == "experts" and layout.copies > 1)) and (
        not is_hybrid or (zero and layout.copies == 4)
    )
    is_valid = is_valid and layout.devices <= MOST_DEVICES
    return dataclasses.replace(layout, shard_size=2 if is_hybrid else None, row_shares=shares) if is_valid else None


def pairs_in(case):
    return set(itertools.combinations(enumerate(case), 2))


@functools.cache
def valid_cases():
    return [case for case in itertools.product(*CHOICES.values()) if layout_of(*case)]


def covering_cases():
    """Greedily, until each pair of values that any valid case has is in one."""
    valid, draw, chosen = valid_cases(), random.Random(0), []
    missing = {
        (one, other)
        for i, j in itertools.combinations(range(len(CHOICES)), 2)
        for one, other in {((i, case[i]), (j, case[j])) for case in valid}
    }
    while missing:
        (i, one), (j, other) = min(missing, key=str)
        fitting = [case for case in valid if (case[i], case[j]) == (one, other)]
        chosen.append(
            max(
                draw.choices(fitting, k=300),
                key=lambda case: (len(pairs_in(case) & missing), -layout_of(*case).devices),
            )
        )
        missing -= pairs_in(chosen[-1])
    return chosen


def cases_with_each_value():
    """What holds for a whole run, or is slow, meets each of the other values in one of these."""
    missing, chosen = {(at, value) for at, values in enumerate(CHOICES.values()) for value in values}, []
    while missing:
        gains = {case: (len(missing & set(enumerate(case))), -layout_of(*case).devices) for case in valid_cases()}
        chosen.append(max(gains, key=gains.get))
        missing -= set(enumerate(chosen[-1]))
    return chosen


def with_recipe(folder, job, steps):
    """Two sources, and each of the recipe's fields, of which most change in the middle of the run."""
    family, changes = JOBS[job]
    data = (changes["data"](folder) if "data" in changes else {}) | {"eval": 0.02 if "data" in changes else 0.0001}
    (folder / "other.txt").write_text("".join(random.Random(0).choices("abc ", k=40_000)))
    other = short_chats(folder / "other", seed=1)["train"] if "data" in changes else str(folder / "other.txt")
    data["train"] = [{"path": data.get("train", "sample:python-stdlib"), "weight": 2}, {"path": other, "weight": 1}]
    if job == "dense":
        for name in ("one", "two"):
            (folder / f"{name}.txt").write_text(f"Held out in set {name}. " * 12)
        data["eval"] = [{"name": name, "path": str(folder / f"{name}.txt")} for name in ("one", "two")]
    train = {"steps": steps, "global_batch_size": 5, "z_loss": 1e-2, "weight_decay": 0.5}
    train |= {"router_z_loss": 0.1} if job == "experts" else {}
    train |= {"no_weight_decay": ["embed_tokens", "mlp.up_proj"]} if job == "dense" else {}
    later = {"betas": [0.8, 0.9], "eps": 1e-6, "weight_decay": 1.0, "clip_grad_norm": 0.3, "z_loss": 3e-3}
    entry = {"at_step": steps // 2 + 1, "set": {"train": later}}
    return pretrained_run(folder, family, **changes | {"data": data, "train": train, "changes": [entry]})


def assert_relay_matches(folder, parent, job, layouts):
    """One run, of which each layout makes a few steps."""
    config = with_recipe(folder, job, STEPS_EACH * len(layouts))
    held_out, weights, checkpoints = {}, [], []

    def note(step, model):
        if step % STEPS_EACH == 0:
            sets = Batches.of_run(config).held_out_sets
            held_out[step] = {name: held_out_loss(model, config, rows) for name, rows in sets}
            weights.append(merged_weights(model))

    records, model, _ = plain_loop(config, after_step=note)
    with LocalJob(config, parent) as relay:
        for number, layout in enumerate(layouts, 1):
            relay.config, checks = (
                ending_at(config, STEPS_EACH * number),
                {"verification": True, "replay_every_steps": 1000},
            )
            made = relay.launch(layout, relay.source().state, norms_every_steps=1, **checks).finish()
            print(repr(layout))
            assert_same_run(made, records[: STEPS_EACH * number])
            assert_same_figures(made, records[: STEPS_EACH * number])
            if len(by_set := held_out[STEPS_EACH * number]) > 1 or job == "dense":
                assert made[-1]["eval_losses"] == pytest.approx(by_set, abs=1e-5)
            checkpoints.append(relay.save())
    export_model(config, checkpoints[-1], folder / "model")
    export_model(config, checkpoints[-1], folder / "mean", averaged_with=checkpoints[:-1])
    assert all(column(made, "source_losses"))
    assert relay.heard(Evaluation)[-1].loss == pytest.approx(held_out_loss(model, config), abs=1e-5)
    ids = torch.arange(90, 120)[None]
    exported = AutoModelForCausalLM.from_pretrained(folder / "model")
    torch.testing.assert_close(exported(ids).logits, model(ids).logits, rtol=0, atol=1e-4)
    exported.load_state_dict({name: torch.stack([one[name] for one in weights]).mean(0) for name in weights[0]})
    mean = AutoModelForCausalLM.from_pretrained(folder / "mean")
    torch.testing.assert_close(mean(ids).logits, exported(ids).logits, rtol=0, atol=1e-4)
    if job == "dense":  # so each layout has trained weights that were scaled by depth
        block, layers = first_model(config).model.layers[0], model.config.num_hidden_layers
        ratio = block.mlp.down_proj.weight.std() / block.mlp.up_proj.weight.std()
        assert ratio.item() == pytest.approx((2 * layers) ** -0.5, rel=0.15)


@pytest.fixture(scope="module")
def cases():
    return covering_cases()


@pytest.mark.parametrize("job", JOBS)
def test_every_pair_of_techniques(tmp_path, warm_parent, cases, job):
    assert_relay_matches(
        tmp_path, warm_parent, job, [*(layout_of(*case) for case in cases if case[0] == job), Layout()]
    )


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("job", JOBS)
def test_compiled_blocks_with_each_technique(tmp_path, warm_parent, job):
    layouts = [
        dataclasses.replace(layout_of(*case), compile=True) for case in cases_with_each_value() if case[0] == job
    ]
    assert_relay_matches(tmp_path, warm_parent, job, [*layouts, Layout()])


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(("precision", "rounding"), [("fp16", 2**-10), ("bf16", 2**-7), ("fp8", 2**-5)])
def test_fewer_bits_with_each_technique(tmp_path, warm_parent, job, precision, rounding):
    layouts = [*(layout_of(*case) for case in cases_with_each_value() if case[0] == job), Layout()]
    family, changes = JOBS[job]
    train = {"steps": STEPS_EACH * len(layouts), "global_batch_size": 5, "precision": precision}
    data = changes["data"](tmp_path) if "data" in changes else {}
    settings = TINY | FAMILIES[family]
    settings |= {name: size for name, size in FOR_FP8.items() if name in settings}
    config = pretrained_run(tmp_path, settings, **changes | {"data": data, "train": train})
    with LocalJob(config, warm_parent) as relay:
        for number, layout in enumerate(layouts, 1):
            relay.config = ending_at(config, STEPS_EACH * number)
            made = relay.launch(layout, relay.source().state, verification=True, replay_every_steps=1000).finish()
    records = plain_loop(config)[0]
    assert column(made, "loss") == pytest.approx(column(records, "loss"), rel=0, abs=rounding)
    assert column(made, "grad_norm") == pytest.approx(column(records, "grad_norm"), rel=0.05)
