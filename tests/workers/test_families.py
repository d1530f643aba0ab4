"""Each family equals the plain transformers loop under each technique, and hands its state from one to the next."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from everstep.service.runs.validation import validate
from everstep.workers.contract.architecture import OWN_ATTENTION, Role, Technique
from everstep.workers.contract.layout import Layout
from everstep.workers.data.batches import Batches
from everstep.workers.models.export import export_model
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import read_piece
from tests.support.local_training import LocalJob, ending_at
from tests.support.models import FAMILIES, MODERN, pretrained_run, save_model, short_chats
from tests.support.reference import assert_same_run, column, first_model, losses_of, plain_loop
from tests.support.specs import TINY, merged, start_run, tiny_spec

pytestmark = pytest.mark.slow

EACH_ALONE = [
    (Technique.TP, Layout(tp=2, micro_batch_size=3)),
    (Technique.ZERO3, Layout(dp=3, zero=3)),
    (Technique.PP, Layout(pp=2, schedule="dualpipe")),
    (Technique.CP, Layout(cp=2, zero=2, micro_batch_size=2)),
    (Technique.EP, Layout(dp=2, ep=2, zero=1, micro_batch_size=2)),
    (Technique.SELECTIVE, Layout(recompute="selective", micro_batch_size=4)),
    (Technique.FULL, Layout(recompute="full", offload="cpu", micro_batch_size=2)),
]
REFUSED = {
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "nemotron_h"], (Technique.CP,)),
    "gemma4_text": (Technique.PP,),
}
OLDER = {f"older {name}": TINY | settings for name, settings in FAMILIES.items()}
IN_EVERY_RUN = [*MODERN, "older mixtral"]


def stored(job, checkpoint, name, shape):
    return torch.from_numpy(read_piece(Piece.whole(name, shape), CheckpointFiles(job.output, checkpoint).open(), ""))


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in IN_EVERY_RUN else pytest.mark.long) for name in MODERN | OLDER]
)
def test_each_technique_in_turn_and_the_export_match_the_plain_loop(tmp_path, warm_parent, family):
    train = {"steps": len(EACH_ALONE), "global_batch_size": 4, "lr": 3e-4}
    config = pretrained_run(tmp_path, (MODERN | OLDER)[family], data=short_chats(tmp_path), train=train)
    shape, (records, model, optimizer) = config.model.architecture, plain_loop(config)
    expected = {*REFUSED.get(family, ()), *[Technique.EP] * (not shape.experts)}
    assert ({found.technique for found in shape.support.refusals}, shape.support.attention) == (expected, OWN_ATTENTION)
    with LocalJob(config, warm_parent) as job:
        for step, (technique, layout) in enumerate(EACH_ALONE, 1):
            job.config, layout = ending_at(config, step), layout if shape.allows(technique) else Layout()
            made = job.launch(layout, job.source().state, verification=True, replay_every_steps=1).finish()
            assert_same_run(made, records[:step])
        checkpoint = job.save()
    export_model(config, checkpoint, tmp_path / "model")
    exported, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), torch.arange(90, 120)[None]
    assert exported.config.architectures == [type(model).__name__]
    exported.set_attn_implementation("eager"), exported.set_experts_implementation("eager")
    torch.testing.assert_close(exported(ids).logits, model(ids).logits, rtol=0, atol=1e-4)
    for found in (found for found in shape.weights if found.is_trained):
        # The first moment is a mean of gradients, and shows a wrong scale that Adam's update would hide.
        moment = optimizer.state[model.get_parameter(found.name)]["exp_avg"].view(found.shape)
        error = (stored(job, checkpoint, f"{found.name}:exp_avg", found.shape) - moment).norm()
        assert error < 1e-4 * moment.norm() + 1e-9, found.name


def test_family_that_had_no_balance_loss_gets_its_own(tmp_path, warm_parent):
    settings = MODERN["llama"] | {"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 2}
    config = pretrained_run(tmp_path, settings | {"router_aux_loss_coef": 0.5}, train={"steps": 2})
    records = plain_loop(config)[0]
    with LocalJob(config, warm_parent) as job:
        made = job.launch(Layout(tp=2, cp=2, recompute="full", micro_batch_size=3)).finish()
    assert_same_run(made, records)
    assert column(made, "balance_loss") == pytest.approx(column(records, "balance_loss"), abs=1e-5)


def test_selection_bias_of_random_weights_follows_the_load_on_any_layout(tmp_path, warm_parent):
    model = save_model(tmp_path, MODERN["deepseek_v3"]) | {"init": "random"}
    config = start_run(tiny_spec(tmp_path, model=model, train={"steps": 3}))
    names = [found.name for found in config.model.architecture.weights if found.role is Role.SELECTION_BIAS]
    loads, plain = {}, plain_loop(config, steps=0)[1]
    for name in names:
        experts = plain.get_submodule(name.replace("gate.e_score_correction_bias", "experts"))
        experts.register_forward_pre_hook(
            lambda _, given, name=name: loads.update({name: given[1].flatten().bincount(minlength=4)})
        )
    plain(torch.from_numpy(Batches.of_run(config).of_step(1).input_ids))
    results = []
    for layout in (Layout(micro_batch_size=8), Layout(dp=2, tp=2, pp=2, ep=2)):
        with LocalJob(ending_at(config, 1), warm_parent) as job:
            job.launch(layout).finish()
            checkpoint, job.config = job.save(), config
            for name in names:
                expected = 1e-3 * np.sign(loads[name].float().mean() - loads[name])
                torch.testing.assert_close(stored(job, checkpoint, name, (4,)), expected)
            results.append(job.launch(layout, job.source().state, verification=True, replay_every_steps=1).finish())
    assert len(names) == 3
    assert_same_run(*results)
    assert column(results[0], "expert_load") == column(results[1], "expert_load")


@pytest.mark.parametrize(("overrides", "weight"), [({}, 0), ({"router_aux_loss_coef": 0.9}, 0.9)])
def test_balance_loss_that_is_switched_off_and_would_outweigh_the_loss_needs_an_override(tmp_path, overrides, weight):
    model = save_model(tmp_path, MODERN["gpt_oss"] | {"router_aux_loss_coef": 0.9}) | {"overrides": overrides}
    found = validate(tiny_spec(tmp_path, model=model), ())
    assert found.demand.shape.experts.balance_weight == weight
    assert any("no balance loss is added" in note for note in found.notes) == (not weight)


def test_all_linear_takes_a_projection_as_wide_as_the_router_and_no_output_of_mamba(tmp_path):
    def targets(settings):
        model = save_model(tmp_path, settings) | {"lora": {"rank": 2}}
        return set(validate(tiny_spec(tmp_path, model=model), ()).demand.shape.lora.targets)

    assert targets(MODERN["qwen3_moe"] | {"head_dim": 2, "num_key_value_heads": 2}) == {f"{x}_proj" for x in "qkvo"}
    assert targets(MODERN["nemotron_h"]) & {"in_proj", "out_proj"} == {"in_proj"}


def test_dynamic_rope_and_separate_documents_treat_each_text_as_if_alone(tmp_path, warm_parent):
    rope = {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
    texts = [json.dumps({"text": "some words "[: 3 + number % 9] * (1 + number % 3)}) for number in range(200)]
    (tmp_path / "texts.jsonl").write_text("\n".join(texts))
    data = {"train": "texts.jsonl", "separate_documents": True, "seq_len": 40}
    config = pretrained_run(tmp_path, MODERN["llama"] | rope, data=data, train={"steps": 2, "global_batch_size": 4})
    assert Batches.of_run(config).of_step(1).has_restarts
    model = first_model(config)
    # Or transformers would keep the factors of an earlier, longer text.
    rotary = model.model.rotary_emb
    rotary.register_forward_pre_hook(lambda one, _: one.forward(torch.zeros(1), torch.zeros(1, 1)) and None)
    batch = Batches.of_run(config).of_step(1)
    with LocalJob(config, warm_parent) as job:
        first = job.launch(Layout(cp=2, micro_batch_size=3)).finish()[0]
    assert first["loss"] == pytest.approx(losses_of(model, batch)[0].item() / batch.trained_tokens, abs=1e-5)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
WRAPPERS = {
    "qwen3_5": (MODERN["qwen3_5_text"], QWEN_VISION),
    "qwen3_vl": (MODERN["qwen3"] | {"model_type": "qwen3_vl_text"}, QWEN_VISION | {"deepstack_visual_indexes": []}),
    "mistral3": (MODERN["llama"] | {"model_type": "mistral"}, VISION),
}


@pytest.mark.parametrize("family", WRAPPERS)
def test_text_model_of_a_wrapper_trains_and_the_export_is_the_whole_wrapper(tmp_path, warm_parent, family):
    text, vision = WRAPPERS[family]
    config = AutoConfig.for_model(family, text_config=dict(text), vision_config=dict(vision))
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "pretrained")
    model, train = {"from": "pretrained", "init": "pretrained"}, {"steps": 2, "global_batch_size": 4}
    run = start_run(tiny_spec(tmp_path, model=model, data=short_chats(tmp_path), train=train))
    records, trained, _ = plain_loop(run)
    with LocalJob(run, warm_parent) as job:
        assert_same_run(job.launch(Layout(dp=2, pp=2, zero=3)).finish(), records)
        export_model(run, job.save(), tmp_path / "model")
    exported, report = AutoModelForImageTextToText.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    ids = torch.arange(90, 120)[None]
    torch.testing.assert_close(exported(ids).logits, trained(ids).logits, rtol=0, atol=1e-4)


FOR_A_WHOLE_RUN = {
    "LoRA and HSDP": ({"model": {"lora": {"rank": 3}}}, Layout(dp=4, zero=3, shard_size=2)),
    "compile": ({}, Layout(compile=True, micro_batch_size=4)),
    # On 4 rows, rounding alone moves a Gemma's gradient norm by up to 7%, in a plain torchao loop too.
    "fp8": ({"train": {"precision": "fp8", "global_batch_size": 32}}, Layout(micro_batch_size=16)),
}


@pytest.mark.long
@pytest.mark.parametrize("technique", FOR_A_WHOLE_RUN)
@pytest.mark.parametrize("family", MODERN)
def test_what_holds_for_a_whole_run_matches_the_plain_loop(tmp_path, warm_parent, family, technique):
    changes, layout = FOR_A_WHOLE_RUN[technique]
    changes = merged({"data": short_chats(tmp_path), "train": {"steps": 2, "global_batch_size": 4}}, changes)
    config = pretrained_run(tmp_path, MODERN[family] | {"initializer_range": 0.02, "pad_token_id": None}, **changes)
    with LocalJob(config, warm_parent) as job:
        made, records = job.launch(layout).finish(), plain_loop(config)[0]
    if technique == "fp8":
        assert column(made, "loss") == pytest.approx(column(records, "loss"), rel=0, abs=2**-5)
        assert column(made, "grad_norm") == pytest.approx(column(records, "grad_norm"), rel=0.05)
    else:
        assert_same_run(made, records)
