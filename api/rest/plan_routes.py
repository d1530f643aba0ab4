"""/v1/plan"""

from typing import Annotated

from fastapi import APIRouter, Query

from everstep.api import answers
from everstep.api.rest.callers import Caller
from everstep.api.rest.requests import TAKES_SPEC, Body
from everstep.api.rest.views import answer
from everstep.service.access.permits import check_reach
from everstep.service.domain.users import Role
from everstep.service.operations.jobs import Jobs
from everstep.service.planner.terms import Terms
from everstep.service.runs.planning import for_a_plan, plan_report
from everstep.service.spec.documents import parse_document


def plan_routes(jobs: Jobs) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["jobs"])

    @router.post("/plan", openapi_extra=TAKES_SPEC)
    def plan_job(caller: Caller, body: Body, terms: Annotated[Terms, Query()]) -> answers.PlanReport:
        """Ranks layouts for a spec. It reads only the model's config.json, and stores nothing."""
        caller.require(Role.USER, "plan a job")
        spec = jobs.parse(for_a_plan(parse_document(body, "the body")), caller)
        check_reach(spec, caller, jobs.settings.roots)
        with jobs.hub_access(spec, caller):
            return answer(answers.PlanReport, plan_report(spec, terms, jobs.nodes))

    return router
