"""The REST application."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, disable_created_metrics, generate_latest

from everstep.api.dashboard.routes import dashboard_routes
from everstep.api.rest.access_routes import access_routes
from everstep.api.rest.callers import require_caller
from everstep.api.rest.disk_routes import disk_routes
from everstep.api.rest.file_routes import file_routes
from everstep.api.rest.history_routes import history_routes
from everstep.api.rest.job_routes import job_routes, plan_routes
from everstep.api.rest.middleware import HttpMetrics, Safeguards
from everstep.api.rest.node_routes import node_routes
from everstep.api.rest.problems import answer_with_problems
from everstep.api.rest.steering_routes import steering_routes
from everstep.api.rest.views import Problem
from everstep.service.access.gate import Gate
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.nodes import NodeControls
from everstep.service.reporting.metrics import JobMetrics
from everstep.service.spec.schema import JobSpec


def create_app(jobs: Jobs, token: str) -> FastAPI:
    """`token` is the admin's."""
    app, registry = FastAPI(title="Everstep", version=version("everstep"), openapi_url=None), CollectorRegistry()
    gate = app.state.gate = Gate(jobs.store.accounts, token)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry.register(JobMetrics(jobs))
    app.add_middleware(Safeguards)
    app.add_middleware(HttpMetrics, registry)
    answer_with_problems(app)
    routers = (
        job_routes(jobs),
        steering_routes(jobs),
        history_routes(jobs),
        file_routes(jobs),
        disk_routes(jobs),
        node_routes(NodeControls(jobs)),
        plan_routes(jobs),
        access_routes(gate, jobs),
        _service_routes(app, registry),
    )
    for router in routers:
        app.include_router(router, dependencies=[Depends(require_caller)], responses={"4XX": {"model": Problem}})
    app.include_router(dashboard_routes())

    @app.get("/healthz", tags=["probes"])
    async def is_alive() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz", tags=["probes"])
    def is_ready() -> dict[str, str]:
        jobs.store.lead.read()
        return {"status": "ok"}

    return app


def _service_routes(app: FastAPI, registry: CollectorRegistry) -> APIRouter:
    router = APIRouter(tags=["service"])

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
