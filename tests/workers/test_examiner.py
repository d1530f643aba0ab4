"""What `everstep doctor` measures on a node."""

import concurrent.futures
import errno
import fcntl
import os
import signal
import socket

import psutil
import pytest

from everstep.service.doctor.storage_checks import scratch_folder
from everstep.workers.agent.examiner import Examiner
from everstep.workers.contract.errors import EverstepError
from everstep.workers.contract.launch import RankAssignment
from everstep.workers.contract.probes import AllReduce, Failure
from everstep.workers.contract.snapshots import Address
from everstep.workers.storage import probe
from tests.support.specs import wait_for

# Faults that a probe gets by the name of its device.
FAULTY_PROBE = """
import os, signal, torch
from everstep.workers.contract.errors import WrongAnswerError
from everstep.workers.trainer import probe
from everstep.workers.trainer.probe import main, warm_up, works_in_fork

def wrong(device):
    raise WrongAnswerError("2 + 2 came to 5")

def claim(seat, devices, claim=probe.claim_device):
    if seat.device == "cpu:wrong":
        probe.check_device = wrong
    if seat.device == "cpu:wrong-sum":
        probe.dist.all_reduce = lambda tensor: tensor[:1].add_(1)
    if seat.device == "cpu:crash":
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)
    if seat.device == "cpu:hang":
        signal.pause()
    return claim(seat, devices)

probe.claim_device = claim
"""


@pytest.fixture(scope="module")
def examiner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    (folder / "faulty_probe.py").write_text(FAULTY_PROBE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        examiner = Examiner("127.0.0.1", "faulty_probe")
    examiner.wait_for_torch()
    yield examiner
    examiner.close()


def probes_of(examiner):
    return psutil.Process(examiner._parent.process.pid).children()


def all_reduce(examiner, assignment, ranks=1, rendezvous=None, meeting_seconds=60):
    try:
        order = AllReduce(ranks, rendezvous or examiner.open_rendezvous(), meeting_seconds, 60)
        return examiner.all_reduce(order, [assignment])[assignment.device]
    finally:
        examiner.end_probes()
        assert not probes_of(examiner)


@pytest.mark.slow
def test_a_device_that_errs_or_crashes_does_not_spoil_the_test_of_another(examiner):
    results = examiner.measure_devices(("cpu:wrong", "cpu:crash", "cpu:0"), 60)
    assert results["cpu:wrong"] == Failure("gave a wrong answer: 2 + 2 came to 5")
    assert results["cpu:crash"] == Failure(f"was ended by signal {signal.SIGKILL:d} after printing 'last words'")
    assert 1e8 < results["cpu:0"].flops_per_second < 1e13
    assert not probes_of(examiner)


@pytest.mark.slow
def test_a_device_that_hangs_fails_and_its_process_is_ended(examiner):
    assert examiner.measure_devices(("cpu:hang",), 1) == {"cpu:hang": Failure("did not finish in 1 s")}
    assert not probes_of(examiner)


@pytest.mark.slow
def test_an_all_reduce_is_timed_and_its_sums_are_checked(examiner):
    speed = all_reduce(examiner, RankAssignment(0, "cpu:0"))
    assert speed.size_bytes > 1 << 16
    assert speed.latency_seconds > 0
    assert all_reduce(examiner, RankAssignment(0, "cpu:wrong-sum")) == Failure(
        "gave a wrong answer: 1 of 1 sums differ"
    )


@pytest.mark.slow
def test_a_rank_that_cannot_connect_is_a_cause_and_one_that_waits_for_it_a_victim(examiner):
    waiting = all_reduce(examiner, RankAssignment(0, "cpu:0"), ranks=2, meeting_seconds=2)
    assert waiting == Failure("was not joined by all other ranks in 2 s", is_victim=True)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = Address(*mute.getsockname())
        cut_off = all_reduce(examiner, RankAssignment(1, "cpu:0"), ranks=2, rendezvous=address, meeting_seconds=1)
    assert cut_off == Failure(f"could not connect to 127.0.0.1:{address.port} in 1 s")


@pytest.mark.slow
def test_closing_ends_a_probe_that_is_under_way(examiner):
    """The last to use the examiner."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(examiner.measure_devices, ("cpu:hang",), 60)
        (hung,) = wait_for(lambda: probes_of(examiner), "the probe")
        wait_for(lambda: hung.status() == psutil.STATUS_SLEEPING, "the probe to hang")
        examiner.close()
        wait_for(lambda: not hung.is_running() or hung.status() == psutil.STATUS_ZOMBIE, "its end", seconds=10)


def test_a_probe_that_cannot_be_imported_is_explained():
    with pytest.raises(EverstepError, match="No module named 'no_such_probe'"):
        Examiner("127.0.0.1", "no_such_probe").wait_for_torch()


def test_a_sound_folder_has_all_that_outputs_need_and_is_left_as_it_was(tmp_path):
    with scratch_folder(tmp_path / "not" / "yet") as scratch:
        assert probe.unseen_marks(scratch, [probe.COMMAND, "a"], 0) == ["a"]
        measured = probe.measure_storage(scratch, "a")
        assert probe.unseen_marks(scratch, [probe.COMMAND, "a"], 0) == []
    assert (measured.hard_link_error, measured.lock_error, measured.sees_locks) == (None, None, True)
    assert list(tmp_path.iterdir()) == []
    assert probe.unseen_marks(scratch, [probe.COMMAND], 0) == [probe.COMMAND]


def test_a_file_system_without_links_or_locks_is_measured_all_the_same(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "not here")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(fcntl, "flock", refuse)
    with scratch_folder(tmp_path) as scratch:
        measured = probe.measure_storage(scratch, "a")
    assert (measured.hard_link_error, measured.lock_error) == ("not here", "not here")


def test_locks_that_stay_on_one_machine_are_noticed(tmp_path):
    probe.write_mark(tmp_path, probe.COMMAND)
    assert not probe.measure_storage(tmp_path, "a").sees_locks
