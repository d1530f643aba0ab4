"""Every error leaves the API as a problem document."""

import errno
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from everstep.api.rest.views import Problem
from everstep.service.domain.bad_values import in_words
from everstep.service.domain.job_state import NotFoundError, UnavailableError, WrongStateError
from everstep.service.domain.users import ForbiddenError
from everstep.service.store.database import OUTAGES
from everstep.workers.contract.errors import EverstepError
from everstep.workers.storage.store_errors import is_outage

_STATUSES = {ForbiddenError: 403, NotFoundError: 404, WrongStateError: 409, UnavailableError: 503}
_BAD_NAME = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP, errno.ENOENT, errno.EACCES)


def answer_with_problems(app: FastAPI) -> None:
    @app.exception_handler(EverstepError)
    def refused(_: Request, error: EverstepError) -> JSONResponse:
        if is_outage(error):
            return problem(503, f"a store does not answer. Try again. The cause: {error}", {"Retry-After": "5"})
        return problem(_STATUSES.get(type(error), 422), str(error))

    @app.exception_handler(RequestValidationError)
    def malformed(_: Request, failure: RequestValidationError) -> JSONResponse:
        return problem(422, "\n".join(in_words(str(error["loc"][-1]), error) for error in failure.errors()))

    @app.exception_handler(HTTPException)
    def not_served(_: Request, error: HTTPException) -> JSONResponse:
        return problem(error.status_code, error.detail, error.headers)

    @app.exception_handler(OSError)
    def lacks_storage(_: Request, error: OSError) -> JSONResponse:
        status = 422 if error.errno in _BAD_NAME else 507 if error.errno in (errno.ENOSPC, errno.EDQUOT) else 503
        return problem(status, f"{error.filename or 'storage'} cannot be used: {error.strerror or error}.")

    def lacks_database(_: Request, __: Exception) -> JSONResponse:
        return problem(503, "the service's database does not answer. Jobs go on. Try again.", {"Retry-After": "2"})

    for outage in OUTAGES:
        app.add_exception_handler(outage, lacks_database)

    @app.exception_handler(Exception)
    def broken(_: Request, error: Exception) -> JSONResponse:
        return problem(500, f"the service failed with {type(error).__name__}. Its log has the traceback.")


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    document = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail.encode(errors="replace").decode())
    return JSONResponse(document.model_dump(), status, headers, media_type="application/problem+json")
