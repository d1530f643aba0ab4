"""Who makes a request: the holder of a bearer token, or of the dashboard's cookie."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from everstep.service.access.gate import Gate
from everstep.service.domain.users import User

COOKIE = "everstep_login"
# Another site's page can send this header only by the service's leave, which it never gives.
DASHBOARD_HEADER = "X-Everstep-Dashboard"

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def find_caller(request: Request, credentials: Credentials) -> User | None:
    gate: Gate = request.app.state.gate
    if credentials:
        return gate.user_with_token(credentials.credentials)
    user = gate.user_with_cookie(request.cookies[COOKIE]) if COOKIE in request.cookies else None
    if user and request.method not in ("GET", "HEAD"):
        is_own_page = request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
        if not (is_own_page and DASHBOARD_HEADER in request.headers):
            raise HTTPException(403, "the cookie counts only in requests from the dashboard. Send a bearer token.")
    return user


def unknown_caller() -> HTTPException:
    detail = "the bearer token is missing or wrong, or was revoked. Set EVERSTEP_TOKEN to one of the service's."
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


MaybeCaller = Annotated[User | None, Depends(find_caller)]


async def require_caller(user: MaybeCaller) -> User:
    if user is None:
        raise unknown_caller()
    return user


Caller = Annotated[User, Depends(require_caller)]
