import numpy as np
import pytest

from everstep.service.controller.spike_handler import accepted_batch
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import Spike
from everstep.workers.trainer.resilience.spikes import find_excess
from tests.support.local_training import LocalJob
from tests.support.specs import SHARED, needs_shared, start_run, tiny_spec


def falling_curve(steps=64):
    noise = np.random.default_rng(0).normal(size=(steps, 2))
    return (np.stack([np.linspace(6, 3, steps), np.ones(steps)], axis=1) + 0.05 * noise).astype(np.float32)


def test_jump_is_found_on_a_falling_curve_also_soon_after_others():
    recent = falling_curve()
    recent[-5:] = 9, 80
    assert find_excess(recent, 3.4, 2) is None
    assert find_excess(recent, 5, 1).figure == "loss"
    assert find_excess(recent, 3, 40).figure == "grad_norm"


def test_nothing_is_a_spike_until_there_is_something_to_compare_with():
    recent = falling_curve()
    recent[:50] = 0
    assert find_excess(recent, 100, 100) is None


@needs_shared
@pytest.mark.slow
@pytest.mark.long
def test_clean_text_raises_no_alarm_in_2000_steps(tmp_path, warm_parent):
    data, model = (
        {"train": str(SHARED / "data/corpora/c4_demo.jsonl"), "seq_len": 64},
        {"overrides": {"num_hidden_layers": 1}},
    )
    config = start_run(
        tiny_spec(tmp_path, data=data, model=model, train={"steps": 2000, "lr": 3e-3, "global_batch_size": 4})
    )
    with LocalJob(config, warm_parent) as job:
        assert len(job.launch(Layout(micro_batch_size=4)).finish()) == 2000
    assert job.heard(Spike) == []


@pytest.mark.parametrize(("later", "batch"), [([], 0), (["suspended"], 7), (["suspended", "rolled_back"], 0)])
def test_spike_counts_as_accepted_only_once_the_job_has_been_suspended_for_it(later, batch):
    events = [{"kind": "spike", "action": "suspend", "batch": 7}, *({"kind": kind} for kind in later)]
    assert accepted_batch(events) == batch
