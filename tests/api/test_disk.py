"""Measuring, cleaning and deleting. Runs are prepared as the leader does it, and their steps are pretended."""

import dataclasses
import hashlib
import itertools
import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

from everstep.service.disk import caches, cleaning
from everstep.service.disk.needs import Needs
from everstep.service.domain.events import Entry, EntryKind
from everstep.service.domain.job_state import JobState
from everstep.service.domain.settings import DiskRetention
from everstep.service.domain.users import ADMIN
from everstep.service.leader.preparation import Preparation
from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.records.run_record import require_config
from everstep.workers.state import pins
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.state.reference_table import ReferenceFiles
from everstep.workers.storage.files import cache_folder
from everstep.workers.storage.generations import Generations
from everstep.workers.storage.json_lines import append_lines
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputLock
from tests.support.browser import browse_fixture, chromium_fixture  # noqa: F401
from tests.support.problems import detail
from tests.support.specs import wait_for
from tests.support.steering import course, pretend_checkpoint, steerable_spec

LONG_AGO = time.time() - 40 * 86400
TEXT = b"".join(json.dumps({"text": f"u{number:03d}"}).encode() + b"\n" for number in range(20))


@pytest.fixture
def run(jobs, tmp_path):
    def run(name="out", state="succeeded", owner="admin", ended_at=LONG_AGO, **fields):
        """It saves steps 4, 8 and 12, is rolled back to 4, saves 8 again, and is killed as it saves step 10."""
        job = jobs.store.add_job(steerable_spec(tmp_path, **{"output": name} | fields), None, owner)
        preparation, output = Preparation(jobs, job), Output(job.spec.output)
        config = preparation.result.result(60)
        preparation.close()
        (generations := Generations(output)).claim(0)
        for step in (4, 8, 12):
            pretend_checkpoint(job.spec, step, 1)
        generations.claim(4, rollback="act")
        for step in (8, 10):
            pretend_checkpoint(job.spec, step, 2)
        CheckpointFiles(output, CheckpointId(10, 2)).manifest.remove()
        append_lines(output.steps, [{"step": 8, "generation": 2}])
        append_lines(output.logs, [line := {"time": ended_at, "text": "a line"}])
        with output.model.replacing_folder() as model:
            (model / "config.json").overwrite(b"{}")
            label = {"run_id": config.run_id, "step": 8, "generation": 2}
            (model / "everstep.json").overwrite(json.dumps(label).encode())
        status = dataclasses.replace(job.status, state=JobState(state), step=8, generation=2)
        entries = [Entry(0, EntryKind.LOG, line), Entry(0, EntryKind.STEP, {"step": 8, "loss": 1.0})]
        jobs.store.update(job, status, entries, epoch=1)
        jobs.store.update(job, ended_at=ended_at)
        return jobs.get(job.id)

    return run


def upload(client, content):
    digest = hashlib.sha256(content).hexdigest()
    listing = json.dumps({"version": 1, "files": {"a.jsonl": digest}}).encode()
    for one in (content, listing):
        if not (answer := client.put(f"/v1/uploads/files/{hashlib.sha256(one).hexdigest()}", content=one)).is_success:
            return answer
    return client.put(f"/v1/uploads/folders/{hashlib.sha256(listing).hexdigest()}").json()["location"]


def clean(client, **order):
    answer = client.post("/v1/disk/clean", json=order).json()
    assert answer["problems"] == []
    return answer["removed"]


def stored(job):
    return sorted({(path.parent.name[-2:], path.name[6]) for path in Output(job.spec.output).checkpoints.files()})


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file() and ".db" not in path.name}


def assert_goes_on(job, folder):
    """It resumes, and each of its checkpoints is whole and can be forked."""
    output = Output(job.spec.output)
    assert [found.step for found in list_checkpoints(output)] == [4, 8]
    assert resolve(job.spec, ()).resumes
    for step in (4, 8):
        fork = {"output": "fork", "fork_from": {"output": job.spec.output, "step": step}}
        validate(steerable_spec(folder, data={"train": job.spec.data.train}, **fork), ())


@pytest.mark.parametrize("place", ["folder", pytest.param("s3", marks=pytest.mark.slow)])
def test_clean_removes_what_its_dry_run_shows_and_no_output_or_log(http, run, tmp_path, place, request):
    job = run("out" if place == "folder" else request.getfixturevalue("s3").new_folder())
    (usage,) = http.get("/v1/disk/jobs").json()["items"]
    planned = clean(http, dry_run=True)
    assert len(stored(job)) == 5
    assert [one["kind"] for one in planned] == ["checkpoint"] * 3
    assert usage["abandoned_bytes"] == sum(one["size_bytes"] for one in planned[:2]) > 0
    assert clean(http) == planned
    assert (stored(job), clean(http)) == ([("04", "1"), ("08", "2")], [])
    (after,) = http.get("/v1/disk/jobs").json()["items"]
    assert (after["abandoned_bytes"], after["checkpoint_bytes"]) == (
        0,
        usage["checkpoint_bytes"] - planned[2]["size_bytes"],
    )
    assert (after["export_bytes"], after["log_bytes"]) == (usage["export_bytes"], usage["log_bytes"])
    assert_goes_on(job, tmp_path)
    assert http.delete(f"/v1/jobs/{job.id}?output=true").json()["problems"] == []
    assert Output(job.spec.output).root.files() == []


def test_pins_readers_waiting_jobs_and_saves_under_way_keep_their_checkpoints(http, jobs, run, tmp_path):
    pinned, awaited, training, other = run("a"), run("b"), run("c", "running"), run("d")
    pins.pin(Output(pinned.spec.output), CheckpointId(12, 1))
    pins.hold(Output(pinned.spec.output), CheckpointId(8, 1), "export")
    evaluates = {"output": awaited.spec.output, "step": 12, "generation": 1}
    spec = jobs.parse({"name": "e", "output": str(tmp_path / "e"), "command": ["true"], "evaluates": evaluates}, ADMIN)
    jobs.store.add_job(spec, None)
    lock = OutputLock(Output(other.spec.output), first=True)  # as `everstep run` holds it
    clean(http)
    lock.release()
    assert stored(pinned) == [("04", "1"), ("08", "1"), ("08", "2"), ("12", "1")]
    assert stored(awaited) == [("04", "1"), ("08", "2"), ("12", "1")]
    assert stored(training) == stored(other) == [("04", "1"), ("08", "2"), ("10", "2")]


@pytest.mark.slow
def test_clean_that_is_killed_at_any_removal_leaves_the_run_whole(jobs, http, run, tmp_path, monkeypatch):
    monkeypatch.setenv("EVERSTEP_CACHE", str(tmp_path / "cache"))
    unneeded, job = upload(http, b"unneeded"), run(data={"train": upload(http, TEXT)})
    batches, everything = course(job.spec), DiskRetention(0, 0, 0)

    def is_killed_at(count):
        """For real, so that no `finally` runs. Each cleaning goes on from what the last one left."""
        if (child := os.fork()) == 0:
            calls = itertools.count(1)

            def deadly(call):
                def removing(path, *arguments, **options):
                    call(path, *arguments, **options)
                    is_bookkeeping = str(path).endswith((".pruning", "lock"))
                    if not is_bookkeeping and next(calls) == count:
                        os.kill(os.getpid(), signal.SIGKILL)

                return removing

            os.unlink, os.rename = deadly(os.unlink), deadly(os.rename)
            try:
                os._exit(
                    len(cleaning.clean(jobs, ADMIN, everything if kills > 12 else DiskRetention(), False).problems)
                )
            finally:
                os._exit(99)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0

    for kills in range(20):
        was_killed = is_killed_at(1 if kills < 16 else kills - 12)
        assert was_killed or kills > 8
        assert_goes_on(job, tmp_path)
        assert course(job.spec) == batches
    clean(http, log_days=0, export_days=0, cache_days=0)
    assert stored(job) == [("04", "1"), ("08", "2")]
    assert (Path(unneeded).exists(), Output(job.spec.output).model.names()) == (False, [])
    assert list(cache_folder().rglob("*removed*")) == []
    assert_goes_on(job, tmp_path)


def test_uploads_stay_while_any_run_needs_them_even_a_deleted_jobs(http, jobs, user, run):
    ann = user("ann")
    of_run, of_queued, of_nothing = (upload(ann, TEXT + b"\n" * number) for number in range(3))
    job = run(data={"train": of_run})
    jobs.store.add_job(job.spec.model_copy(update={"output": "/queued", "env": {"DATA": f"{of_queued}/a.jsonl"}}), None)
    assert "upload" not in [one["kind"] for one in clean(http)], "she may be about to submit a job"
    assert [one["location"] for one in clean(ann)] == [of_nothing]
    assert (Path(of_run, "a.jsonl").read_bytes(), Path(of_queued).exists()) == (TEXT, True)
    jobs.store.update(jobs.store.active_jobs()[0], dataclasses.replace(job.status, state=JobState.CANCELLED))
    http.delete(f"/v1/jobs/{job.id}")
    assert [one["location"] for one in clean(ann)] == [of_queued]
    http.delete(f"/v1/jobs/{job.id}?output=true")
    (Path(of_run).parent / ".used").write_text(str(LONG_AGO))
    assert [one["location"] for one in clean(http)] == [of_run]
    assert [path.name for path in files_in(Path(of_run).parent)] == [".used"]


def test_uploads_stay_for_a_pins_earlier_spec_and_for_a_run_on_an_unmounted_volume(http, jobs, run, tmp_path):
    of_pin, of_absent = upload(http, TEXT), upload(http, TEXT + b"\n")
    job = run(changes=[{"at_step": 10, "set": {"data.train": of_pin}}])
    pins.pin(output := Output(job.spec.output), CheckpointId(12, 1))
    jobs.store.update(job, spec=job.plain_spec | {"changes": []})
    absent = run("volume/out", data={"train": of_absent})
    (tmp_path / "volume").rename(tmp_path / "unmounted")
    assert "upload" not in [one["kind"] for one in clean(http)]
    pins.unpin(output, CheckpointId(12, 1))
    http.delete(f"/v1/jobs/{absent.id}?output=true")
    assert {one["location"] for one in clean(http) if one["kind"] == "upload"} == {of_pin, of_absent}


def test_pending_update_needs_what_it_names_in_any_form(jobs, tmp_path, monkeypatch):
    job, needs = jobs.store.add_job(steerable_spec(tmp_path), None), Needs(jobs.store)
    forms = [{"changes": [{"at_step": 2, "set": {"data.train": [{"path": "/up/a b"}]}}]}, {"data": {"train": "/up/c"}}]
    acts = tuple(SimpleNamespace(settings=one) for one in [*forms, {"milestone_job.workdir": "/up/d"}, None])
    monkeypatch.setattr(jobs.store, "active_jobs", lambda: [dataclasses.replace(job, acts=acts)])
    needs.catch_up()
    assert {place for _, place in needs.readers_of("/up")} >= {"/up/a b", "/up/c", "/up/d"}


def test_deleting_an_output_leaves_a_scripts_own_files(http, jobs, run, tmp_path):
    job = run()
    script = jobs.parse({"name": "s", "output": job.spec.output, "command": ["true"], "workdir": "/usr"}, ADMIN)
    jobs.store.update(job, spec=script.plain())
    own = {tmp_path / "out" / name for name in ("checkpoints/best.pt", "checkpoints/step-3/a.pt", "tensorboard/a")}
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert "did not write: checkpoints" in http.delete(f"/v1/jobs/{job.id}?output=true").json()["problems"][0]
    assert {path for path in files_in(tmp_path / "out") if path.parent.name not in ("model", "tokenizer")} == own


def test_deleting_an_output_takes_only_eversteps_files_from_its_reference_folder(http, run, tmp_path):
    job = run()
    ReferenceFiles(require_config(Output(job.spec.output))).write(np.ones((2, 1), np.int64))
    (own := tmp_path / "out/reference/answers.txt").touch()
    assert "did not write: reference" in http.delete(f"/v1/jobs/{job.id}?output=true").json()["problems"][0]
    assert {*files_in(tmp_path / "out")} == {own}


def test_job_that_never_started_cannot_delete_the_run_in_its_output(http, jobs, run, tmp_path):
    done = run()
    (tmp_path / "out").rename(tmp_path / "foreign")
    job = jobs.store.add_job(done.spec.model_copy(update={"output": str(tmp_path / "foreign")}), None)
    jobs.store.update(job, dataclasses.replace(job.status, state=JobState.CANCELLED))
    assert "never started" in detail(http.delete(f"/v1/jobs/{job.id}?output=true"), 409)
    assert len(stored(job)) == 5


def test_cached_code_is_measured_and_cleaned(http, tmp_path, monkeypatch):
    monkeypatch.setenv("EVERSTEP_CACHE", str(tmp_path / "cache"))
    (entry := tmp_path / "cache/code" / ("0" * 32)).mkdir(parents=True)
    (entry / "index.json").write_text("{}")
    assert caches.cache_sizes()["code"] == 2
    assert ([one["location"] for one in clean(http, cache_days=0)], entry.exists()) == ([str(entry)], False)


def test_quota_refuses_an_upload_until_a_clean_makes_room(http, user, served, everstep):
    ann = user("ann")
    assert "uploads 2e-06 GB" in everstep("user", "set", "ann", "--max-uploads-gb", "0.000002").out
    first = upload(ann, b"1" * 1800)
    assert upload(ann, b"1" * 1800) == first
    refused = upload(ann, b"2" * 1800)
    assert (refused.status_code, "over the quota of 2,000" in refused.text) == (403, True)
    assert ann.put(f"/v1/uploads/files/{'0' * 64}", content=iter([b"3" * 90] * 3)).status_code == 403
    (own,) = ann.get("/v1/disk").json()["uploads"]
    assert (own["size_bytes"], own["quota_bytes"]) == (pytest.approx(1920, abs=20), 2000)
    clean(ann)
    assert Path(upload(ann, b"2" * 1800)).exists()
    assert everstep("user", "set", "ann", "--max-uploads-gb", "nan").status == 2


def test_retention_takes_only_the_logs_of_jobs_that_ended_long_ago(jobs, http, run, monkeypatch):
    old, recent, suspended = run("a"), run("b", ended_at=time.time()), run("c", "suspended")
    monkeypatch.setattr(cleaning, "_FIRST_PASS_SECONDS", 0)
    jobs.settings = dataclasses.replace(jobs.settings, retention=DiskRetention(log_days=30))
    with cleaning.applying_retention(jobs):
        wait_for(lambda: not Output(old.spec.output).logs.exists(), "the retention")
    assert clean(http, log_days=30, dry_run=True)[-1]["kind"] == "checkpoint"
    assert [len(http.get(f"/v1/jobs/{job.id}/logs").json()["items"]) for job in (old, recent, suspended)] == [0, 1, 1]
    assert [Output(job.spec.output).logs.exists() for job in (recent, suspended)] == [True, True]
    assert (len(stored(old)), len(http.get(f"/v1/jobs/{old.id}/steps").json()["items"])) == (5, 1)


def test_export_goes_only_if_a_checkpoint_can_replace_it_and_no_job_reads_it(jobs, http, run):
    plain, read, alone = run("a"), run("b"), run("c")
    jobs.store.add_job(read.spec.model_copy(update={"output": "/x", "env": {"M": f"{read.spec.output}/model"}}), None)
    CheckpointFiles(Output(alone.spec.output), CheckpointId(8, 2)).manifest.remove()
    assert [one["job"] for one in clean(http, export_days=0) if one["kind"] == "export"] == [plain.id]
    assert [Output(job.spec.output).model.exists() for job in (plain, read, alone)] == [False, True, True]


def test_cache_keeps_what_is_recent_or_an_unfinished_jobs_or_not_eversteps(http, run, tmp_path, monkeypatch, everstep):
    monkeypatch.setenv("EVERSTEP_CACHE", str(tmp_path / "cache"))
    ended, recent, _ = (
        run(n, s, data={"train": f"{n}.jsonl"}) for n, s in zip("abc", ["failed", "failed", "suspended"], strict=True)
    )
    tokens, batches = tmp_path / "cache/tokens", course(ended.spec)
    for path, text in {tokens / ("0" * 32) / "index.json": "{}", tmp_path / "cache/weights/mine": ""}.items():
        path.parent.mkdir()
        path.write_text(text)
    for path in [*(tmp_path / "cache").rglob("*")]:
        os.utime(path, (LONG_AGO, LONG_AGO))
    course(recent.spec)
    assert len([one for one in clean(http, cache_days=30) if "/tokens/" in one["location"]]) == 1
    assert (len([*tokens.glob("*/index.json")]), len([*tokens.glob("run-*")])) == (3, 2)
    assert course(ended.spec) == batches
    assert everstep("clean", "--local", "--cache-days", "0").status == 0
    assert [path.parent.name for path in tokens.glob("*/index.json")] == ["0" * 32]
    assert (tmp_path / "cache/weights/mine").exists()


def test_deleted_job_is_gone_from_the_service_and_its_output_stays_its_owners(jobs, http, user, run, tmp_path):
    ann, bob = user("ann"), user("bob")
    job = run()
    before = files_in(tmp_path)
    assert http.delete(f"/v1/jobs/{job.id}?dry_run=true&output=true").json()["removed"][-1]["kind"] == "output"
    assert http.get(f"/v1/jobs/{job.id}").is_success
    assert http.delete(f"/v1/jobs/{job.id}").is_success
    assert (http.get(f"/v1/jobs/{job.id}").status_code, http.get("/v1/jobs").json()["items"]) == (404, [])
    assert [jobs.store.records_page(job, kind, None, 9).items for kind in EntryKind] == [[]] * 3
    assert (jobs.store.count_by_state(), files_in(tmp_path)) == ({}, before)
    assert jobs.store.first_job_in(job.spec.output).id == job.id
    assert [one["state"] for one in http.get("/v1/disk/jobs").json()["items"]] == ["deleted"]
    assert ann.get("/v1/disk/jobs").json()["items"] == []
    assert bob.get("/v1/disk").json()["database_bytes"] is None
    assert_goes_on(job, tmp_path)
    later = jobs.submit(job.spec)
    (preparation := Preparation(jobs, later)).result.result(60)
    preparation.close()
    jobs.store.update(later, job.status)
    assert f"job {later.id} has taken it over" in detail(http.delete(f"/v1/jobs/{job.id}?output=true"), 409)


def test_output_is_not_deleted_while_anything_needs_it(jobs, http, run, tmp_path):
    job = run()
    output, route = Output(job.spec.output), f"/v1/jobs/{job.id}?output=true"

    def refusal():
        before, answer = files_in(tmp_path), http.delete(route)
        assert (files_in(tmp_path), jobs.get(job.id)) == (before, job)
        return detail(answer, 409)

    pins.pin(output, CheckpointId(4, 1))
    assert "pinned checkpoints, of steps 4" in refusal()
    pins.unpin(output, CheckpointId(4, 1))
    with pins.holding(output, CheckpointId(8, 2)):
        assert "step 8 is being read" in refusal()
    fork = jobs.submit(steerable_spec(tmp_path, output="fork", fork_from={"output": job.spec.output}))
    assert f"job {fork.id} has yet to take its checkpoint" in refusal()
    assert "Cancel it first" in detail(http.delete(f"/v1/jobs/{fork.id}"), 409)
    (preparation := Preparation(jobs, fork)).result.result(60)
    preparation.close()
    (mine := tmp_path / "out/data/mine.jsonl").parent.mkdir(exist_ok=True)
    mine.write_bytes(TEXT)
    reader = run("reader", data={"train": str(mine)})
    assert f"the run of job {reader.id} needs {mine}" in refusal()
    assert http.delete(f"/v1/jobs/{reader.id}?output=true").is_success
    assert "did not write: data" in http.delete(route).json()["problems"][0]
    assert files_in(tmp_path / "out") == {mine}
    assert resolve(fork.spec, ()).resumes
    assert [one["job"] for one in http.get("/v1/disk/jobs").json()["items"]] == [fork.id]


def test_only_an_admin_removes_outputs_or_logs(user, run):
    ann, viewer, job = user("ann"), user("vi", role="viewer"), run()
    refused = [ann.delete(f"/v1/jobs/{job.id}"), ann.post("/v1/disk/clean", json={"log_days": 0})]
    refused += [viewer.get("/v1/disk"), viewer.get("/v1/disk/jobs"), viewer.post("/v1/disk/clean", json={})]
    assert [answer.status_code for answer in refused] == [403] * 5
    assert (clean(ann), len(stored(job))) == ([], 5)


@pytest.mark.slow
def test_logs_and_histories_are_measured_and_removed_on_postgresql(postgres, tmp_path, monkeypatch):
    from everstep.service.store import disk_records
    from everstep.service.store.database import open_database
    from everstep.service.store.store import Store

    monkeypatch.setattr(disk_records, "_ROWS_AT_ONCE", 2)
    store = Store(engine := open_database(postgres.new_database()))
    gone, kept = (store.add_job(steerable_spec(tmp_path, output=name), None) for name in "ab")
    entries = [Entry(0, kind, {"step": step}) for step in range(1, 6) for kind in EntryKind]
    for job in (gone, kept):
        store.update(job, dataclasses.replace(job.status, state=JobState.FAILED), entries)
    assert store.disk.mark_deleted(gone.number, keeps_key=False)
    assert store.disk.half_deleted() == [(gone.number, gone.id)]
    store.disk.remove_history(gone.number, gone.id)
    assert (store.disk.log_bytes([gone.number, kept.number]), store.disk.half_deleted()) == ({kept.number: 55}, [])
    assert len(store.records_page(kept, EntryKind.STEP, None, 9).items) == 5
    assert store.disk.database_bytes() > 0
    engine.dispose()


def test_commands_show_clean_and_delete(served, everstep, run):
    job = run()
    assert f"{job.id}  tiny  admin  succeeded" in everstep("disk").out
    assert json.loads(everstep("disk", "--json").out)["jobs"][0]["abandoned_bytes"] > 0
    assert everstep("clean", "--dry-run").out.endswith("KiB would be freed.\n")
    assert everstep("clean").out.endswith("KiB was freed.\n")
    assert [everstep("clean", *bad).status for bad in (["--log-days", "nan"], ["--local"])] == [2, 2]
    assert everstep("delete", job.id).out.endswith("is deleted. Its output stays.\n")
    assert everstep("delete", job.id, "--with-output").status == 0
    assert not os.path.exists(job.spec.output)


@pytest.mark.slow
def test_dashboard_shows_the_disk_cleans_it_and_deletes_jobs(served, browse, run):
    first, second, dashboard = run("a"), run("b", "failed"), browse(served)
    dashboard.log_in("secret", "/disk")
    page, rows = dashboard.page, dashboard.region("Jobs").locator("tbody tr")
    expect(dashboard.region("Storage")).to_contain_text("Uploads of admin")
    expect(rows.first.locator("td").nth(4)).to_contain_text("KiB")
    dashboard.button("Clean up").click()
    expect(page.get_by_role("dialog")).to_contain_text("would be freed: 6 checkpoints.")
    page.get_by_label("Also logs older than").fill("30")
    page.keyboard.press("Tab")
    expect(page.get_by_role("dialog")).to_contain_text("6 checkpoints, 4 logs.")
    assert len(stored(first)) == 5
    dashboard.button("Remove them").click()
    expect(rows.first.locator("td").nth(4)).to_have_text("0 B")

    dashboard.button("Delete tiny").first.click()
    page.get_by_label("Also delete its output").check()
    dashboard.button("Delete the job").click()
    expect(rows).to_have_count(1)
    dashboard.go(f"/jobs/{first.id}")
    dashboard.button("Delete").click()
    dashboard.button("Delete the job").click()
    expect(page).to_have_url(f"{served}/#/jobs")
    assert [os.path.exists(job.spec.output) for job in (first, second)] == [True, False]
    page.set_viewport_size({"width": 390, "height": 800})
    dashboard.link("Disk").click()
    expect(rows).to_contain_text("Deleted")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
