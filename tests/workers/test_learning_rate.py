import pytest

from everstep.workers.contract.config import Precision, Schedule, TrainConfig, learning_rate

REST = {"global_batch_size": 1, "precision": Precision.FP32, "seed": 0, "betas": (0, 0), "eps": 1}
REST |= {"weight_decay": 0, "clip_grad_norm": None, "deterministic": False}


@pytest.mark.parametrize(
    ("schedule", "warmup_steps", "decay_steps", "expected"),
    [
        (Schedule.CONSTANT, 2, 4, [5, 10, 10, 10, 10, 10]),
        (Schedule.LINEAR, 2, 4, [5, 10, 8, 6, 4, 2]),
        (Schedule.LINEAR, 0, 4, [8, 6, 4, 2, 2, 2]),
        (Schedule.LINEAR, 2, 8, [5, 10, 9, 8, 7, 6]),
        (Schedule.COSINE, 2, 3, [5, 10, 8, 4, 2, 2]),
        (Schedule.COSINE, 2, 0, [5, 10, 10, 10, 10, 10]),
        (Schedule.COSINE, 10, 0, [1, 2, 3, 4, 5, 6]),
        (Schedule.WSD, 2, 2, [5, 10, 10, 10, 6, 2]),
        (Schedule.WSD, 2, 50, [5, 10, 8, 6, 4, 2]),
    ],
)
def test_each_step_has_its_rate(schedule, warmup_steps, decay_steps, expected):
    lengths = {"steps": 6, "warmup_steps": warmup_steps, "decay_steps": decay_steps}
    train = TrainConfig(**REST, schedule=schedule, lr=10.0, min_lr=2.0, **lengths)
    assert [learning_rate(train, step) for step in range(1, 7)] == pytest.approx(expected, rel=1e-12)
