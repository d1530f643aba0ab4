import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from everstep.workers.agent.logins import with_own_logins
from everstep.workers.contract.launch import Login
from everstep.workers.storage import hub_access

ASK = "import json, huggingface_hub as hub; print(json.dumps([hub.get_token(), hub.constants.HF_HUB_CACHE]))"


@pytest.fixture
def logged_in(tmp_path, monkeypatch):
    """The account has a token in each place where the hub's library looks."""
    (tmp_path / "token").write_text("hf_of_the_file")
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    for name, value in {"HF_HOME": tmp_path, "HF_TOKEN": "hf_service", "HUGGING_FACE_HUB_TOKEN": "hf_old"}.items():
        monkeypatch.setenv(name, str(value))


def in_subprocess(overlay):
    return json.loads(subprocess.check_output([sys.executable, "-c", ASK], env=os.environ | overlay))


@pytest.mark.parametrize(("token", "seen"), [(None, "hf_service"), (False, None), ("hf_ann ", "hf_ann")])
def test_subprocess_has_the_token_and_the_cache_of_its_thread(logged_in, tmp_path, token, seen):
    with hub_access.using_token(token):
        cache = hub_access.access()["cache_dir"]
        assert (cache is None) == (token is None)
        assert in_subprocess(hub_access.environment()) == [seen, str(cache or tmp_path / "hub")]


def test_trainer_has_the_accounts_token_only_if_it_is_shared_and_the_job_has_none(logged_in):
    cases = [({}, ()), ({}, tuple(Login)), ({"HF_TOKEN": "hf_ann"}, ())]
    tokens, caches = zip(*(in_subprocess(with_own_logins(*case)) for case in cases), strict=True)
    assert (tokens, len(set(caches))) == (("hf_service", None, "hf_ann"), 3)


def test_token_of_a_process_holds_in_all_its_threads(monkeypatch):
    monkeypatch.setattr(hub_access, "_token_of_process", None)
    hub_access.use_in_process(False)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(hub_access.access).result()["token"] is False
