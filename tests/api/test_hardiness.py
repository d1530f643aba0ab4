"""The REST API under a crowd, and under generated requests, on both kinds of database."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from everstep.service.domain.settings import Settings
from everstep.service.domain.users import Roots
from tests.support.specs import tiny_document

pytestmark = pytest.mark.slow

AS_ADMIN = {"Authorization": "Bearer secret"}


@pytest.fixture
def database(any_database):
    return any_database


@pytest.fixture
def settings(tmp_path):
    """So that no made-up path or URL is ever opened."""
    return Settings(Roots(f"{tmp_path}/users", writable=(str(tmp_path),)))


@pytest.fixture
def document(tmp_path):
    (tmp_path / "a.txt").write_text("some text")
    return tiny_document(tmp_path, data={"train": str(tmp_path / "a.txt")})


def test_fifty_clients_at_once_get_one_job_for_each_output(served, jobs, document):
    together = threading.Barrier(50)

    def submit(number):
        together.wait()
        return http.post("/v1/jobs", json=document | {"output": f"{document['output']}{number % 40}"}).status_code

    with (
        httpx.Client(base_url=served, headers=AS_ADMIN, timeout=120, trust_env=False) as http,
        ThreadPoolExecutor(50) as pool,
    ):
        assert sorted(pool.map(submit, range(50))) == [201] * 40 + [422] * 10
    assert len(jobs.store.active_jobs()) == 40


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("any_database", "examples"),
    [("PostgreSQL", 5), *(pytest.param(kind, 100, marks=pytest.mark.long) for kind in ("SQLite", "PostgreSQL"))],
    indirect=["any_database"],
)
def test_schemathesis_finds_no_server_error(served, http, document, tmp_path, examples, monkeypatch):
    job_id = http.post("/v1/jobs", json=document).json()["id"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # made-up names must not reach the hub
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\njob_id = "{job_id}"\nnode_id = "node-0"\n')
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{served}/openapi.json", "--seed", "1"]
    command += [
        "--checks",
        "not_a_server_error",
        "--max-examples",
        str(examples),
        "--header",
        "Authorization: Bearer secret",
    ]
    command += [
        "--phases",
        "fuzzing" if examples < 100 else "coverage,fuzzing,stateful",
        "--suppress-health-check",
        "all",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"NO_PROXY": "*"})
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
