"""Every error leaves the API as a problem document."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from everstep.api.rest.views import Problem
from everstep.service.jobs import NotFoundError, WrongStateError
from everstep.workers.contract.errors import EverstepError

_STATUSES = {NotFoundError: 404, WrongStateError: 409}


def answer_with_problems(app: FastAPI) -> None:
    @app.exception_handler(EverstepError)
    def refused(_: Request, error: EverstepError) -> JSONResponse:
        return _problem(_STATUSES.get(type(error), 422), str(error))

    @app.exception_handler(RequestValidationError)
    def malformed(_: Request, failure: RequestValidationError) -> JSONResponse:
        return _problem(422, "\n".join(f"{error['loc'][-1]}: {error['msg']}." for error in failure.errors()))

    @app.exception_handler(HTTPException)
    def not_served(_: Request, error: HTTPException) -> JSONResponse:
        return _problem(error.status_code, error.detail, error.headers)

    @app.exception_handler(Exception)
    def broken(_: Request, error: Exception) -> JSONResponse:
        return _problem(500, f"the service failed with {type(error).__name__}. Its log has the traceback.")


def _problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    problem = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    return JSONResponse(problem.model_dump(), status, headers, media_type="application/problem+json")
