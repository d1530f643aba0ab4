import hashlib

from everstep.workers.storage.json_lines import read_lines
from tests.support.specs import start_run, tiny_spec
from tests.support.steering import pretend_checkpoint


def test_data_that_is_rewritten_while_its_job_is_queued_is_trained_as_it_then_is(service, tmp_path):
    blocker, corpus = service.start(output="other", resources={"devices": 4}), tmp_path / "corpus.txt"
    corpus.write_text("The words at submission. " * 400)
    job = service.jobs.submit(tiny_spec(tmp_path, data={"train": str(corpus)}, resources={"devices": 1})).id
    service.wait_until(lambda: "first in line" in service.status_of(job).reason, "the job to wait for devices")
    corpus.write_text("Other words, written in the queue. " * 400)
    service.agent(blocker).finish()
    (file,) = service.wait_for_start(job, 1).config.data.files
    assert file.sha256 == hashlib.sha256(corpus.read_bytes()).hexdigest()


def test_start_event_names_the_files_and_columns_that_are_not_trained(service, tmp_path):
    (folder := tmp_path / "set").mkdir()
    for split in ("train", "test"):
        (folder / f"{split}.jsonl").write_text('{"text": "Some words to train on.", "url": "a page"}\n' * 200)
    job = service.jobs.submit(tiny_spec(tmp_path, data={"train": str(folder)}, resources={"devices": 1})).id
    service.wait_for_start(job, 1)
    (message,) = (event["message"] for event in service.records(job) if event["kind"] == "started")
    assert message.endswith("Left out as other splits or as metadata: test.jsonl. Columns that are not used: url.")


def test_file_that_is_added_after_the_first_start_is_left_out_with_an_event(service, tmp_path):
    (folder := tmp_path / "set").mkdir()
    (folder / "a.txt").write_text("Some words to train on. " * 400)
    spec = tiny_spec(tmp_path, data={"train": str(folder)}, resources={"devices": 1})
    first = start_run(spec)
    pretend_checkpoint(spec, 1)
    (folder / "b.txt").write_text("Words that came later. " * 400)
    job = service.jobs.submit(spec).id
    assert service.wait_for_start(job, 1).config.data.files == first.data.files
    (notice,) = (event for event in service.records(job) if event["kind"] == "notice")
    assert f"added after the run began, and are left out: {folder}/b.txt" in notice["message"]
    assert notice in read_lines(service.output.events)
