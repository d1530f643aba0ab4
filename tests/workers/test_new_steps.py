"""After a skip or a new length, the reference pass looks only at the steps whose batches it has not seen."""

import dataclasses
import random

import pytest

from everstep.service.runs.resolving import resolve
from everstep.workers.data.batches import Batches, without_batch_of
from everstep.workers.data.timetable import first_new_step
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
