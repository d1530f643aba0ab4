"""The REST application."""

import hmac
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from everstep.api.rest.job_routes import job_routes
from everstep.api.rest.node_routes import node_routes
from everstep.api.rest.problems import answer_with_problems
from everstep.api.rest.views import Problem
from everstep.service.jobs import Jobs
from everstep.service.node_controls import NodeControls
from everstep.service.reporting.metrics import JobMetrics
from everstep.service.spec.schema import JobSpec

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_app(jobs: Jobs, token: str) -> FastAPI:
    def check_token(credentials: Credentials) -> None:
        if not (credentials and hmac.compare_digest(credentials.credentials.encode(), token.encode())):
            detail = "the bearer token is missing or wrong. Set EVERSTEP_TOKEN to the service's."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    app = FastAPI(title="Everstep", version=version("everstep"), openapi_url=None)
    answer_with_problems(app)
    for router in (job_routes(jobs), node_routes(NodeControls(jobs)), _service_routes(app, jobs)):
        app.include_router(router, dependencies=[Depends(check_token)], responses={"4XX": {"model": Problem}})

    @app.get("/healthz", tags=["probes"])
    def is_alive() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz", tags=["probes"])
    def is_ready() -> dict[str, str]:
        jobs.store.jobs_page(None, 1)
        return {"status": "ok"}

    return app


def _service_routes(app: FastAPI, jobs: Jobs) -> APIRouter:
    router = APIRouter(tags=["service"])
    registry = CollectorRegistry()
    registry.register(JobMetrics(jobs.store))

    @router.get("/v1/schema")
    def get_spec_schema() -> dict[str, Any]:
        """The job spec, as JSON Schema."""
        return JobSpec.model_json_schema()

    @router.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/openapi.json", include_in_schema=False)
    def get_openapi() -> dict[str, Any]:
        document, spec = app.openapi(), JobSpec.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= {**spec.pop("$defs"), "JobSpec": spec}
        return document

    return router
