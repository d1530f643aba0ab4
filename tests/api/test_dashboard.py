"""The dashboard in Chromium, on a service whose jobs the tests move by hand."""

import dataclasses
import re
import time

import pytest
import yaml
from fastapi.testclient import TestClient
from playwright.sync_api import expect

from everstep.service.domain.events import Entry, EntryKind
from everstep.service.domain.job_state import DesiredState, Worker
from everstep.service.health.quarantine import Strike
from everstep.service.store.cluster_records import ClusterView, Holding
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.usage import TimeParts
from tests.support.browser import browse_fixture, chromium_fixture  # noqa: F401
from tests.support.specs import tiny_document, tiny_spec, wait_for

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><i>it</i>"
LAYOUT = Layout(dp=2, tp=2)
WORKERS = tuple(Worker(rank, f"node-{rank // 2}", f"cpu:{rank % 2}", 9, rank // 2, rank % 2, 0, 0) for rank in range(4))


def event(kind, step, message="", **details):
    return Entry(0, EntryKind.EVENT, {"time": time.time(), "kind": kind, "step": step, "message": message, **details})


def steps(first, last):
    records = ({"step": step, "loss": 1 / step, "tokens": 8, "seconds": 1} for step in range(first, last + 1))
    return [Entry(0, EntryKind.STEP, record) for record in records]


def printed(*texts, rank=0):
    return [Entry(0, EntryKind.LOG, {"time": time.time(), "rank": rank, "text": text}) for text in texts]


def refresh(dashboard):
    """As when its tab comes to the front, which saves waiting for the next poll."""
    dashboard.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def tab_to(dashboard, target):
    expect(target).to_be_visible()
    for _ in range(40):
        dashboard.page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"the Tab key does not reach {target}")


@pytest.fixture
def dashboard(served, browse):
    return browse(served)


@pytest.fixture
def add_job(jobs, tmp_path):
    def add_job(name="tiny", owner="admin", **changes):
        return jobs.store.add_job(tiny_spec(tmp_path / owner, name=name, **changes), None, owner).id

    return add_job


def test_only_the_login_page_and_the_files_need_no_token(app, http):
    stranger = TestClient(app, follow_redirects=False)
    assert stranger.get("/").status_code == 401
    assert stranger.get("/", headers={"Accept": "text/html"}).headers["Location"] == "/login"
    assert "main.js" in http.get("/").text
    assert "login.js" in stranger.get("/login").text
    plotly = stranger.get("/static/plotly.min.js")
    assert (plotly.headers["Content-Encoding"], plotly.headers["Cache-Control"]) == ("gzip", "no-cache")
    assert stranger.get(plotly.url, headers={"If-None-Match": plotly.headers["ETag"]}).status_code == 304
    assert "Content-Encoding" not in stranger.get("/static/js/main.js", headers={"Accept-Encoding": ""}).headers
    for name in ("..%2Fpages%2Findex.html", "..%2Froutes.py", "js"):
        assert stranger.get(f"/static/{name}").status_code == 404


def test_login_keeps_the_route_and_not_the_token_and_the_theme_outlasts_it(dashboard):
    page, root = dashboard.page, dashboard.page.locator("html")
    page.emulate_media(color_scheme="dark")
    dashboard.go("/cluster")
    page.get_by_label("Token").fill("wrong")
    dashboard.button("Log in").click()
    expect(page.get_by_role("alert")).to_contain_text("wrong")
    page.get_by_label("Token").fill("secret")
    dashboard.button("Log in").click()
    expect(dashboard.region("Nodes")).to_contain_text("node-2")
    kept = page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")
    assert (kept, page.url) == ('[{},{},""]', f"{dashboard.url}/#/cluster")
    assert page.evaluate("typeof Plotly") == "undefined"

    expect(root).to_have_attribute("data-theme", "dark")
    dashboard.button("Switch to the light theme").click()
    page.goto(f"{dashboard.url}/login#/jobs")  # where a link from another site ends up
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    expect(root).to_have_attribute("data-theme", "light")
    dashboard.button("Log out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert not dashboard.context.cookies()


def test_markup_stays_text_on_every_page(dashboard, add_job, jobs, move, tmp_path):
    job_id, page = add_job(output=str(tmp_path / MARKUP), env={"NOTE": MARKUP}), dashboard.page
    evidence = {"error": MARKUP, MARKUP: [MARKUP], "ranks": {"0": MARKUP}, "stacks": {"0": MARKUP}}
    fault = event("fault", 2, MARKUP, cause=MARKUP, rank=0, node_id="node-0", device=MARKUP, evidence=evidence)
    quarantine = event("quarantined", 2, MARKUP, node_id="node-0", device="cpu:0")
    move(job_id, "recovering", [*steps(1, 3), fault, quarantine, *printed(MARKUP)], step=3, reason=MARKUP)
    jobs.store.cluster.publish(ClusterView(tuple(jobs.nodes), (), (Holding(job_id, "node-1", ("cpu:1",)),)))
    dashboard.log_in("secret")
    job = f"/jobs/{job_id}"
    places = {"/jobs": ".reason", "/cluster": ".quarantine", f"{job}/events": "tbody", f"{job}/logs": ".log"}
    places |= {
        "/nodes/node-0": "td.prose",
        f"{job}/spec": ".yaml",
        f"{job}/incidents/1": "pre",
        f"/submit?like={job_id}": ".editor",
        job: ".heading",
    }
    for route, selector in places.items():
        dashboard.go(route)
        expect(page.locator(selector)).to_contain_text(MARKUP)
        assert page.locator("main img, main i").count() == 0
    dashboard.fault_marks().hover(force=True)
    expect(dashboard.region("Loss").locator(".hoverlayer")).to_contain_text("i it /i")


def test_viewers_read_and_users_steer_only_their_own_jobs(dashboard, add_job, http, jobs):
    token = http.post("/v1/tokens", json={"user": "ann"}).json()["token"]
    own, _ = add_job("hers", "ann"), add_job("his", "bob")
    dashboard.log_in(token)
    dashboard.button("Suspend hers").click()
    expect(dashboard.page.get_by_text("Suspending")).to_be_visible()
    assert jobs.get(own).wish is DesiredState.SUSPEND
    expect(dashboard.button("Suspend his")).to_have_count(0)
    dashboard.page.get_by_label("Owner").fill("bob")
    expect(dashboard.page.locator("td.name a")).to_have_text(["his"])
    dashboard.link("Cluster").click()
    expect(dashboard.region("Nodes")).to_contain_text("node-0")
    expect(dashboard.button("Cordon node-0")).to_have_count(0)

    http.patch("/v1/users/ann", json={"role": "viewer"})
    dashboard.go("/jobs")
    dashboard.page.reload()
    expect(dashboard.link("hers")).to_be_visible()
    expect(dashboard.button("Cancel hers").or_(dashboard.link("Submit"))).to_have_count(0)


def test_others_see_who_took_over_a_job_and_its_log_only_with_a_grant(dashboard, add_job, http, jobs):
    token = http.post("/v1/tokens", json={"user": "ann"}).json()["token"]
    job_id, heir = add_job("his", "bob"), add_job("later", "bob", output="other")
    jobs.store.update(jobs.get(job_id), entries=printed("a private row"), taken_over_by=heir)
    dashboard.log_in(token, f"/jobs/{job_id}/logs")
    expect(dashboard.link(heir)).to_be_visible()
    expect(dashboard.page.get_by_role("log")).to_have_text("Only bob and admins may read this log")
    http.patch("/v1/users/ann", json={"may_read_logs": True})
    dashboard.page.reload()
    expect(dashboard.page.get_by_role("log")).to_contain_text("a private row")


def test_spec_is_checked_as_it_is_typed_and_a_repeated_submission_makes_one_job(dashboard, jobs, tmp_path):
    page, held = dashboard.page, []
    dashboard.log_in("secret", "/submit")
    expect(dashboard.write_spec("name: a\nname: b")).to_contain_text("name is given twice")
    expect(page.locator(".faulty")).to_have_text("name: b")

    page.route("**/v1/validate", lambda route: held.append(route), times=1)
    with page.expect_request("**/v1/validate"):
        dashboard.write_spec("stale: 1")
    verdict = dashboard.write_spec(yaml.safe_dump(tiny_document(tmp_path)))
    expect(verdict).to_contain_text("This spec is valid.")
    with page.expect_event("requestfinished"):
        held[0].continue_()
    expect(verdict).to_contain_text("This spec is valid.")

    page.route("**/v1/jobs", lambda route: (route.fetch(), route.abort()), times=1)  # its answer is lost
    dashboard.button("Submit").click()
    expect(verdict).to_contain_text("does not answer")
    assert [dashboard.submit()] == [job.id for job in jobs.store.active_jobs()]
    expect(dashboard.state).to_have_text("Queued")


def test_admin_cordons_drains_and_uncordons_and_is_told_of_an_outage(dashboard, http):
    dashboard.log_in("secret", "/cluster")
    row = dashboard.page.get_by_role("row", name="node-1")
    for buttons, state in (
        (["Cordon node-1"], "cordoned"),
        (["Drain node-1", "Drain the node"], "drained"),
        (["Uncordon node-1"], "ready"),
    ):
        for name in buttons:
            dashboard.button(name).click()
        expect(row).to_contain_text(state.capitalize())
        assert [node["state"] for node in http.get("/v1/nodes").json()["items"]] == ["ready", state, "ready"]

    for is_offline, warnings in ((True, 1), (False, 0)):
        dashboard.context.set_offline(is_offline)
        refresh(dashboard)
        expect(dashboard.page.get_by_text("has not answered")).to_have_count(warnings)
        expect(row).to_be_visible()


def test_nodes_page_shows_its_history_and_lets_an_admin_retest(dashboard, add_job, move, jobs):
    strike = dataclasses.asdict(Strike("node-1", "cpu:1", 2, time=time.time()))
    place = {"node_id": "node-1", "device": "cpu:1"}
    fault = event("fault", 2, "Rank 1 made no progress.", cause="hang", evidence={}, strike=strike, **place)
    move(add_job(), "running", [*[fault] * 50, event("quarantined", 2, "It is quarantined.", **place)])
    dashboard.log_in("secret", "/cluster")
    expect(dashboard.button("Retest node-0")).to_be_disabled()
    dashboard.link("node-1").click()
    history, device = dashboard.region("History"), dashboard.region("Devices").get_by_role("row", name="cpu:1")
    expect(device).to_contain_text(re.compile("Quarantined.*50"))
    dashboard.button("Retest cpu:1").click()
    expect(history).to_contain_text("Retest pending")
    jobs.store.cluster.end_retest(*jobs.store.node_history.pending_retests(), "All is well.", jobs.nodes[1])
    refresh(dashboard)
    expect(history).to_contain_text(re.compile("Retest passed.*All is well.*It is quarantined.*Strike cleared"))
    expect(device).to_contain_text("Idle")
    dashboard.button("Next page").click()
    expect(history.locator("tbody tr")).to_have_count(2)


def test_keyboard_alone_opens_resizes_and_cancels_a_job_and_keeps_its_focus(dashboard, add_job, jobs, move):
    job_id, keyboard = add_job(), dashboard.page.keyboard
    move(job_id, "running", layout=LAYOUT, workers=WORKERS)
    dashboard.log_in("secret")
    for target in (dashboard.link("Skip to the content"), dashboard.link("tiny"), dashboard.button("Resize")):
        tab_to(dashboard, target)
        keyboard.press("Enter")
    expect(dashboard.page.get_by_label("Fewest devices")).to_be_focused()
    keyboard.press("Tab")
    keyboard.type("4\n")
    expect(dashboard.button("Resize")).to_be_focused()
    assert jobs.get(job_id).spec.plain()["resources"]["devices"] == {"min": 1, "max": 4}

    for target in (dashboard.button("Cancel"), dashboard.button("Cancel the job")):
        tab_to(dashboard, target)
        keyboard.press("Enter")
    expect(dashboard.state).to_have_text("Cancelling")

    tab_to(dashboard, dashboard.button("Rank 0, TP group 0"))
    keyboard.press("ArrowDown")
    expect(dashboard.region("Ranks")).to_contain_text("cpu:0 of node-1")
    move(job_id, "running", layout=LAYOUT, workers=WORKERS, loss=1.25)
    refresh(dashboard)
    expect(dashboard.page.get_by_text("1.250")).to_be_visible()
    expect(dashboard.button("Rank 2, TP group 1")).to_be_focused()


def test_zoom_fetches_finer_points_and_outlasts_a_refresh_and_a_mark_opens_its_incident(dashboard, add_job, move):
    job_id, page = add_job(), dashboard.page
    fault = event("fault", 600, "Rank 1 was ended by SIGKILL.", cause="crash", rank=1, evidence={"exit_status": -9})
    recovered = event("recovered", 598, "Training again.", source="peer", seconds=1.5, steps_lost=2, devices=4)
    move(job_id, "running", [*steps(1, 1200), fault, recovered], step=1200, time_spent=TimeParts(compute=4.5))
    dashboard.log_in("secret", f"/jobs/{job_id}")
    assert dashboard.curve("Loss")[0][:2] == [4, 8]
    expect(dashboard.region("Where the time went").get_by_role("row", name="Recovery")).to_contain_text("25.0%")

    box = dashboard.region("Loss").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.4, box["y"] + 150)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.7, box["y"] + 150, steps=2)
    page.mouse.up()
    wait_for(lambda: dashboard.curve("Loss")[0][0] > 300, "the zoom", seconds=30)
    zoomed = dashboard.curve("Loss")[0]
    assert zoomed[1] == zoomed[0] + 1
    move(job_id, "running", steps(1201, 1210), step=1210)
    with page.expect_response(re.compile(rf"/chart\?first={zoomed[0]}&last={zoomed[-1]}")):
        refresh(dashboard)
    assert dashboard.curve("Loss")[0] == zoomed

    dashboard.fault_marks().hover(force=True)  # a click goes to the point that Plotly has found under the pointer
    expect(dashboard.region("Loss").locator(".hoverlayer")).to_contain_text("Crash")
    dashboard.fault_marks().click(force=True)
    expect(page).to_have_url(re.compile("/incidents/1$"))
    expect(dashboard.region("What it cost").locator(".value")).to_have_text(["1.5 s", "2", "6 s", "Peer", "4"])
    dashboard.link("tiny").click()
    expect(dashboard.open_incident("Crash")).to_contain_text("Rank 1 · its log")
    expect(dashboard.region("Evidence")).to_contain_text("signal 9")
    dashboard.link("tiny").click()
    dashboard.cancel_job()
    expect(dashboard.state).to_have_text("Cancelling")


def test_log_follows_its_end_loads_older_lines_and_filters_by_rank(dashboard, add_job, move):
    job_id, lines = add_job(), dashboard.page.locator(".entry .text")
    move(job_id, "running", printed(*(f"line {number}" for number in range(320))))
    dashboard.log_in("secret", f"/jobs/{job_id}/logs")
    expect(lines.last).to_be_in_viewport()
    move(job_id, "running", printed("the newest", rank=1))
    refresh(dashboard)
    expect(dashboard.page.get_by_text("the newest")).to_be_in_viewport()
    dashboard.button("Load older lines").click()
    expect(lines).to_have_text([*(f"line {number}" for number in range(320)), "the newest"])
    dashboard.page.get_by_label("Rank").fill("1")
    expect(lines).to_have_text(["the newest"])
