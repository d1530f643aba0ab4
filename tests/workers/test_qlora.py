"""QLoRA's frozen weights are the same NF4 values on every layout."""

import dataclasses
import json
import os
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.dry_run import LLAMA_3_70B, run_step
from benchmarks.plain_runs import run_without_data
from everstep.service.planner.memory import memory_of
from everstep.service.planner.options import PlanOptions
from everstep.service.planner.workload import Workload
from everstep.service.runs.planning import plan_report
from everstep.service.runs.validation import validate
from everstep.workers.contract.architecture import Parameter
from everstep.workers.contract.config import Precision
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import TrainerExit
from everstep.workers.models.export import export_model
from everstep.workers.parallel import quantised
from everstep.workers.parallel.mesh import unconnected_mesh
from everstep.workers.state.pieces import Piece
from everstep.workers.state.sharding import Holding, computed_piece
from everstep.workers.trainer.engine import Engine
from tests.support.local_training import LocalJob, ending_at, train
from tests.support.models import pretrained_run
from tests.support.preferences import preference_changes
from tests.support.reference import (
    assert_bit_for_bit,
    assert_same_run,
    first_model,
    merged_weights,
    plain_loop,
    rounded_to_nf4,
)
from tests.support.specs import TINY, merged, start_run, tiny_spec
from tests.workers.test_adapter_start import with_adapter

QLORA = {"rank": 3, "quantize": "nf4"}
CPU = torch.device("cpu")
MATRICES = [
    Parameter("rows", (67, 50), tp_dim=0),
    Parameter("columns", (5, 67), tp_dim=1),
    Parameter("aligned", (6, 384), tp_dim=1),
    Parameter("experts", (4, 2, 21, 40), tp_dim=2, is_expert=True, halves_dim=1),
]
RELAYS = {
    "llama": [
        Layout(dp=3, recompute="full"),
        Layout(dp=2, tp=2, zero=1, recompute="selective"),
        Layout(pp=2, tp=2, schedule="zero_bubble"),
        Layout(cp=2, offload="cpu"),
    ],
    "qwen3_moe": [Layout(dp=2, ep=2, tp=2), Layout(dp=4, ep=2), Layout(pp=2, dp=2, zero=2)],
}


@pytest.mark.parametrize("layout", [Layout(), Layout(dp=5, tp=3), Layout(dp=4, tp=2, ep=2)], ids=str)
@pytest.mark.parametrize("found", MATRICES, ids=lambda found: found.name)
def test_each_ranks_values_are_those_of_the_whole_matrix(found, layout, monkeypatch):
    monkeypatch.setattr(quantised, "_BLOCKS_READ_AT_ONCE", 7)
    found, whole = dataclasses.replace(found, is_trained=False), Piece.whole(found.name, found.shape)
    weight = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
    weight.view(-1)[64:128] = 0
    shards = {}
    for rank in range(layout.devices):
        mesh, computed = unconnected_mesh(layout, rank, CPU), computed_piece(found, layout, rank)
        (part,) = quantised.QuantisedBucket({found: Holding(computed, True)}, mesh, torch.float32).parts
        part.quantise(lambda box: weight[box.within(whole)].numpy())
        shards.setdefault(computed, []).append(part)
    for computed, parts in shards.items():
        parts[0].dequantise(torch.cat([part.master for part in parts]))
        expected = rounded_to_nf4(weight)[computed.within(whole)]
        torch.testing.assert_close(parts[0].weight.data.view(computed.shape), expected, rtol=1e-6, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "recompute"), [("llama", "full"), ("qwen3_moe", "none")])
def test_one_device_matches_peft_on_rounded_weights_and_merges_into_the_originals(
    tmp_path, warm_parent, family, recompute
):
    targets = ["q_proj", "down_proj", "experts"] if family == "qwen3_moe" else "all-linear"
    config = pretrained_run(tmp_path, family, model={"lora": QLORA | {"targets": targets}})
    records, model, _ = plain_loop(config)
    with LocalJob(config, warm_parent) as job:
        assert_same_run(job.launch(Layout(micro_batch_size=3, recompute=recompute)).finish(), records)
        export_model(config, job.save(), tmp_path / "model")
    exported, original = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), first_model(config).state_dict()
    expected, rounded = merged_weights(model), 0
    for found in (found for found in config.model.architecture.parameters() if not found.is_adapter):
        error = rounded_to_nf4(original[found.name]) - original[found.name] if found.is_quantised else 0
        torch.testing.assert_close(exported.state_dict()[found.name], expected[found.name] - error, rtol=0, atol=2e-5)
        rounded += found.is_quantised
    assert rounded == {"llama": 5 * 7, "qwen3_moe": 5 * 4 + 3 + 4 * 2}[family]


@pytest.mark.slow
@pytest.mark.parametrize("family", RELAYS)
def test_run_is_the_same_across_layouts_and_resizes(tmp_path, warm_parent, family):
    config = pretrained_run(tmp_path, family, model={"lora": QLORA})
    records = plain_loop(config)[0]
    with LocalJob(config, warm_parent) as relay:
        for number, layout in enumerate(RELAYS[family], 1):
            relay.config = ending_at(config, 2 * number)
            made = relay.launch(layout, relay.source().state, verification=True, replay_every_steps=1000).finish()
            assert_same_run(made, records[: 2 * number])


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(micro_batch_size=8), Layout(dp=2, micro_batch_size=4)], ids=str)
def test_kill_needs_the_models_files_no_more(tmp_path, warm_parent, layout):
    config = pretrained_run(tmp_path, "llama", model={"lora": QLORA}, train={"steps": 100_000})
    with LocalJob(config, warm_parent) as job:
        job.launch(layout, snapshots=True).reach(3)
        (tmp_path / "pretrained").rename(tmp_path / "away")
        os.kill(job.pids[0], signal.SIGKILL)
        job.listen_until(lambda: job.of_generation(TrainerExit), "the exit", faults_expected=True)
        source = job.source()
        job.launch(layout, source.state, snapshots=True).reach(source.step + 3)
    (tmp_path / "away").rename(tmp_path / "pretrained")
    steps = sorted(job.steps(), key=lambda step: step["step"])
    assert_bit_for_bit(steps, train(ending_at(config, len(steps)), warm_parent, layout))


@pytest.mark.long
@pytest.mark.slow
def test_compiled_blocks_give_the_same_run(tmp_path, warm_parent):
    config = ending_at(pretrained_run(tmp_path, "llama", model={"lora": QLORA}), 3)
    layout = Layout(micro_batch_size=4, compile=True, recompute="selective")
    assert_same_run(train(config, warm_parent, layout), plain_loop(config)[0])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_dpo_from_an_adapter_with_muon_has_the_quantised_and_adapted_model_as_its_reference(
    tmp_path, warm_parent, precision
):
    model = merged(with_adapter(tmp_path, TINY), {"lora": {"quantize": "nf4"}})
    changes = preference_changes(
        tmp_path, "dpo", model=model, train={"optimizer": "muon", "precision": precision, "steps": 4}
    )
    made = train(start_run(tiny_spec(tmp_path, **changes)), warm_parent, Layout(micro_batch_size=8, offload="cpu"))
    assert made[0]["reward_margin"] == pytest.approx(0, abs=1e-5)
    assert abs(made[-1]["reward_margin"]) > 1e-4


def quantised_70b(layers, rows, seq_len):
    config = run_without_data(LLAMA_3_70B | {"num_hidden_layers": layers}, rows, seq_len, Precision.BF16, lora_rank=16)
    shape = config.model.architecture
    shape = dataclasses.replace(shape, lora=dataclasses.replace(shape.lora, quantises=True))
    return dataclasses.replace(config, model=dataclasses.replace(config.model, architecture=shape))


@pytest.mark.parametrize("layout", [Layout(zero=0), Layout(dp=4, tp=8)], ids=str)
def test_frozen_weight_takes_at_most_0_6_bytes(layout):
    shards = Engine(quantised_70b(2, 4, 128), unconnected_mesh(layout, 0, torch.device("meta"))).shards
    parts = [part for part in shards.frozen if part.parameter.layer is not None and len(part.parameter.shape) > 1]
    held = sum(part.master.nbytes + part.weight.untyped_storage().nbytes() for part in parts)
    assert held * layout.devices / sum(part.parameter.size for part in parts) == 0.5625


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(zero=0, recompute="full"), Layout(dp=2, recompute="full")], ids=str)
def test_planner_knows_the_peak_within_5_percent(layout):
    config = quantised_70b(16, layout.dp, 4096)
    counts = run_step(config, layout, 0)
    work = Workload(config.model.architecture, 4096, layout.dp, Precision.BF16, on_gpus=True)
    assert (memory_of(work, layout).total, counts.host_waits) == (pytest.approx(counts.peak_bytes, rel=0.05), 0)


def test_plan_fits_70b_on_one_80_gb_gpu_only_in_nf4_and_says_so(tmp_path):
    def report(lora):
        spec = tiny_spec(tmp_path, model={"from": str(tmp_path), "lora": lora}, data={"seq_len": 4096})
        return plan_report(spec, PlanOptions(cluster="1x1:h100-80gb"))

    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_70B))
    plain = report({})
    assert not plain.layouts
    assert "Set model.lora.quantize to nf4, which changes the run." in plain.changes
    assert any("offload to cpu, which needs 144 GB" in change for change in plain.changes)
    assert report({"quantize": "nf4"}).layouts[0].memory_parts["weights"] == pytest.approx(43.1e9, rel=0.01)


def test_nf4_with_nothing_to_quantise_is_refused(tmp_path):
    names = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    with pytest.raises(InputError, match="no matrix of the blocks is frozen"):
        validate(tiny_spec(tmp_path, model={"lora": QLORA | {"train_modules": names}}), ())
