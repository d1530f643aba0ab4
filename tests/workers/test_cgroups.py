"""Limits and kills in nested control groups, on a stand-in for the kernel's files."""

import os
import signal
import subprocess
import sys

import pytest

from everstep.workers.processes import memory_guard
from everstep.workers.processes.cgroups import MemoryGroup, memory_groups
from everstep.workers.processes.linux import available_memory_bytes, count_oom_kills
from everstep.workers.processes.memory_guard import MemoryGuard

MACHINE = {"proc/meminfo": "MemAvailable: 8 kB", "proc/vmstat": "oom_kill 99"}
JOB_2, JOB_1 = "sys/fs/cgroup/system.slice/slurmstepd.scope/job_7", "sys/fs/cgroup/memory/slurm/uid_1/job_7"
SLURM_2 = {
    "proc/self/cgroup": "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0",
    f"{JOB_2}/memory.max": "5000",
    f"{JOB_2}/memory.current": "3000",
    f"{JOB_2}/memory.stat": "inactive_file 100\nactive_file 200",
    f"{JOB_2}/step_0/user/task_0/memory.max": "max",
    f"{JOB_2}/step_0/user/task_0/memory.events": "oom 5\noom_kill 2\noom_group_kill 0",
}
SLURM_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/slurm/uid_1/job_7/step_0\n0::/",
    f"{JOB_1}/memory.limit_in_bytes": "5000",
    f"{JOB_1}/memory.usage_in_bytes": "3000",
    f"{JOB_1}/memory.stat": "inactive_file 1\ntotal_inactive_file 100\ntotal_active_file 200",
    f"{JOB_1}/step_0/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 1",
    f"{JOB_1}/step_0/task_0/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 1",
}
DOCKER_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "2700",
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(("files", "kills"), [(SLURM_2, 2), (SLURM_1, 2), (DOCKER_1, 99)])
def test_limit_and_kills_are_those_of_the_jobs_own_groups(tmp_path, files, kills):
    write(tmp_path, MACHINE | files)
    assert (available_memory_bytes(tmp_path), count_oom_kills(tmp_path)) == (2300, kills)
    assert [group.limit_bytes for group in memory_groups(tmp_path) if group.limit_bytes] == [5000]


@pytest.fixture
def process():
    started = []

    def process(megabytes, is_trainer=True):
        volunteer = "open('/proc/self/oom_score_adj', 'w').write('1000')\n" * is_trainer
        script = f"{volunteer}held = b'1' * ({megabytes} << 20)\nprint(flush=True)\ninput()"
        started.append(subprocess.Popen([sys.executable, "-Sc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        started[-1].stdout.readline()
        return started[-1]

    yield process
    for one in started:
        one.kill()
        one.communicate()


def test_largest_trainer_is_ended_before_the_kernel_would_end_the_container(tmp_path, process, monkeypatch):
    agent, small, large = process(60, is_trainer=False), process(1), process(30)
    pids = [os.getpid(), agent.pid, small.pid, large.pid]
    write(tmp_path, {"memory.max": 100 << 30, "memory.current": 97 << 30, "cgroup.procs": "\n".join(map(str, pids))})
    guard, kills = MemoryGuard(MemoryGroup(tmp_path, False)), count_oom_kills()
    monkeypatch.setattr(memory_guard, "_guards", [guard])
    assert (guard.check(), guard.kills) == (pytest.approx(0.05), 0)
    write(tmp_path, {"memory.current": 99 << 30, "memory.stat": f"inactive_file {2 << 30}"})
    assert (guard.check(), guard.kills) == (pytest.approx(0.05), 0)

    write(tmp_path, {"memory.stat": "inactive_file 0"})
    guard.check()
    assert large.wait(30) == -signal.SIGKILL
    guard.check()  # the group still lists it, and counts its memory
    assert (count_oom_kills() - kills, agent.poll(), small.poll()) == (1, None, None)


def test_another_jobs_trainer_is_left_to_its_own_agent(tmp_path, process):
    theirs = process(1)
    write(tmp_path, {"memory.max": 1 << 30, "memory.current": 1 << 30, "cgroup.procs": theirs.pid})
    script = "import pathlib, sys; from everstep.workers.processes.memory_guard import *\n"
    script += "guard = MemoryGuard(MemoryGroup(pathlib.Path(sys.argv[1]), False)); guard.check(); print(guard.kills)"
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]) == b"0\n"
    assert theirs.poll() is None


@pytest.mark.parametrize("kills_all", [0, 1])
def test_memory_is_watched_only_where_the_kernel_kills_a_whole_group(tmp_path, monkeypatch, kills_all):
    write(tmp_path, {"memory.max": 1 << 30, "memory.oom.group": kills_all})
    monkeypatch.setattr(memory_guard, "memory_groups", lambda: [MemoryGroup(tmp_path, False)])
    monkeypatch.setattr(memory_guard, "_guards", [])
    monkeypatch.setattr(MemoryGuard, "keep_watch", lambda _: None)
    memory_guard.guard_descendants.__wrapped__()
    assert len(memory_guard._guards) == kills_all


def test_neither_reclaimable_slab_nor_one_low_sample_ends_a_trainer(tmp_path, process, monkeypatch):
    write(tmp_path, {"memory.max": 1 << 30, "memory.current": 1 << 30, "cgroup.procs": process(1).pid})
    write(tmp_path, {"memory.stat": f"slab_reclaimable {1 << 29}\nslab_unreclaimable 5"})
    (guard := MemoryGuard(group := MemoryGroup(tmp_path, False))).check()
    assert (group.available_bytes(), guard.kills) == (1 << 29, 0)
    samples = iter([0, 1 << 29, 0, 0])
    monkeypatch.setattr(MemoryGroup, "available_bytes", lambda _: next(samples))
    for kills in (0, 1):
        guard.check()
        assert guard.kills == kills
