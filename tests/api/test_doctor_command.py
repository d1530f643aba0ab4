"""What `everstep doctor` refuses before it starts Ray, and how it prints."""

import json

import pytest

from everstep.api.cli import doctor
from everstep.service.doctor.findings import Check, Finding, Status

WARNING = Finding(Check.STORAGE, Status.WARNING, "Space is short.", "a" * 56, figures={"free_bytes": 7})
FAILURE = Finding(Check.DEVICE, Status.FAILED, "It is [wrong].", "b" * 56, "cpu:1")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--output file", "is not a folder"),
        ("--output file/runs", "file is not a folder"),
        ("--output s3://bucket/runs", "can only be folders"),
        ("--nodes 2 --ray-address auto", "Give only one"),
    ],
)
def test_bad_input_is_refused_before_any_cluster_is_touched(everstep, tmp_path, monkeypatch, options, words):
    for name in ("embedded", "joined"):
        monkeypatch.delattr(doctor, name)
    monkeypatch.setattr(doctor, "StopSignals", lambda: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    done = everstep("doctor", *options.split())
    assert done.status == 2
    assert words in done.err


def test_a_warning_is_no_failure_and_its_figures_stand_beside_it(capsys):
    assert doctor.print_findings([WARNING], as_json=True)
    check = {"check": "storage", "status": "warning", "node_id": "a" * 56, "device": None, "message": "Space is short."}
    assert json.loads(capsys.readouterr().out) == {"ok": True, "checks": [check | {"free_bytes": 7}]}


def test_the_table_ends_with_what_failed(capsys):
    assert not doctor.print_findings([FAILURE, WARNING], as_json=False)
    *_, last_row, _, summary = capsys.readouterr().out.splitlines()
    assert last_row.split() == ["failed", "device", "bbbbbbbb", "cpu:1", "It", "is", "[wrong]."]
    assert summary == "Checks: 1 warning, 1 failed."
