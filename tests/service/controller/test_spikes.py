"""`health.on_spike`, through the real driver, controller and trainer."""

import contextlib
import json
import random

import pytest

from everstep.service.domain.events import EntryKind
from everstep.service.domain.users import ADMIN
from everstep.service.operations import steering
from everstep.service.runs.resolving import resolve
from everstep.service.spec.loading import load_spec
from everstep.workers.data.batches import Batches
from tests.service.test_trackers import as_tensorboard_shows
from tests.support.rayless import Rayless
from tests.support.reference import assert_same_run, column, plain_loop
from tests.support.specs import tiny_spec

pytestmark = pytest.mark.slow
STEPS, SPIKE = 60, 45
# One update that is far too large.
DAMAGE = [{"at_step": SPIKE - 1, "set": {"train.lr": 1.0}}, {"at_step": SPIKE, "set": {"train.lr": 3e-3}}]


@pytest.fixture
def service(tmp_path, monkeypatch, warm_parent):
    with contextlib.closing(Rayless(tmp_path, monkeypatch, parent=warm_parent)) as rayless:
        yield rayless


def spec_of(folder, garbage_at=None, devices=1, **fields):
    """Each document is a row. That with which batch `garbage_at` begins is replaced."""
    draw = random.Random(0)
    texts = ["".join(draw.choices("abcdefgh", k=15)) for _ in range(400)]

    def write():
        (folder / "text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
        data, model = {"train": "text.jsonl", "seq_len": 16, "pack": False}, {"overrides": {"num_hidden_layers": 1}}
        train = {"steps": STEPS, "global_batch_size": 2, "lr": 3e-3}
        return tiny_spec(folder, data=data, model=model, train=train, resources={"devices": devices}, **fields)

    if garbage_at:
        row = Batches.of_run(resolve(write(), ()).config).of_step(garbage_at).input_ids[0]
        texts[texts.index(bytes(row[:15].tolist()).decode())] = "QWERTYUIOPASDFG"
    return write()


def run_until_it_stops(service, spec):
    job = service.jobs.submit(spec).id
    return job, service.wait_for_end(job)


def events(service, job, *kinds):
    return [event for event in service.records(job) if event["kind"] in kinds]


def assert_is_the_run_of_its_stored_spec(service, job):
    stored = load_spec(service.output.spec)
    assert stored.data.skip == service.jobs.get(job).spec.data.skip
    assert_same_run(service.records(job, EntryKind.STEP), plain_loop(resolve(stored, ()).config)[0])


@pytest.mark.parametrize(
    ("policy", "action", "parallel"),
    [("alert", "alert", {"tp": 2}), ("skip", "skip", {"tp": 1, "zero": 3}), ("rollback", "skip", {"cp": 2})],
)
def test_bad_batch_is_blamed_on_its_row_and_costs_no_other_batch(service, tmp_path, policy, action, parallel):
    job, status = run_until_it_stops(
        service, spec_of(tmp_path, SPIKE, 2, health={"on_spike": policy}, parallel=parallel)
    )
    (spike,) = events(service, job, "spike", "rolled_back")
    assert (status.state, spike["batch"], spike["blames"], spike["action"]) == ("succeeded", SPIKE, "data", action)
    assert status.generation == 1
    assert spike["rows"][0]["text"].startswith("QWERTY")
    assert service.jobs.get(job).spec.data.skip == [(SPIKE, SPIKE)] * (action == "skip")
    assert_is_the_run_of_its_stored_spec(service, job)


def test_damaged_weights_cost_no_batch_and_blame_no_row(service, tmp_path):
    job, status = run_until_it_stops(service, spec_of(tmp_path, changes=DAMAGE, health={"on_spike": "skip"}))
    (spike,) = events(service, job, "spike", "skipped")
    assert (status.state, status.step, spike["blames"], spike["rows"]) == ("suspended", SPIKE - 1, "weights", [])
    assert "The weights are damaged" in status.reason
    service.jobs.resume(job)
    assert (service.wait_for_end(job).state, service.jobs.get(job).spec.data.skip) == ("succeeded", [])


def test_rollback_skips_around_the_spike_until_its_limit_and_a_skip_can_be_taken_back(service, tmp_path):
    health = {"on_spike": "rollback", "max_rollbacks": 1}
    spec = spec_of(tmp_path, changes=DAMAGE, health=health, checkpoint={"keep_every_steps": 30})
    job = service.jobs.submit(spec).id
    service.wait_until(lambda: events(service, job, "rolled_back"), "the rollback")
    service.kill_controller(job)
    status = service.wait_for_end(job)
    first, rollback, second = events(service, job, "spike", "rolled_back")
    assert (first["action"], second["action"], status.state) == ("rollback", "suspend", "suspended")
    assert (rollback["step"], rollback["skip"]) == (SPIKE - 11, [[SPIKE - 10, SPIKE + 10]])
    assert column(rollback["abandoned"], "step") == list(range(SPIKE - 10, SPIKE))
    assert "health.max_rollbacks of 1 is used up" in status.reason
    steps = service.records(job, EntryKind.STEP)
    assert column(steps, "batch") == [*range(1, SPIKE - 10), *range(SPIKE + 11, SPIKE + 21)]

    steering.roll_back(service.jobs, job, 30, [], ADMIN, unskip=[(SPIKE - 10, SPIKE + 5)])
    steering.update(service.jobs, job, {"train.lr": 3e-3}, SPIKE - 1, ADMIN)
    service.wait_until(lambda: not service.jobs.get(job).acts, "both operations")
    service.jobs.resume(job)
    assert service.wait_for_end(job).state == "succeeded"
    assert service.jobs.get(job).spec.data.skip == [(SPIKE + 6, SPIKE + 10)]
    assert_is_the_run_of_its_stored_spec(service, job)
    steps, shown = service.records(job, EntryKind.STEP), service.output.root / "tensorboard"
    assert as_tensorboard_shows(shown, "train/tokens_trained") == [(one["step"], 30 * one["step"]) for one in steps]
    assert as_tensorboard_shows(shown, "grad_norm/0") == [(1, pytest.approx(steps[0]["grad_norms"]["0"]))]
