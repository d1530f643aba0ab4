"""Users' text stays text in a terminal."""

import re

import pytest
from huggingface_hub.utils import tqdm

from everstep.service.domain.events import service_event
from everstep.service.planner.hardware import cpu_node
from everstep.service.store.cluster_records import ClusterView
from everstep.workers.processes.terminal import escape_standard_streams
from tests.support.specs import tiny_spec

TEXT = "a\x1b]0;title\x07\x1b[2J\x9b1m\rb\u202ec é"
SHOWN = r"a\x1b]0;title\x07\x1b[2J\x9b1m\rb\u202ec é"
OWN_STYLES = re.compile(r"\r?\x1b\[([\d;]*m|\?25[lh]|2K|1A)")


@pytest.fixture
def job_id(jobs, move, tmp_path):
    job_id = jobs.submit(tiny_spec(tmp_path)).id
    move(job_id, "failed", service_event("failed", 0, TEXT), reason=TEXT)
    return job_id


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("command", ["status", "logs", "wait"])
def test_control_characters_are_shown_and_not_obeyed(served, everstep, job_id, command, is_terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    done = everstep(command, job_id)
    assert ("\x1b[" in done.out) == (is_terminal and command == "wait"), "Everstep's own styles stay"
    plain = OWN_STYLES.sub("", done.out + done.err)
    assert SHOWN in plain
    assert plain.replace("\n", "").isprintable()


def test_tables_and_errors_show_them_too(served, everstep, jobs):
    jobs.store.cluster.publish(ClusterView((cpu_node("node-0", TEXT, 1, 1 << 30),)))
    assert SHOWN in everstep("nodes").out
    assert SHOWN in everstep("validate", TEXT).err


def test_line_break_cannot_forge_a_field(served, everstep, job_id, move):
    move(job_id, "failed", reason="a\nowner      bob")
    assert re.findall(r"^owner +(\w+)", everstep("status", job_id).out, re.MULTILINE) == ["admin"]


def test_progress_bar_of_a_library_still_redraws_its_line(capsys):
    escape_standard_streams()
    with tqdm(total=1, desc="\x1b[2J") as bar:
        bar.update()
    shown = capsys.readouterr().err
    assert (shown.startswith("\r\\x1b[2J"), "\\r" in shown) == (True, False)
