"""The dashboard's acts, checkpoints, spikes and overlaid curves, in Chromium."""

import pytest
import yaml
from playwright.sync_api import expect

from everstep.service.domain.events import Entry, EntryKind, Scores
from everstep.service.spec.loading import parse_spec
from everstep.workers.contract.layout import Layout
from tests.api.test_dashboard import MARKUP, WORKERS, event, steps
from tests.support.browser import browse_fixture, chromium_fixture  # noqa: F401
from tests.support.steering import pretend_checkpoint, recorded, steerable_spec

pytestmark = pytest.mark.slow


def traces(dashboard, title, count):
    chart = dashboard.region(title)
    expect(chart.locator(".js-line")).to_have_count(count)
    return chart.get_by_role("img").first.evaluate("({data}) => data.slice(0, -1).map((t) => [t.x, t.opacity ?? 1])")


def test_job_is_updated_rolled_back_past_a_spike_pinned_profiled_and_forked(served, browse, jobs, move, tmp_path):
    spec, dashboard = recorded(steerable_spec(tmp_path)).spec, browse(served)
    job_id, page = jobs.store.add_job(spec, None, "admin").id, dashboard.page
    for step in (4, 8):
        pretend_checkpoint(spec, step)
    rows = [{"row": 2, "loss": 9.5, "documents": [MARKUP], "text": MARKUP}]
    events = [event("spike", 7, batch=7, action="alert", rows=rows), event("profiled", 8, act="0123456789ab")]
    move(job_id, "running", events, step=9)
    dashboard.log_in("secret", f"/jobs/{job_id}/events")
    expect(dashboard.link("Download the trace")).to_have_attribute("href", f"/v1/jobs/{job_id}/profiles/0123456789ab")

    page.get_by_text("Its worst 1 row").click()
    expect(page.locator(".spike small, .spike pre")).to_have_text([MARKUP, MARKUP])
    dashboard.button("Roll back and skip this batch").click()
    expect(page.get_by_label("Batches to skip")).to_have_value("7")
    page.get_by_label("Batches to skip").fill("7, 9-11")
    dashboard.button("Roll the job back").click()
    expect(page.get_by_text("admin's rollback is under way")).to_be_visible()

    dashboard.button("Update").click()
    page.get_by_label("Learning rate").fill("1e-4")
    page.get_by_label("Mixture").fill(f"{tmp_path}/a.jsonl 1\n{tmp_path}/b.jsonl 0.5")
    page.get_by_label("From step").fill("3")
    dashboard.button("Update the job").click()
    expect(page.get_by_role("dialog")).to_contain_text("Use 5 or later")
    page.get_by_label("From step").fill("12")
    for name in ("Update the job", "Save a checkpoint", "Profile", "Record them"):
        dashboard.button(name).click()
    expect(page.get_by_role("list", name="Operations under way").get_by_role("listitem")).to_have_count(4)
    acts = {act.kind: act for act in jobs.get(job_id).acts}
    assert (acts["rollback"].step, list(map(list, acts["rollback"].skip))) == (4, [[7, 7], [9, 11]])
    assert (acts["update"].step, acts["update"].settings["train.lr"], acts["profile"].steps) == (12, 1e-4, 2)
    assert [source["weight"] for source in acts["update"].settings["data.train"]] == [1, 0.5]

    dashboard.link("Checkpoints").click()
    for name, pins in (("Pin step 4", 1), ("Unpin step 4", 0)):
        dashboard.button(name).click()
        expect(dashboard.region("Checkpoints").get_by_text("Pinned")).to_have_count(pins)
    dashboard.link("Fork from step 4").click()
    expect(dashboard.region("Check")).to_contain_text("This spec is valid.")
    assert yaml.safe_load(page.get_by_label("Job spec").input_value())["fork_from"] == {
        "output": spec.output,
        "step": 4,
    }


def test_abandoned_branch_is_faint_and_a_job_with_its_own_code_lies_over_it(served, browse, jobs, move, tmp_path):
    own_code = parse_spec({"name": "script", "command": ["python", "a.py"]}, tmp_path)
    job_id, other = (jobs.store.add_job(spec, None, "admin").id for spec in (steerable_spec(tmp_path), own_code))
    branch = [{"step": step, "steps": 1, "curves": {"loss": [2, 2, 2], "eval_loss": [3, 3, 3]}} for step in (4, 5)]
    layout = Layout(dp=2, cp=2, zero=1, recompute="full")
    move(job_id, "running", [event("rolled_back", 3, abandoned=branch)])
    move(job_id, "running", steps(1, 4), layout=layout, workers=WORKERS)
    blank = {"loss": None, "grad_norm": None, "lr": None, "tokens": 8, "seconds": 1}
    move(other, "running", [Entry(0, EntryKind.STEP, {"step": step, **blank}) for step in (1, 2)], step=2)
    dashboard = browse(served)
    dashboard.log_in("secret", f"/jobs/{job_id}")
    assert traces(dashboard, "Loss", 2) == [[[4, 5], 0.3], [[1, 2, 3, 4], 1]]
    expect(dashboard.region("Held-out loss")).to_be_visible()
    expect(dashboard.region("Expert load")).to_be_hidden()
    expect(dashboard.region("Ranks")).to_contain_text("ZeRO 1, micro-batches of 1, full recomputation")

    for name in ("Compare", "Add its curves"):
        dashboard.button(name).click()
    assert traces(dashboard, "Tokens/s", 2) == [[[1, 2], 1], [[1, 2, 3, 4], 1]]
    assert dashboard.page.url.endswith(f"?with={other}")
    dashboard.link("script").click()
    expect(dashboard.region("Loss")).to_contain_text("Not measured")
    expect(dashboard.button("Update").or_(dashboard.link("Fork"))).to_have_count(0)


def test_each_source_and_layer_has_a_line_whose_name_stays_text(served, browse, jobs, move, tmp_path):
    job_id = jobs.store.add_job(steerable_spec(tmp_path), None, "admin").id
    figures = {"source_losses": {MARKUP: 2.5, "web": 3.0}, "grad_norms": {str(at): at + 1 for at in range(15)}}
    figures |= {"noise_scale": 4e6, "max_logit": 12.5}
    move(job_id, "running", [Entry(0, EntryKind.STEP, entry.record | figures) for entry in steps(1, 4)], step=4)
    dashboard = browse(served)
    dashboard.log_in("secret", f"/jobs/{job_id}")
    for title, lines, legend in (("Loss by source", 2, MARKUP), ("Gradient norm by layer", 15, "3 lower")):
        expect(dashboard.region(title).locator(".js-line")).to_have_count(lines)
        expect(dashboard.region(title).get_by_role("list")).to_contain_text(legend)
    expect(dashboard.region("Noise scale, in tokens")).to_contain_text("4M")
    expect(dashboard.region("Largest logit")).to_contain_text("12.5")
    expect(dashboard.region("Held-out loss by set")).to_be_hidden()
    expect(dashboard.region("Scores")).to_be_hidden()

    for step in (2, 4):
        scores = Scores("other", step, {"arc/acc": step / 8, "math": 0.125})
        jobs.store.add_scores(jobs.get(job_id), scores)
        jobs.store.update(jobs.get(job_id), entries=scores.entries())
    expect(dashboard.region("Scores").locator(".js-line")).to_have_count(2)
    expect(dashboard.region("Scores").get_by_role("listitem")).to_contain_text(["arc/acc0.5", "math0.125"])
