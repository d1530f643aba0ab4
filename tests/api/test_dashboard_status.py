"""The dashboard, in Chromium, says of a job only what is so."""

import pytest
import yaml
from playwright.sync_api import expect

from everstep.service.domain.users import ADMIN
from everstep.service.operations import steering
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.output import Output
from tests.api.test_dashboard import event, steps
from tests.support.browser import browse_fixture, chromium_fixture  # noqa: F401
from tests.support.specs import tiny_document
from tests.support.steering import pretend_checkpoint, recorded, steerable_spec

pytestmark = pytest.mark.slow
LAYOUT = {"dp": 2, "tp": 1, "pp": 1, "cp": 1, "ep": 1}


def test_marks_figures_and_incidents_follow_the_run(served, browse, jobs, move, tmp_path):
    job_id, dashboard = jobs.store.add_job(steerable_spec(tmp_path), None, "admin").id, browse(served)
    events = [
        *(event("checkpoint", step, seconds=1) for step in (4, 9)),
        event("updated", 1, at_step=2, set={"train.lr": 1}),
        event("resized", 1, because="update", devices=2, from_devices=2, layout=LAYOUT),
        event("updated", 2, at_step=3, set={"resources.devices": 2}),
        event("resized", 3, because="update", devices=2, from_devices=1, layout=LAYOUT),
        event("fault", 6, "The loss of step 7 is NaN.", cause="non_finite", at_step=7, evidence={}),
        event("recovered", 6, source=None, steps_lost=None, seconds=2, devices=1),
        event("rolled_back", 4),
    ]
    move(job_id, "queued", [*steps(1, 9), *events], step=4, held_devices=1)
    dashboard.log_in("secret", f"/jobs/{job_id}")
    expect(dashboard.page.locator(".figures")).to_contain_text("Last checkpoint4")
    expect(dashboard.page.locator(".figures")).to_contain_text("Devices1kept warm while it waits")
    dashboard.curve("Loss")
    marks = dashboard.region("Loss").get_by_role("img").first.evaluate("({data}) => data.at(-1)")
    assert (marks["x"], len(set(marks["marker"]["symbol"]))) == ([2, 4, 3, 6], 4)
    expect(dashboard.page.locator(".chart-tools li")).to_contain_text(["Resize", "Update", "Rollback"])
    dashboard.link("Non-finite step at step 7").click()
    expect(dashboard.page.get_by_role("heading", name="Non-finite step at step 7")).to_be_visible()
    expect(dashboard.region("What it cost").get_by_text("only the job's own code knows")).to_have_count(2)


def test_cancelled_job_trains_again_only_if_asked_and_its_abandoned_pin_is_forked(served, browse, jobs, move, tmp_path):
    spec, dashboard = recorded(steerable_spec(tmp_path)).spec, browse(served)
    job_id, page = jobs.store.add_job(spec, None, "admin").id, dashboard.page
    (generations := Generations(Output(spec.output))).claim(0)
    for step in (4, 8):
        pretend_checkpoint(spec, step)
    steering.set_pin(jobs, job_id, 8, True, ADMIN)
    move(job_id, "cancelled", step=4, generation=generations.claim(4, rollback="earlier"))
    dashboard.log_in("secret", f"/jobs/{job_id}/checkpoints")
    expect(dashboard.region("Checkpoints").get_by_text("Abandoned")).to_have_count(1)
    dashboard.button("Roll back").click()
    expect(page.get_by_label("Back to").locator("option")).to_have_count(2)
    dashboard.button("Roll back and train again").click()
    expect(dashboard.state).to_have_text("Queued")

    dashboard.link("Fork from abandoned step 8").click()
    expect(dashboard.region("Check")).to_contain_text("This spec is valid.")
    assert yaml.safe_load(page.get_by_label("Job spec").input_value())["fork_from"]["generation"] == 1
    verdict = dashboard.write_spec(yaml.safe_dump(tiny_document(tmp_path, output="big", resources={"devices": 64})))
    expect(verdict).to_contain_text("its job cannot start. It would wait for a larger cluster")


def test_latest_samples_and_rewards_are_shown(served, browse, jobs, move, tmp_path):
    job_id, dashboard = jobs.store.add_job(steerable_spec(tmp_path), None, "admin").id, browse(served)
    answers = {2: "An early answer", 4: "<b>54</b>"}
    events = [
        event("samples", step, text, samples=[{"prompt": "6 x 9?", "text": text}]) for step, text in answers.items()
    ]
    made = steps(1, 4)
    for entry in made:
        entry.record["reward_margin"] = entry.record["step"] - 2
    move(job_id, "running", [*made, *events], step=4)
    dashboard.log_in("secret", f"/jobs/{job_id}")
    expect(dashboard.region("Samples").get_by_role("cell")).to_have_text(["6 x 9?", "<b>54</b>"])
    assert dashboard.curve("Reward margin")[1] == [-1, 0, 1, 2]
    dashboard.link("After step 4, and earlier").click()
    expect(dashboard.region("Events").locator("td.prose")).to_have_text(["<b>54</b>", "An early answer"])
