"""The learning rate, as a function of the step."""

import math

from everstep.workers.contract.config import Schedule, TrainConfig


def learning_rate(train: TrainConfig, step: int) -> float:
    """Steps count from 1. The last step of the warm-up has `lr`, and the last of the decay `min_lr`."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    decay_start, decay_steps = train.warmup_steps, train.decay_steps
    if train.schedule is Schedule.WSD:
        # The decay ends with the run, and never begins inside the warm-up.
        decay_steps = min(decay_steps, train.steps - train.warmup_steps)
        decay_start = train.steps - decay_steps
    if train.schedule is Schedule.CONSTANT or decay_steps <= 0 or step <= decay_start:
        return train.lr
    done = min(1.0, (step - decay_start) / decay_steps)
    left = (1 + math.cos(math.pi * done)) / 2 if train.schedule is Schedule.COSINE else 1 - done
    return train.min_lr + (train.lr - train.min_lr) * left
