"""Muon equals torch.optim.Muon, on one device and however its matrices are sharded."""

import dataclasses

import pytest
import torch

from benchmarks.dry_run import CASES, run_step
from benchmarks.plain_runs import run_without_data
from everstep.service.planner.memory import memory_of, state_bytes
from everstep.service.planner.options import PlanOptions
from everstep.service.planner.workload import Workload
from everstep.service.runs.dcp import export_dcp
from everstep.service.runs.planning import plan_report
from everstep.service.runs.recipe import with_optimizer
from everstep.service.runs.validation import validate
from everstep.service.spec.schema import TrainSpec
from everstep.workers.contract.config import Names, Precision
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.state.sharding import SCALARS, state_of
from everstep.workers.trainer.optim import muon
from tests.support.local_training import LocalJob, ending_at
from tests.support.models import pretrained_run
from tests.support.random_checkpoints import random_checkpoint
from tests.support.reference import assert_bit_for_bit, column, first_model, plain_loop
from tests.support.specs import start_run, tiny_spec
from tests.workers.test_same_run import stored

MUON = {"optimizer": "muon", "lr": 3e-3, "weight_decay": 0.5, "no_weight_decay": ["o_proj"]}
RELAYS = {
    "llama": [
        Layout(dp=3),
        Layout(dp=2, tp=2, zero=0),
        Layout(pp=2, tp=2, schedule="interleaved"),
        Layout(dp=2, cp=2, shard_size=2, offload="cpu"),
        Layout(dp=2, tp=2, zero=1),
    ],
    "qwen3_moe": [
        Layout(dp=2, ep=2, tp=2),
        Layout(dp=4, ep=2, zero=0),
        Layout(dp=4, ep=2),
        Layout(dp=3, zero=2),
        Layout(dp=2, pp=2, ep=2),
    ],
}


def assert_near(records, expected):
    assert column(records, "loss") == pytest.approx(column(expected, "loss"), rel=0, abs=1e-3)
    assert column(records, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-2)


def assert_same_movement(config, checkpoint, model):
    """Losses alone would hide one matrix that is updated wrongly."""
    first = first_model(config)
    for found in (found for found in config.model.architecture.weights if found.uses_muon):
        start, end = (one.get_parameter(found.name).data.view(found.shape) for one in (first, model))
        error = stored(config, checkpoint, found.name, found.shape) - end
        if found.name.endswith("mlp.gate.weight"):  # the rows' mean has no gradient, and moves by rounding alone
            error -= error.mean(dim=0)
        assert error.norm() < 0.1 * (end - start).norm(), found.name


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_stack_is_orthogonalised_as_pytorch_does_each_matrix(shape):
    stack = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    stack *= torch.tensor([1e-4, 1, 50])[:, None, None]
    for gradient, result in zip(stack, muon.orthogonalised(stack.bfloat16()), strict=True):
        weight = torch.zeros(shape)
        weight.grad = gradient.clone()
        torch.optim.Muon([weight], lr=1, momentum=0, adjust_lr_fn="match_rms_adamw").step()
        assert (weight / (-0.2 * 40**0.5) - result).norm() < 0.02 * result.float().norm()


@pytest.mark.slow
@pytest.mark.parametrize("family", RELAYS)
def test_ten_steps_on_one_device_match_pytorch_and_go_on_bit_for_bit_after_a_stop(tmp_path, warm_parent, family):
    config = pretrained_run(tmp_path, family, train=MUON)
    records, model, _ = plain_loop(config)
    with LocalJob(config, warm_parent) as job:
        unbroken = job.launch(Layout(micro_batch_size=8)).finish()
        assert_near(unbroken, records)
        assert_same_movement(config, job.save(), model)
    with LocalJob(ending_at(config, 4), warm_parent) as job:
        job.launch(Layout(micro_batch_size=8)).finish()
        job.config = config
        assert_bit_for_bit(job.launch(Layout(micro_batch_size=8), job.source().state).finish(), unbroken)


@pytest.mark.slow
def test_lora_factors_are_matrices(tmp_path, warm_parent):
    model = {"lora": {"rank": 4, "train_modules": ["norm"]}}
    config = pretrained_run(tmp_path, "llama", train=MUON | {"no_weight_decay": []}, model=model)
    with LocalJob(config, warm_parent) as job:
        assert_near(job.launch(Layout(micro_batch_size=8)).finish(), plain_loop(config)[0])


@pytest.mark.slow
@pytest.mark.parametrize("family", RELAYS)
def test_run_is_the_same_across_layouts_and_resizes(tmp_path, warm_parent, family):
    config = pretrained_run(tmp_path, family, train=MUON)
    records, model, _ = plain_loop(config)
    with LocalJob(config, warm_parent) as relay:
        for number, layout in enumerate(RELAYS[family], 1):
            relay.config, source = ending_at(config, 2 * number), relay.save() if number == 3 else relay.source().state
            made = relay.launch(layout, source, verification=True, replay_every_steps=1000).finish()
            assert_near(made, records[: 2 * number])
        assert_same_movement(config, relay.save(), model)


@pytest.mark.slow
def test_each_of_eight_ranks_does_an_eighth_of_the_work_in_the_planned_memory(monkeypatch):
    case, done = CASES["8B on 8"], []
    config = run_without_data(case.settings | {"num_hidden_layers": 8}, 8, 512, Precision.BF16)
    shape = with_optimizer(config.model.architecture, TrainSpec(optimizer="muon"))
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, architecture=shape))
    real = muon.orthogonalised
    monkeypatch.setattr(muon, "orthogonalised", lambda stack: done.append(stack.numel()) or real(stack))
    layout = Layout(dp=4, tp=2, zero=1, shard_size=2)
    counts = run_step(config, layout, rank=5)
    assert 8 * sum(done) == sum(found.size for found in shape.weights if found.uses_muon)
    planned = memory_of(Workload(shape, 512, 8, Precision.BF16, on_gpus=True), layout)
    assert planned.total == pytest.approx(counts.peak_bytes, rel=0.05)
    own = sum(held.piece.size_bytes for held in state_of(shape, layout, 0) if held.piece not in SCALARS)
    assert state_bytes(shape, layout, 0) == own


def test_plan_has_less_state_and_a_longer_update(tmp_path):
    adamw, ours = (
        plan_report(tiny_spec(tmp_path, train={"optimizer": name}), PlanOptions(cluster="1x1:h100-80gb")).layouts[0]
        for name in ("adamw", "muon")
    )
    matrices = 5 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 67 * 32)
    assert adamw.memory_parts["optimizer"] - ours.memory_parts["optimizer"] == 4 * matrices
    assert ours.step_parts["optimizer"] > adamw.step_parts["optimizer"]


def test_state_of_one_optimizer_is_never_taken_for_the_others(tmp_path):
    config = start_run(tiny_spec(tmp_path, train={"optimizer": "muon"}))
    checkpoint, _ = random_checkpoint(config, 3)
    with pytest.raises(InputError, match=r"train\.optimizer is not that of the run in .*, which is muon"):
        validate(tiny_spec(tmp_path / "fork", fork_from={"output": config.output}), ())
    with pytest.raises(InputError, match="the run trains with Muon"):
        export_dcp(config, checkpoint, tmp_path / "dcp", Names.TRANSFORMERS)
