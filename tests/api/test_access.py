"""Tokens, roles, limits, roots, secrets and the dashboard's cookie."""

import json
import re

import huggingface_hub
import pytest
from fastapi.testclient import TestClient

from everstep.api.rest.app import create_app
from everstep.service.access.vault import Vault
from everstep.service.domain.settings import Settings
from everstep.service.domain.users import Roots
from everstep.service.operations.jobs import Jobs
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.hub_access import environment_for
from tests.support.problems import detail
from tests.support.specs import tiny_document

FROM_DASHBOARD = {"X-Everstep-Dashboard": "1"}


@pytest.fixture
def settings(tmp_path):
    writable, readable = (f"{tmp_path}/team", f"{tmp_path}/scratch/{{user}}"), (f"{tmp_path}/library",)
    return Settings(Roots(f"{tmp_path}/team/users", writable, readable, private=(f"{tmp_path}/team/home",)))


@pytest.fixture
def document(tmp_path):
    (tmp_path / "team/home").mkdir(parents=True)
    document = tiny_document(tmp_path / "library", data={"train": str(tmp_path / "library/a.txt")}, output=None)
    for name in ("library/a.txt", "closed.txt", "team/home/token.txt"):
        (tmp_path / name).write_text("some text")
    return document


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.glob("everstep.db*"))


def test_token_is_shown_once_stored_hashed_and_dead_once_revoked(app, http, tmp_path):
    made = http.post("/v1/tokens", json={"user": "ann"}).json()
    ann = TestClient(app, headers={"Authorization": f"Bearer {made['token']}"})
    assert ann.get("/v1/me").json()["user"] == made["user"]
    assert made["user"] == {
        "name": "ann",
        "role": "user",
        "max_devices": None,
        "max_priority": 0,
        "may_run_code": False,
        "max_upload_bytes": None,
        "may_read_logs": False,
        "shared_logins": [],
    }
    assert http.get("/v1/tokens").json()["items"] == [
        {"id": made["id"], "user": "ann", "created_at": made["created_at"]}
    ]
    assert made["id"].encode() in stored_bytes(tmp_path)
    assert made["token"].encode() not in stored_bytes(tmp_path)
    assert http.delete(f"/v1/tokens/{made['id']}").status_code == 200
    assert "revoked" in detail(ann.get("/v1/jobs"), 401)


def test_users_see_and_revoke_only_their_own_tokens(user):
    ann, bob = user("ann"), user("bob")
    (token,) = ann.get("/v1/tokens").json()["items"]
    assert "no token" in detail(bob.delete(f"/v1/tokens/{token['id']}"), 404)
    assert ann.delete(f"/v1/tokens/{token['id']}").status_code == 200


@pytest.mark.parametrize(
    ("order", "words"),
    [
        ({"user": "../bob"}, "small letters"),
        ({"user": "admin", "role": "viewer"}, "service's own"),
        ({"user": "ann", "role": "boss"}, "role cannot be"),
        ({"user": "ann", "max_devices": -1}, "max_devices cannot be"),
        ({"user": "ann", "quota": 1}, "quota is not known"),
    ],
)
def test_bad_order_for_a_token_is_refused(http, order, words):
    assert words in detail(http.post("/v1/tokens", json=order), 422)


def test_rights_change_only_as_far_as_asked_and_a_demoted_admin_loses_an_admins(http, user):
    ann = user("ann", role="admin", max_devices=4)
    user("ann")
    rights = {"name": "ann", "role": "admin", "max_devices": 4, "max_priority": None, "may_run_code": True}
    rights |= {"may_read_logs": False, "shared_logins": [], "max_upload_bytes": None}
    assert ann.get("/v1/me").json()["user"] == rights
    http.patch("/v1/users/ann", json={"role": "user"})
    assert ann.get("/v1/me").json()["user"] == rights | {"role": "user", "max_priority": 0, "may_run_code": False}


@pytest.mark.parametrize("role", ["viewer", "user"])
def test_nobody_but_an_admin_changes_what_is_anothers_or_the_clusters(http, user, document, role):
    job_id, stranger = user("ann").post("/v1/jobs", json=document).json()["id"], user("bob", role=role)
    bodies = {"resize": {"devices": 1}, "drill": {"kind": "kill"}, "tokens": {"user": "bob", "role": "admin"}}
    bodies |= {"update": {"set": {"train.lr": 0}}, "rollback": {"to_step": 0}}
    own_affairs = "login|logout|tokens/|secrets" + ("|jobs$|validate|plan|uploads|clean" if role == "user" else "")
    checked = 0
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        for method in methods.keys() - {"get"} if not re.search(own_affairs, path) else ():
            url = re.sub("{.*?}", job_id if "job" in path else "b" * 64, path.replace("{step}", "1"))
            assert detail(stranger.request(method, url, json=bodies.get(path.split("/")[-1], {})), 403)
            checked += 1
    assert checked >= 10
    assert stranger.get(f"/v1/jobs/{job_id}").json()["wish"] == "run"
    assert detail(stranger.get("/v1/users"), 403)
    assert http.post(f"/v1/jobs/{job_id}/cancel").json()["wish"] == "cancel"


@pytest.mark.parametrize(
    ("changes", "rights", "words"),
    [
        ({"priority": 1}, {"max_priority": 1}, "highest is 0"),
        ({"resources": {"devices": {"min": 3}}}, {"max_devices": None}, "quota is 2"),
        ({"env": {"NCCL_DEBUG": "INFO", "PYTHONPATH": "."}}, {"may_run_code": True}, "env.PYTHONPATH"),
        ({"secrets": ["LD_PRELOAD"]}, {"may_run_code": True}, "the secret LD_PRELOAD"),
    ],
)
def test_spec_beyond_a_users_rights_is_refused_until_they_are_raised(http, user, document, changes, rights, words):
    ann = user("ann", max_devices=2)
    ann.put("/v1/secrets/LD_PRELOAD", json={"value": "mine.so"})
    assert words in detail(ann.post("/v1/jobs", json=document | changes), 403)
    http.patch("/v1/users/ann", json=rights)
    assert ann.post("/v1/jobs", json=document | changes).status_code == 201


def test_resize_is_held_to_the_quota_of_the_owner(http, user, document):
    job_id = user("ann", max_devices=2).post("/v1/jobs", json=document).json()["id"]
    assert "quota is 2" in detail(http.post(f"/v1/jobs/{job_id}/resize", json={"devices": 3}), 403)


@pytest.mark.parametrize(
    ("field", "path", "is_allowed"),
    [
        ("output", "team/run", True),
        ("output", "scratch/ann/run", True),
        ("output", "team/users/ann/run", True),
        ("output", "scratch/bob/run", False),
        ("output", "team/users/bob/run", False),
        ("output", "teammates/run", False),
        ("output", "library/run", False),
        ("output", "team/../run", False),
        ("output", "team/exit/run", False),
        ("output", "team/linked", False),
        ("data", "library/*.txt", True),
        ("data", "closed.txt", False),
        ("data", "absent.txt", False),
        ("data", "team/home/token.txt", False),
        ("data", "team/h*/*.txt", False),
        ("data", "team/linked", False),
        ("model", "elsewhere", False),
    ],
)
def test_jobs_stay_under_the_roots(user, document, tmp_path, field, path, is_allowed):
    (tmp_path / "team/exit").symlink_to(tmp_path)
    (tmp_path / "team/linked").mkdir()
    (tmp_path / "team/linked/a.txt").symlink_to(tmp_path / "closed.txt")
    response = user("ann").post("/v1/jobs", json=document | {field: f"{tmp_path}/{path}"})
    assert response.status_code == 201 if is_allowed else "outside the roots" in detail(response, 403)


def test_roots_bind_an_admin_too_and_name_stores_as_well(http, document, tmp_path):
    for output in (f"{tmp_path}/run", "s3://bucket/run"):
        assert "outside the roots" in detail(http.post("/v1/jobs", json=document | {"output": output}), 403)


def test_until_roots_are_set_an_admin_may_use_any_path_and_a_user_only_their_own(jobs, user, document, tmp_path):
    app = create_app(Jobs(jobs.store, settings=Settings(Roots(f"{tmp_path}/users"))), "secret")
    ann, admin = (
        TestClient(app, headers=user(name, role=role).headers) for name, role in (("ann", "user"), ("al", "admin"))
    )
    assert "outside the roots" in detail(ann.post("/v1/jobs", json=document), 403)
    assert admin.post("/v1/jobs", json=document | {"output": f"{tmp_path}/any"}).status_code == 201
    own = tiny_document(tmp_path / "users/ann", output=None)
    assert ann.post("/v1/jobs", json=own).json()["output"] == f"{tmp_path}/users/ann/runs/tiny"


@pytest.mark.parametrize(
    ("hers", "his", "status"),
    [
        ("a", "a", 403),
        ("a", "a/steps.jsonl", 403),
        ("a", "a/model/b", 403),
        ("a/tokenizer", "a", 403),
        ("a", "a/b", 201),
    ],
)
def test_user_cannot_take_over_or_spoil_anothers_run_or_key(user, document, move, tmp_path, hers, his, status):
    (ann, bob), key = map(user, ("ann", "bob")), {"Idempotency-Key": "k"}
    move(
        ann.post("/v1/jobs", json=document | {"output": f"{tmp_path}/team/{hers}"}, headers=key).json()["id"],
        "suspended",
    )
    answer = bob.post("/v1/jobs", json=document | {"output": f"{tmp_path}/team/{his}"}, headers=key)
    assert (answer.status_code, "a run of ann's" in answer.text) == (status, status == 403)


def test_refusal_of_a_glob_names_no_closed_file(user, document, tmp_path):
    assert "token" not in detail(user("ann").post("/v1/jobs", json=document | {"data": f"{tmp_path}/team/h*/*"}), 403)


def test_hub_is_asked_with_a_users_token_into_a_cache_of_its_own(user, document, monkeypatch):
    asked = []

    def refuse(*_, token, cache_dir, **__):
        asked.append((token, cache_dir))
        raise huggingface_hub.errors.EntryNotFoundError("absent")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    private = document | {"model": "ann/private", "secrets": ["HF_TOKEN"]}
    for name, value in (("ann", "hf_ann "), ("bob", "hf_bob"), ("cy", "hf_clé")):
        (caller := user(name)).put("/v1/secrets/HF_TOKEN", json={"value": value})
        assert value not in detail(caller.post("/v1/validate", json=private), 422)
    tokens, caches = zip(*asked, strict=True)
    assert (tokens, len({*caches, None})) == (("hf_ann", "hf_bob"), 3)
    assert environment_for("hf_ann ")["HF_HUB_CACHE"] == str(caches[0])


def test_only_its_owner_and_admins_see_a_jobs_environment(http, user, document):
    ann = user("ann")
    job_id = ann.post("/v1/jobs", json=document | {"env": {"NCCL_DEBUG": "INFO"}}).json()["id"]
    seen = [who.get(f"/v1/jobs/{job_id}/spec").json()["env"]["NCCL_DEBUG"] for who in (ann, http, user("bob"))]
    assert seen == ["INFO", "INFO", "[hidden]"]


def test_secret_is_its_owners_alone_and_is_in_no_answer_and_not_in_the_database(jobs, user, document, tmp_path):
    (ann, bob), value, needy = map(user, ("ann", "bob")), "hf_very_secret", document | {"secrets": ["HF_TOKEN"]}
    assert "everstep secret set HF_TOKEN" in detail(ann.post("/v1/jobs", json=needy), 422)
    answers = [ann.put("/v1/secrets/HF_TOKEN", json={"value": value}), ann.post("/v1/jobs", json=needy)]
    assert [answer.status_code for answer in answers] == [204, 201]
    assert "bob has not stored" in detail(bob.post("/v1/jobs", json=needy), 422)
    answers += [ann.get(path) for path in ("/v1/secrets", f"/v1/jobs/{answers[1].json()['id']}/spec", "/metrics")]
    slips = [json.dumps({"value": [value]}), json.dumps({"value": f"{value}\0"}), f'{{"value": "{value}']
    answers += [ann.put("/v1/secrets/OTHER", content=slip) for slip in slips]
    answers += [ann.post("/v1/jobs", json=document | {"secrets": slip}) for slip in ([f"A={value}"], {"A": value})]
    assert [answer.status_code for answer in answers[-5:]] == [422] * 5
    assert not [answer.text for answer in answers if value in answer.text]
    assert value.encode() not in stored_bytes(tmp_path)
    assert jobs.vault.values("ann", ["HF_TOKEN"]) == {"HF_TOKEN": value}
    with pytest.raises(InputError, match="EVERSTEP_SECRET_KEY"):
        Vault(jobs.store.accounts, "another key").values("ann", ["HF_TOKEN"])
    assert [ann.delete("/v1/secrets/HF_TOKEN").status_code for _ in range(2)] == [204, 404]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_cookie_is_closed_to_scripts_and_changes_nothing_from_another_site(app, scheme):
    browser = TestClient(app, base_url=f"{scheme}://testserver")
    cookie = browser.post("/v1/login", headers={"Authorization": "Bearer secret"}).headers["set-cookie"]
    assert ("HttpOnly" in cookie, "SameSite=strict" in cookie, "Secure" in cookie) == (True, True, scheme == "https")
    assert "secret" not in cookie
    for headers in ({}, {"Origin": "http://other.test"}, FROM_DASHBOARD | {"Sec-Fetch-Site": "same-site"}):
        assert "only in requests from the dashboard" in detail(
            browser.post("/v1/nodes/node-0/drain", headers=headers), 403
        )
    assert "access-control-allow-origin" not in browser.options("/v1/jobs", headers={"Origin": "http://a.test"}).headers
    assert browser.get("/v1/nodes").json()["items"][0]["state"] == "ready"
    assert browser.post("/v1/nodes/node-0/drain", headers=FROM_DASHBOARD).json()["state"] == "drained"


@pytest.mark.parametrize("end", ["logout", "revocation", "expiry"])
def test_login_ends(app, http, end, monkeypatch):
    made, browser = http.post("/v1/tokens", json={"user": "ann"}).json(), TestClient(app)
    if end == "expiry":
        monkeypatch.setattr("everstep.service.access.gate.LOGIN_SECONDS", -1)
    browser.post("/v1/login", headers={"Authorization": f"Bearer {made['token']}"})
    copy = TestClient(app, cookies=dict(browser.cookies))
    assert copy.get("/v1/me").status_code == (401 if end == "expiry" else 200)
    if end == "logout":
        browser.post("/v1/logout", headers=FROM_DASHBOARD)
    elif end == "revocation":
        http.delete(f"/v1/tokens/{made['id']}")
    assert detail(copy.get("/v1/me"), 401)
