"""What MLflow's own lookup finds in a user's script."""

import os
from unittest import mock

import pytest

from everstep.workers.agent.logins import with_own_logins
from everstep.workers.contract.launch import Login

credentials = pytest.importorskip("mlflow.utils.credentials")
NAME, PASSWORD, TOKEN = (f"MLFLOW_TRACKING_{name}" for name in ("USERNAME", "PASSWORD", "TOKEN"))


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (NAME, PASSWORD, TOKEN, "DATABRICKS_CONFIG_FILE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def login_of(variables, withheld):
    with mock.patch.dict(os.environ, with_own_logins(variables, withheld)):
        found = credentials.get_default_host_creds("http://127.0.0.1")
    return found.username, found.password, found.token or None


@pytest.mark.parametrize(
    ("variables", "withheld", "login"),
    [
        ({}, (), ("service", "hush", None)),
        ({}, [Login.MLFLOW], ("withheld", "withheld", None)),
        ({NAME: "service"}, [Login.MLFLOW], ("service", "withheld", None)),
        ({NAME: "ann", PASSWORD: "hers"}, [Login.MLFLOW], ("ann", "hers", None)),
    ],
)
def test_script_gets_the_accounts_credentials_file_only_if_it_is_shared(home, variables, withheld, login):
    (home / ".mlflow").mkdir()
    (home / ".mlflow/credentials").write_text(f"[mlflow]\n{NAME}=service\n{PASSWORD}=hush")
    assert login_of(variables, withheld) == login


def test_script_keeps_its_own_token_where_the_account_has_no_such_file(home):
    assert login_of({TOKEN: "hers"}, [Login.MLFLOW]) == (None, None, "hers")


@pytest.mark.parametrize(("withheld", "token"), [((), "hush"), ([Login.MLFLOW], None)])
def test_script_gets_what_mlflow_login_saved_only_if_it_is_shared(home, monkeypatch, withheld, token):
    from mlflow.legacy_databricks_cli.configure import provider

    monkeypatch.setattr(provider, "_home", str(home))  # which it looks up as it is imported
    (home / ".databrickscfg").write_text("[DEFAULT]\nhost=http://127.0.0.1\ntoken=hush")
    with mock.patch.dict(os.environ, with_own_logins({}, withheld)):
        assert getattr(provider.ProfileConfigProvider().get_config(), "token", None) == token
