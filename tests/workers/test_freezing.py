"""Weights that patterns freeze stay as they are, and the others train as in a plain loop."""

import dataclasses
import json
import os
import re
import signal

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.dry_run import run_step
from benchmarks.plain_runs import LLAMA_3_8B, run_without_data
from everstep.service.planner.memory import memory_of_stage, state_bytes
from everstep.service.planner.options import PlanOptions
from everstep.service.planner.sizes import holding_of
from everstep.service.planner.workload import Workload
from everstep.service.runs.freezing import with_frozen
from everstep.service.runs.planning import plan_report
from everstep.service.runs.validation import validate
from everstep.service.spec.schema import ModelSpec
from everstep.workers.contract.config import Precision
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import TrainerExit
from everstep.workers.models.export import export_model
from everstep.workers.state.sharding import SCALARS, state_of
from tests.support.local_training import LocalJob, ending_at, train
from tests.support.models import pretrained_run, save_model
from tests.support.random_checkpoints import random_checkpoint
from tests.support.reference import assert_bit_for_bit, assert_same_run, plain_loop
from tests.support.specs import TINY, start_run, tiny_spec

# A family, what its spec says, and a regular expression for the same weights.
CASES = {
    "first layers": ("llama", {"freeze": ["lm_head", "layers.0-2", "3.mlp.*_proj"]}, r"embed|\.[0-2]\.|3\.mlp"),
    "last layers": ("qwen3_moe", {"train_only": ["layers.[01]"], "freeze": ["experts"]}, r"experts|^(?!.*\.[01]\.)"),
    "head alone": ("mistral", {"train_only": ["lm_head"]}, "^model"),
}
RELAY = [
    Layout(pp=2, dp=2, micro_batch_size=2),
    Layout(tp=2, dp=2, zero=1, recompute="selective"),
    Layout(pp=3, schedule="zero_bubble"),
    Layout(cp=2, zero=2, recompute="full", offload="cpu"),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_one_device_matches_the_plain_loop_and_exports_the_frozen_weights_as_they_were(tmp_path, warm_parent, case):
    family, patterns, frozen = CASES[case]
    config = pretrained_run(tmp_path, family, model=patterns)
    with LocalJob(config, warm_parent) as job:
        made = job.launch(Layout(micro_batch_size=3, recompute="full"), replay_every_steps=4).finish()
        assert_same_run(made, plain_loop(config, frozen=frozen)[0])
        export_model(config, job.save(), tmp_path / "model")
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("pretrained", "model"))
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if re.search(frozen, name)}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_run_is_the_same_across_layouts_and_resizes(tmp_path, warm_parent, case):
    family, patterns, frozen = CASES[case]
    config = pretrained_run(tmp_path, family, model=patterns)
    records = plain_loop(config, frozen=frozen)[0]
    with LocalJob(config, warm_parent) as relay:
        for number, layout in enumerate([*RELAY, *[Layout(dp=2, ep=2)] * (family == "qwen3_moe")], 1):
            relay.config, source = ending_at(config, 2 * number), relay.save() if number == 2 else relay.source().state
            made = relay.launch(layout, source, verification=True, replay_every_steps=1000).finish()
            assert_same_run(made, records[: 2 * number])


@pytest.mark.slow
def test_kill_needs_the_models_files_no_more(tmp_path, warm_parent):
    config = pretrained_run(tmp_path, "llama", model={"freeze": ["mlp"]}, train={"steps": 100_000})
    with LocalJob(config, warm_parent) as job:
        job.launch(layout := Layout(micro_batch_size=8), snapshots=True).reach(3)
        (tmp_path / "pretrained").rename(tmp_path / "away")
        os.kill(job.pids[0], signal.SIGKILL)
        job.listen_until(lambda: job.of_generation(TrainerExit), "the exit", faults_expected=True)
        source = job.source()
        job.launch(layout, source.state, snapshots=True).reach(source.step + 3)
    (tmp_path / "away").rename(tmp_path / "pretrained")
    steps = sorted(job.steps(), key=lambda step: step["step"])
    assert_bit_for_bit(steps, train(ending_at(config, len(steps)), warm_parent, layout))


def test_under_lora_a_frozen_layer_gets_no_adapter(tmp_path):
    model = {"lora": {"targets": ["q_proj"]}, "train_only": ["layers.3-4"]}
    shape = validate(tiny_spec(tmp_path, model=model), ()).demand.shape
    assert [found.name for found in shape.parameters() if found.is_trained] == [
        f"model.layers.{layer}.self_attn.q_proj.lora_{side}.weight" for layer in (3, 4) for side in "AB"
    ]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"freeze": ["*"]}, "leaves nothing to train"),
        ({"freeze": ["layers"], "lora": {}}, "leaves nothing to train"),
        ({"freeze": ["mlp"], "train_only": ["up_proj"]}, "leaves nothing to train"),
        ({"train_only": ["model"]}, "so it freezes nothing"),
        ({"freeze": ["mlp", "layer.0"]}, r"freeze has layer\.0, which matches no weight .* layers\.0-4\. .*q_proj"),
        ({"freeze": ["layers.5-9"]}, "matches no weight"),
        ({"freeze": ["embed_tokens"], "lora": {}}, "matches no weight that would be trained"),
        ({"train_only": ["proj"]}, "train_only has proj, which matches no weight"),
    ],
)
def test_pattern_that_freezes_everything_or_nothing_is_refused(tmp_path, model, cause):
    with pytest.raises(InputError, match=cause):
        validate(tiny_spec(tmp_path, model=model), ())


def test_fork_freezes_the_same_weights_of_the_same_base(tmp_path):
    def fork(model):
        return validate(tiny_spec(tmp_path, output="fork", model=model, fork_from={"output": config.output}), ())

    base = save_model(tmp_path, TINY)
    random_checkpoint(config := start_run(tiny_spec(tmp_path, model=base | {"freeze": ["mlp"]})), 3)
    assert fork(base | {"freeze": ["layers.*.mlp"]}).demand.shape == config.model.architecture
    with pytest.raises(InputError, match="do not freeze the same weights"):
        fork(base)
    with pytest.raises(InputError, match="does not give the frozen weights"):
        fork(save_model(tmp_path / "other", TINY | {"initializer_range": 0.03}) | {"freeze": ["mlp"]})


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "rank"), [(Layout(zero=0), 0), (Layout(pp=2, zero=0), 1)], ids=str)
def test_planner_knows_which_layers_are_frozen(layout, rank):
    config = run_without_data(LLAMA_3_8B | {"num_hidden_layers": 16}, 2, 4096, Precision.BF16)
    shape = with_frozen(config.model.architecture, ModelSpec(**{"from": "a", "train_only": ["layers.10-15"]}))
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, architecture=shape))
    work, held = Workload(shape, 4096, 2, Precision.BF16, on_gpus=True), holding_of(shape, layout, rank)
    assert memory_of_stage(work, layout, held).total == pytest.approx(
        run_step(config, layout, rank).peak_bytes, rel=0.05
    )
    own = sum(one.piece.size_bytes for one in state_of(shape, layout, rank) if one.piece not in SCALARS)
    assert state_bytes(shape, layout, rank) == pytest.approx(own)


def test_plan_is_faster_without_the_first_layers_backward_pass_than_without_the_lasts(tmp_path):
    def seconds(layers):
        model = {"from": str(tmp_path), "train_only": [layers]}
        return (
            plan_report(tiny_spec(tmp_path, model=model), PlanOptions(cluster="1x1:h100-80gb")).layouts[0].step_seconds
        )

    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))
    assert seconds("layers.28-31") < 0.7 * seconds("layers.0-3")
