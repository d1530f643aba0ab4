"""Jobs whose storage fails before they start, or between two leaders. No Ray is needed that far."""

import pytest

from everstep.service.leader.job_driver import JobDriver
from everstep.service.leader.next_controller import JournalRecovery
from everstep.workers.storage.remote_path import RemotePath
from everstep.workers.storage.store_errors import translated
from tests.support.problems import detail
from tests.support.specs import tiny_document, wait_for


@pytest.fixture
def refusals(monkeypatch):
    """While it holds anything, the store refuses connections, and each such request is added."""
    refused, call = [], RemotePath._call

    def unless_away(path, *arguments, **options):
        if refused:
            refused.append(path)
            with translated(str(path)):
                raise ConnectionRefusedError
        return call(path, *arguments, **options)

    monkeypatch.setattr(RemotePath, "_call", unless_away)
    monkeypatch.setattr("everstep.service.leader.job_driver._RETRY_SECONDS", 0)
    monkeypatch.setattr("everstep.service.leader.next_controller._RETRY_SECONDS", 0.01)
    return refused


@pytest.mark.slow
def test_outage_of_a_store_refuses_for_now_and_fails_no_job(http, jobs, s3, refusals, tmp_path):
    document = tiny_document(tmp_path, output=s3.new_folder())
    job_id = http.post("/v1/jobs", json=document).json()["id"]
    refusals.append("away")
    assert "Try again" in detail(http.post("/v1/jobs", json=document | {"output": s3.new_folder()}), 503)
    driver, recovery = JobDriver(jobs, jobs.get(job_id), True), JournalRecovery(jobs.get(job_id), "", lambda: None)
    wait_for(
        lambda: not driver.claim(jobs.get(job_id)) and "waits for a store" in jobs.get(job_id).status.reason, "a wait"
    )
    wait_for(lambda: sum("journals" in str(path) for path in refusals) > 1, "the journal to be asked for again")
    assert not recovery.entries.done()
    refusals.clear()
    wait_for(lambda: driver.claim(jobs.get(job_id)), "its claim")
    assert recovery.entries.result(60) == []
    driver.close()


def test_running_job_whose_output_is_gone_says_so_and_can_be_cancelled(http, jobs, move, tmp_path):
    job_id = http.post("/v1/jobs", json=tiny_document(tmp_path)).json()["id"]
    move(job_id, "running")
    jobs.store.update(jobs.get(job_id), has_controller=True)
    driver = JobDriver(jobs, jobs.get(job_id), True)
    wait_for(lambda: not driver.claim(jobs.get(job_id)) and jobs.get(job_id).status.reason, "a reason")
    assert "cannot read its output" in jobs.get(job_id).status.reason
    jobs.cancel(job_id)
    wait_for(lambda: not driver.claim(jobs.get(job_id)) and driver.has_ended, "its end")
    assert jobs.get(job_id).status.state == "cancelled"
