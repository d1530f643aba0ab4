"""What lets the dashboard stand in for the terminal: downloads, drafts, plans, and a phone. In Chromium."""

import re
import tarfile

import pytest
import yaml
from playwright.sync_api import expect

from everstep.service.domain.job_state import Worker
from everstep.service.operations.provenance import take_output
from everstep.workers.contract.layout import Layout
from everstep.workers.models.export import export_model
from everstep.workers.storage.output import Output
from tests.api.test_dashboard import event, printed, refresh, steps
from tests.api.test_plan import document
from tests.support.browser import browse_fixture, chromium_fixture  # noqa: F401
from tests.support.models import save_model
from tests.support.random_checkpoints import random_checkpoint
from tests.support.specs import TINY, start_run, tiny_document, tiny_spec

pytestmark = pytest.mark.slow
CUT_OFF = """() => [...document.querySelectorAll("body *")].filter((element) => {
  const box = element.getBoundingClientRect();
  let outer = element.parentElement;
  while (outer && !/auto|scroll/.test(getComputedStyle(outer).overflowX)) outer = outer.parentElement;
  const isMeant = outer || element.closest(".js-plotly-plot, .editor, #js-plotly-tester");
  return !isMeant && box.width > 1 && box.right > innerWidth + 1;
}).map((element) => element.outerHTML.slice(0, 100))"""


@pytest.fixture
def dashboard(served, browse):
    return browse(served)


@pytest.fixture
def trained(jobs, move, tmp_path):
    def trained(**changes):
        config = start_run(spec := tiny_spec(tmp_path, **changes))
        take_output(jobs.store, job := jobs.store.add_job(spec, None, "admin"), Output(config.output))
        checkpoints = [random_checkpoint(config, step)[0] for step in (10, 20)]
        jobs.store.update(job, total_steps=20)
        move(job.id, "succeeded", steps(1, 20), step=20, generation=1)
        return job.id, config, checkpoints

    return trained


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_any_checkpoints_model_or_adapter_is_downloaded_as_the_export_has_it(dashboard, trained, tmp_path):
    job_id, config, (earlier, _) = trained(model=save_model(tmp_path, TINY) | {"lora": {"rank": 2}})
    export_model(config, earlier, tmp_path / "export")
    dashboard.log_in("secret", f"/jobs/{job_id}/checkpoints")
    for choice, name, folder in (
        ("The merged model", "tiny-10", ""),
        ("The adapter alone", "tiny-10-adapter", "adapter"),
    ):
        dashboard.button("Download step 10").click()
        dashboard.page.get_by_label("Contents").select_option(label=choice)
        with dashboard.page.expect_download() as download:
            dashboard.button("Download it").click()
        assert (download.value.failure(), download.value.suggested_filename) == (None, f"{name}.tar"), (
            download.value.url
        )
        with tarfile.open(download.value.path()) as archive:
            archive.extractall(tmp_path / "fetched", filter="data")
        assert contents(tmp_path / "fetched" / name) == contents(tmp_path / "export" / folder)


def test_best_step_is_shown_and_downloaded(dashboard, trained, move):
    job_id, *_ = trained()
    move(job_id, "succeeded", step=20, generation=1, best_step=10, best_eval_loss=2.75)
    dashboard.log_in("secret", f"/jobs/{job_id}")
    shown = dashboard.page.locator(".figure", has_text="Best step").text_content()
    assert shown.startswith("Best step10eval loss 2.75")
    dashboard.go(f"/jobs/{job_id}/checkpoints")
    dashboard.button("Download step 20").click()
    dashboard.page.locator("dialog select").first.select_option(label="The best: step 10")
    with dashboard.page.expect_download() as download:
        dashboard.button("Download it").click()
    assert (download.value.failure(), download.value.suggested_filename) == (None, "tiny-10.tar")


def test_copy_and_fork_of_a_finished_job_are_valid_as_they_stand_and_a_fork_names_its_parent(dashboard, trained):
    job_id, *_ = trained()
    dashboard.log_in("secret")
    for link, name in (
        ("Edit as a new job", "tiny-copy"),
        ("Edit as a new job", "tiny-copy-2"),
        ("Fork", "tiny-fork-20"),
    ):
        dashboard.go(f"/jobs/{job_id}/spec")
        dashboard.link(link).click()
        expect(dashboard.region("Check")).to_contain_text(f"/{name}")
        dashboard.submit()
        expect(dashboard.page.get_by_role("heading", level=1)).to_have_text(name)
    expect(dashboard.page.get_by_text("forked from tiny after step 20").get_by_role("link")).to_be_visible()


def test_draft_for_another_user_is_in_their_folder_and_has_nothing_private(jobs, user, tmp_path):
    spec = tiny_spec(tmp_path, env={"KEY": "private"}, secrets=["HF_TOKEN"], priority=5)
    draft = user("ann", max_priority=1).get(f"/v1/jobs/{jobs.store.add_job(spec, None, 'admin').id}/draft").json()
    assert [draft[field] for field in ("env", "secrets", "priority")] == [{}, [], 1]
    assert draft["output"] == f"{tmp_path}/users/ann/runs/tiny-copy"


def test_editor_marks_the_line_of_each_error_and_keeps_its_draft_until_a_logout(dashboard, tmp_path):
    wrong = tiny_document(tmp_path, train={"lr": "fast"}, data={"seq_length": 8}, resources={"devices": {"min": 0}})
    text, page = yaml.safe_dump(wrong), dashboard.page
    dashboard.log_in("secret", "/submit")
    dashboard.write_spec(text)
    expect(page.locator(".line.faulty")).to_have_text(["seq_length: 8", "min: 0", "lr: fast"])
    for leave in (page.reload, lambda: (dashboard.link("Jobs").click(), page.go_back())):
        leave()
        expect(page.get_by_label("Job spec")).to_have_value(text)
    dashboard.button("Log out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_comparison_outlasts_another_tab_and_names_each_run(dashboard, jobs, move, tmp_path):
    one, other = (
        jobs.store.add_job(tiny_spec(tmp_path / name, name=name), None, "admin").id for name in ("one", "two")
    )
    move(one, "running", steps(1, 4), step=4), move(other, "running", steps(1, 3), step=3)
    dashboard.log_in("secret", f"/jobs/{one}?with={other}")
    for tab in ("Events", "Overview"):
        dashboard.link(tab).click()
    expect(dashboard.region("Loss").locator(".js-line")).to_have_count(2)
    hovers = dashboard.region("Loss").get_by_role("img").first.evaluate("({data}) => data.map((one) => one.text[0])")
    assert hovers[:2] == [f"two ({other[:6]}): 1.000", f"one ({one[:6]}): 1.000"]
    assert dashboard.page.url.endswith(f"?with={other}")


def test_plan_takes_numbers_as_typed_marks_a_stale_table_and_outlasts_an_outage(dashboard, tmp_path):
    page, layouts = dashboard.page, dashboard.region("Layouts")
    dashboard.log_in("secret", "/plan")
    page.get_by_label("Job spec").fill(yaml.safe_dump(document(tmp_path)))
    for label, value in (
        ("Cluster", "2x8:h100-80gb"),
        ("Token budget", "1B"),
        ("Dollars", "3,5"),
        ("Network", "1,000"),
    ):
        page.get_by_role("textbox", name=label).fill(value)
    dashboard.button("Rank layouts").click()
    expect(page.get_by_role("alert")).to_have_text('Price cannot be "3,5". Make it a number, such as 2.5.')
    page.get_by_role("textbox", name="Dollars").fill("$3")
    page.route("**/v1/**", lambda route: route.abort())
    dashboard.button("Rank layouts").click()
    expect(page.get_by_text("The service has not answered")).to_be_visible()
    page.unroute("**/v1/**")
    expect(layouts).to_contain_text("1,000,000,000 tokens at $3 a device-hour")
    expect(page.get_by_text("The service has not answered")).to_have_count(0)
    expect(layouts.get_by_role("row").nth(1)).to_contain_text(re.compile(r"\d GB.*\d s"))
    page.get_by_role("textbox", name="Dollars").fill("4")
    expect(page.get_by_text("Rank them again")).to_be_visible()


def test_changed_role_shows_without_a_reload(dashboard, http):
    dashboard.log_in(http.post("/v1/tokens", json={"user": "ann", "role": "viewer"}).json()["token"], "/submit")
    expect(dashboard.page.get_by_text("A viewer cannot submit jobs")).to_be_visible()
    http.patch("/v1/users/ann", json={"role": "user"}).raise_for_status()
    refresh(dashboard)
    expect(dashboard.page.get_by_label("Job spec")).to_be_visible()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("plan?top=lots", "{}"),
        ("plan?bytes_per_parameter=2", "{}"),
        ("jobs/ID/rollback", "{to_step: -1}"),
        ("jobs/ID/rollback", "{to_step: 1, skip: [[1]]}"),
        ("jobs/ID/update", "{set: 3}"),
        ("jobs/ID/profiles", '{"steps": 1.5}'),
        ("tokens", '{"user": "ann", "role": "king"}'),
        ("tokens", "{"),
    ],
)
def test_no_refusal_is_in_a_validators_words(http, route, body):
    answer = http.post(f"/v1/{route}", content=body)
    assert answer.status_code == 422
    assert re.match(r"[\w .]+ (cannot be|is not|is missing)", detail := answer.json()["detail"]), detail
    assert not re.search("should|valid|Field|pattern", detail)


def test_nothing_is_cut_off_at_a_phones_width_and_no_internal_name_shows(served, browse, trained, move):
    job_id, *_ = trained(name="a-long-name-" * 5)
    workers = tuple(Worker(rank, "node-0", f"cpu:{rank}", 9, rank, 0, 0, 0) for rank in range(2))
    fault = event("fault", 5, "Lost.", cause="node_lost", rank=0, node_id="node-0", device="cpu:0", evidence={})
    later = [
        event("recovered", 5, source="peer", seconds=1, steps_lost=0),
        event("checkpoint_failed", 6),
        *printed("x" * 200),
    ]
    move(job_id, "running", [fault, *later], layout=Layout(dp=2), workers=workers, step=20, generation=1)
    dashboard, job = browse(served, viewport={"width": 360, "height": 740}), f"/jobs/{job_id}"
    dashboard.log_in("secret")
    tabs = (f"{job}/{tab}" for tab in ("events", "checkpoints", "logs", "spec", "incidents/1"))
    for route in ("/jobs", job, *tabs, "/cluster", "/nodes/node-0", "/plan", "/submit", "/disk"):
        dashboard.go(route)
        dashboard.page.reload()
        expect(dashboard.page.get_by_role("heading", level=1)).to_be_visible()
        expect(dashboard.page.locator(".loading:visible")).to_have_count(0)
        assert dashboard.page.evaluate(CUT_OFF) == [], route
        assert not re.search("node_lost|checkpoint_failed|undefined|NaN", dashboard.page.inner_text("main")), route
