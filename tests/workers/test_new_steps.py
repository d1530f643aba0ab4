"""After a skip or a new length, the reference pass looks only at the steps whose batches it has not seen."""

import dataclasses
import random
from unittest import mock

import numpy as np
import pytest
import torch

from everstep.service.runs.resolving import resolve
from everstep.workers.contract.layout import Layout
from everstep.workers.data.batches import Batches, without_batch_of
from everstep.workers.data.timetable import first_new_step
from everstep.workers.parallel.mesh import unconnected_mesh
from everstep.workers.trainer.engine import Engine
from everstep.workers.trainer.reference import ReferencePass
from everstep.workers.trainer.resilience.restore import load_initial_weights
from everstep.workers.trainer.shares import Shares
from tests.support.local_training import ending_at
from tests.support.preferences import preference_run
from tests.support.steering import mixture, steerable_spec


def config_of(folder, **changes):
    return resolve(steerable_spec(folder, **changes), ()).config


def batches_of(config, steps):
    batches = Batches.of_run(config)
    return {batches.of_step(step).input_ids.tobytes() for step in steps}


def test_only_the_end_of_a_run_is_new_after_a_skip_or_a_new_length(tmp_path):
    config = config_of(tmp_path, train={"steps": 5000})
    skipping = dataclasses.replace(config, data=without_batch_of(config.data, 20))
    assert first_new_step(config, skipping, 20) == 4999
    assert first_new_step(config, config_of(tmp_path, train={"steps": 6000}), 20) == 5000
    assert first_new_step(config, config_of(tmp_path, train={"steps": 30}), 20) == 30
    assert first_new_step(skipping, config, 10) is None
    assert first_new_step(config, config_of(tmp_path, train={"steps": 5000, "seed": 9}), 20) is None


@pytest.mark.parametrize("seed", range(40))
def test_steps_before_the_first_new_one_have_batches_of_the_old_run(tmp_path, seed):
    draw = random.Random(seed)
    step, unit = draw.randint(2, 6), draw.choice(["steps", "epochs"])
    lengths = [draw.randint(14, 40) if unit == "steps" else draw.randint(25, 60) / 10 for _ in range(2)]
    options = [{"train.global_batch_size": 3}, {"data.train": mixture(a=1, b=2)}, {"train.lr": 1e-4}]
    changes = [{"at_step": at, "set": draw.choice(options)} for at in sorted(draw.sample(range(2, 12), 2))]
    skips = [[first, first + draw.randint(0, 2)] for first in sorted(draw.sample(range(step, 40, 4), 3))]
    draw.shuffle(skips)
    old, new = (
        config_of(tmp_path, train={"steps": None} | {unit: length}, data={"skip": skip}, changes=changes)
        for length, skip in zip(lengths, (skips[:1], skips[: draw.randint(1, 3)]), strict=True)
    )
    known = batches_of(old, range(step, old.train.steps + 1))
    assert batches_of(new, range(step, first_new_step(old, new, step))) <= known


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_reference_is_whole_after_a_look_at_the_new_steps_alone(tmp_path, objective):
    longer = preference_run(tmp_path, objective, data={"eval": 0.1}, train={"steps": 9})
    longer = dataclasses.replace(longer, data=without_batch_of(longer.data, 3))
    first = ending_at(dataclasses.replace(longer, data=dataclasses.replace(longer.data, skip=())), 7)
    mesh = unconnected_mesh(Layout(micro_batch_size=8), 0, torch.device("cpu"))
    load_initial_weights(first, (engine := Engine(first, mesh)).shards.trained, mesh)
    reference = ReferencePass(first, engine, mesh)
    for config, step in ((first, 1), (longer, 2)):
        own = Shares(config, Batches.of_run(config), mesh, reference.table)
        shares = mock.Mock(wraps=own, batches=own.batches)
        assert reference.run(config, shares, step, lambda: False, lambda *_: None)
    assert [call.args[0] for call in shares.of_step.call_args_list] == [6, 7, 8, 9]
    needed = [part for one in map(own.of_step, range(2, 10)) for part in (one, one.mismatched) if part]
    assert not any(np.isnan(part.reference).any() for part in needed)
