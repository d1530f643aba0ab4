"""/v1/me, /v1/login, /v1/tokens, /v1/users and /v1/secrets"""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from everstep.api import answers
from everstep.api.rest.callers import COOKIE, Caller, Credentials, unknown_caller
from everstep.api.rest.requests import Body, Cursor, Limit, read_json, takes
from everstep.api.rest.views import Listing, answer, listing_of_all
from everstep.service.access.gate import LOGIN_SECONDS, Gate
from everstep.service.domain.users import Role
from everstep.service.operations.jobs import Jobs
from everstep.workers.contract.launch import Login


class Rights(BaseModel, extra="forbid", strict=True):
    """What is left out stays as it is. Null lifts a limit."""

    role: answers.Role = "user"
    max_devices: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    max_priority: Annotated[int, Field(gt=-(2**31), lt=2**31)] | None = 0
    max_upload_bytes: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    may_run_code: bool = False
    may_read_logs: bool = False
    shared_logins: list[answers.Login] = []

    def given(self) -> dict[str, Any]:
        given = self.model_dump(include=set(Rights.model_fields), exclude_unset=True)
        if "shared_logins" in given:
            given["shared_logins"] = tuple(login for login in Login if login in self.shared_logins)
        return given | {"role": Role(self.role)} if "role" in given else given


class TokenOrder(Rights):
    user: str


class Me(BaseModel):
    user: answers.User
    folder: str


class SecretValue(BaseModel, extra="forbid"):
    value: str


def access_routes(gate: Gate, jobs: Jobs) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["access"])

    @router.get("/me")
    def get_me(caller: Caller) -> Me:
        """The caller's rights, and their own folder."""
        return Me(user=answer(answers.User, caller), folder=jobs.settings.roots.own_folder(caller))

    @router.post("/login", status_code=204)
    def log_in(credentials: Credentials, request: Request, response: Response) -> None:
        """Trades the bearer token for the dashboard's cookie."""
        if credentials is None:
            raise unknown_caller()
        is_secure = "https" in (request.url.scheme, request.headers.get("Origin", "").partition(":")[0])
        cookie = gate.log_in(credentials.credentials)
        response.set_cookie(COOKIE, cookie, LOGIN_SECONDS, secure=is_secure, httponly=True, samesite="strict")

    @router.post("/logout", status_code=204)
    def log_out(request: Request, response: Response) -> None:
        gate.log_out(request.cookies.get(COOKIE, ""))
        response.delete_cookie(COOKIE, httponly=True, samesite="strict")

    @router.post("/tokens", status_code=201, openapi_extra=takes(TokenOrder))
    def create_token(caller: Caller, body: Body) -> answers.NewToken:
        """Adds the user if need be, and sets the rights that are given. Only this answer shows the token."""
        order = read_json(body, TokenOrder)
        stored, token, user = gate.create_token(caller, order.user, order.given())
        return answers.NewToken(
            id=stored.id, token=token, created_at=stored.created_at, user=answer(answers.User, user)
        )

    @router.get("/tokens")
    def list_tokens(caller: Caller, cursor: Cursor = None, limit: Limit = 100) -> Listing[answers.Token]:
        """The caller's own or, for an admin, all."""
        return listing_of_all(gate.tokens(caller), cursor, limit)

    @router.delete("/tokens/{token_id}")
    def revoke_token(caller: Caller, token_id: str) -> answers.Token:
        """It ends the logins that were made with it too."""
        return answer(answers.Token, gate.revoke_token(caller, token_id))

    @router.get("/users")
    def list_users(caller: Caller, cursor: Cursor = None, limit: Limit = 100) -> Listing[answers.User]:
        return listing_of_all(gate.users(caller), cursor, limit)

    @router.patch("/users/{name}", openapi_extra=takes(Rights))
    def change_user(caller: Caller, name: str, body: Body) -> answers.User:
        user = gate.change_user(caller, name, read_json(body, Rights).given())
        jobs.changed.set()
        return answer(answers.User, user)

    @router.get("/secrets")
    def list_secrets(caller: Caller, cursor: Cursor = None, limit: Limit = 100) -> Listing[answers.Secret]:
        """The caller's own. No route gives a value."""
        views = [answers.Secret(name=name, updated_at=at) for name, at in jobs.vault.names(caller.name).items()]
        return listing_of_all(views, cursor, limit)

    @router.put("/secrets/{name}", status_code=204, openapi_extra=takes(SecretValue))
    def set_secret(caller: Caller, name: str, body: Body) -> None:
        caller.require(Role.USER, "store a secret")
        jobs.vault.put(caller.name, name, read_json(body, SecretValue).value)

    @router.delete("/secrets/{name}", status_code=204)
    def remove_secret(caller: Caller, name: str) -> None:
        jobs.vault.remove(caller.name, name)

    return router
