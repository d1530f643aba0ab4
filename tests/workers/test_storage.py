import io
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from everstep.workers.contract.errors import InputError
from everstep.workers.records.run_record import read_record
from everstep.workers.storage import json_lines, output_lock
from everstep.workers.storage.files import create_file, replace_file
from everstep.workers.storage.generations import Generations, SupersededError
from everstep.workers.storage.json_lines import append_lines, read_last_line, read_lines
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import OutputLock, check_not_in_use


@pytest.fixture
def output(tmp_path):
    return Output(tmp_path)


def test_create_never_overwrites_and_no_write_leaves_a_staged_file(tmp_path):
    path = tmp_path / "file"
    create_file(path, b"first")
    with pytest.raises(FileExistsError):
        create_file(path, b"second")
    assert path.read_bytes() == b"first"
    replace_file(path, b"third")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"third", [path])


def test_one_of_many_claimers_wins(output):
    barrier = threading.Barrier(6)

    def claim(resume_step):
        generations = Generations(output)
        barrier.wait(10)
        return generations.claim(resume_step)

    with ThreadPoolExecutor(6) as pool:
        errors = [future.exception() for future in [pool.submit(claim, step) for step in range(6)]]
    assert sum(isinstance(error, SupersededError) for error in errors) == 5
    winner, generations = errors.index(None), Generations(output)
    assert (generations.newest, generations.counts(0, winner), generations.counts(0, winner + 1)) == (1, True, False)


def test_superseded_claimer_finds_out_and_stays_out(output):
    old = Generations(output)
    old.claim(0)
    old.check_current()
    assert Generations(output).claim(0) == 2
    for attempt in (old.check_current, lambda: old.claim(0), old.check_current):
        with pytest.raises(SupersededError):
            attempt()


def test_rollback_stays_rolled_back(output):
    for resume_step in (0, 10, 4, 20):
        Generations(output).claim(resume_step)
    counts = Generations(output).counts
    assert [max(step for step in range(30) if counts(number, step)) for number in (1, 2, 3, 4)] == [4, 4, 20, 29]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ('{"version": 99}', "format version 99.*Upgrade"),
        ("", "Restore"),
        ("[]", "Restore"),
        ('{"version": 1}', "Restore"),
    ],
)
def test_record_that_is_damaged_or_of_a_later_format_is_refused_by_name(output, content, problem):
    output.generations.mkdir()
    for path, read in [(output.record, read_record), (output.generations / "000001.json", Generations)]:
        path.write_text(content)
        with pytest.raises(InputError, match=f"{path.name}.*{problem}"):
            read(output)


@pytest.mark.parametrize("tail_bytes", [3, 1 << 16])
def test_log_cut_at_any_byte_gives_its_whole_lines_and_can_be_continued(tmp_path, monkeypatch, tail_bytes):
    monkeypatch.setattr(json_lines, "_TAIL_BYTES", tail_bytes)
    path, records = tmp_path / "log", [{"step": 1}, {"text": "é\n"}, {}]
    assert (list(read_lines(path)), read_last_line(path)) == ([], None)
    append_lines(path, records)
    content = path.read_bytes()
    for length in range(len(content) + 1):
        path.write_bytes(content[:length])
        whole = records[: content[:length].count(b"\n")]
        assert (list(read_lines(path)), read_last_line(path)) == (whole, whole[-1] if whole else None)
        append_lines(path, [{"step": 9}])
        assert list(read_lines(path)) == [*whole, {"step": 9}]


def test_append_that_runs_out_of_space_adds_nothing(tmp_path):
    path, limits = tmp_path / "log", resource.getrlimit(resource.RLIMIT_FSIZE)
    append_lines(path, [{"step": 1}])
    resource.setrlimit(resource.RLIMIT_FSIZE, (30, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            append_lines(path, [{"step": 2}, {"step": 3}])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(read_lines(path)) == [{"step": 1}]


def test_output_is_in_use_until_its_last_holder_lets_go(output, monkeypatch):
    monkeypatch.setattr(output_lock, "_PATIENCE_SECONDS", 0)
    check_not_in_use(output)
    assert not output.lock.exists()
    for holder in [OutputLock(output, first=True), OutputLock(output, first=False)]:
        with pytest.raises(InputError, match="in use by a running job"):
            check_not_in_use(output)
        holder.release()
    OutputLock(output, first=True).release()


@pytest.mark.parametrize("arrives", [True, False])
def test_steps_beyond_a_claim_with_no_answer_do_not_count(output, monkeypatch, arrives):
    generations, create = Generations(output), type(output.generations).create
    generations.claim(0)

    def time_out(path, content):
        if arrives:
            create(path, content)
        raise TimeoutError

    with monkeypatch.context() as patch:
        patch.setattr(type(output.generations), "create", time_out)
        with pytest.raises(TimeoutError):
            generations.claim(5)
    assert (generations.counts(1, 5), generations.counts(1, 6)) == (True, False)
    number = generations.claim(5)
    assert (number, generations.counts(1, 6), generations.counts(number, 6)) == (2 + arrives, False, True)


def test_line_that_is_finished_while_its_log_is_read_is_not_taken_for_two(tmp_path, monkeypatch):
    pieces = [b'{"step": 1}\n', b'{"ste', b'p": 2}\n']  # as a reader gets them that meets the end in between
    (tmp_path / "log").touch()

    class Growing(io.BytesIO):
        def __iter__(self):
            return iter(pieces)

    monkeypatch.setattr(json_lines, "open", lambda *_: Growing(), raising=False)
    assert list(json_lines.read_lines(tmp_path / "log")) == [{"step": 1}]
