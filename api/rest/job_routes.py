"""/v1/jobs, /v1/validate and /v1/plan"""

from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response

from everstep.api import answers
from everstep.api.rest.callers import Caller
from everstep.api.rest.requests import TAKES_SPEC, Body, Cursor, Limit, Step, takes
from everstep.api.rest.views import Listing, Resize, Verdict, answer, job_answer, listing
from everstep.service.access.permits import check_reach
from everstep.service.domain.job_state import JobState
from everstep.service.domain.privacy import public_spec
from everstep.service.domain.users import Role
from everstep.service.operations.drafts import draft_of, parent_of
from everstep.service.operations.drills import Injection, parse_drill, start_drill
from everstep.service.operations.jobs import Jobs
from everstep.service.planner.options import PlanOptions
from everstep.service.runs.planning import for_a_plan, plan_report
from everstep.service.scheduler.forecast import why_it_would_wait
from everstep.service.spec.documents import parse_document
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.link import Drill

_DRILL_SCHEMA = {
    "type": "object",
    "required": ["kind"],
    "properties": {"kind": {"enum": list(Drill)}, "rank": {"type": "integer", "minimum": 0}},
}


def job_routes(jobs: Jobs) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["jobs"])

    @router.post("/jobs", status_code=201, openapi_extra=TAKES_SPEC)
    def submit_job(
        caller: Caller,
        body: Body,
        response: Response,
        idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
    ) -> answers.Job:
        caller.require(Role.USER, "submit a job")
        job = jobs.submit(jobs.parse(parse_document(body, "the body"), caller), idempotency_key, caller)
        response.headers["Location"] = f"/v1/jobs/{job.id}"
        return job_answer(job, caller)

    @router.post("/validate", openapi_extra=TAKES_SPEC)
    def validate_spec(caller: Caller, body: Body) -> Verdict:
        """Checks a spec as a submission would, and stores nothing."""
        caller.require(Role.USER, "validate a spec")
        spec = jobs.parse(parse_document(body, "the body"), caller)
        found = jobs.check(spec, caller)
        jobs.check_no_job_is_active_in(spec)
        return Verdict(
            output=str(spec.output),
            parameters=found.parameters,
            data_files=found.data_files,
            resumes=found.resumes,
            notes=list(found.notes),
            would_wait=why_it_would_wait(found.demand, caller, jobs.nodes, jobs.store.cluster.restrictions()),
        )

    @router.get("/jobs")
    def list_jobs(
        caller: Caller,
        cursor: Cursor = None,
        limit: Limit = 100,
        state: Annotated[list[JobState] | None, Query()] = None,
        owner: str | None = None,
    ) -> Listing[answers.Job]:
        """Newest first."""
        page = jobs.store.jobs_page(cursor, limit, state or (), owner)
        return listing(page, [job_answer(job, caller) for job in page.items])

    @router.get("/jobs/{job_id}")
    def get_job(caller: Caller, job_id: str) -> answers.Job:
        return job_answer(jobs.get(job_id), caller)

    @router.get("/jobs/{job_id}/spec")
    def get_spec(caller: Caller, job_id: str) -> dict[str, Any]:
        """Only the owner and admins see the values of `env`, and the arguments of a command."""
        job = jobs.get(job_id)
        return job.spec.plain() if caller.sees_all_of(job.owner) else public_spec(job.spec.plain())

    @router.get("/jobs/{job_id}/draft")
    def get_draft(
        caller: Caller, job_id: str, fork: bool = False, step: Step = None, generation: int | None = None
    ) -> dict[str, Any]:
        """A spec like the job's, or that of a fork of it, which the caller can submit as it stands."""
        caller.require(Role.USER, "submit a job")
        return draft_of(jobs, jobs.get(job_id), caller, fork or step is not None, step, generation)

    @router.get("/jobs/{job_id}/parent")
    def get_parent(caller: Caller, job_id: str) -> answers.Job:
        """The job that it was forked from."""
        return job_answer(parent_of(jobs, jobs.get(job_id)), caller)

    @router.post("/jobs/{job_id}/cancel")
    def cancel_job(caller: Caller, job_id: str) -> answers.Job:
        """Stops the job at once. Its checkpoints stay."""
        return job_answer(jobs.cancel(job_id, caller), caller)

    @router.post("/jobs/{job_id}/suspend")
    def suspend_job(caller: Caller, job_id: str) -> answers.Job:
        """Finishes the step, saves it, and frees the devices."""
        return job_answer(jobs.suspend(job_id, caller=caller), caller)

    @router.post("/jobs/{job_id}/resume")
    def resume_job(caller: Caller, job_id: str) -> answers.Job:
        return job_answer(jobs.resume(job_id, caller), caller)

    @router.post("/jobs/{job_id}/resize", openapi_extra=takes(Resize, or_yaml=True))
    def resize_job(caller: Caller, job_id: str, body: Body) -> answers.Job:
        document = parse_document(body, "the body")
        if not isinstance(document, dict) or document.keys() != Resize.model_fields.keys():
            raise InputError('the body must have the one field devices, such as {"devices": 4}.')
        return job_answer(jobs.resize(job_id, document["devices"], caller), caller)

    @router.post("/jobs/{job_id}/drill", openapi_extra=takes(_DRILL_SCHEMA, or_yaml=True))
    def drill_job(caller: Caller, job_id: str, body: Body) -> Injection:
        """Causes a real fault. What is found, and what it costs, follows in the job's events."""
        document = parse_document(body, "the body")
        if not isinstance(document, dict) or not {"kind"} <= document.keys() <= {"kind", "rank"}:
            raise InputError('the body must have the field kind, and may have rank, such as {"kind": "kill"}.')
        if (rank := document.get("rank")) is not None and type(rank) is not int:
            raise InputError("rank must be a whole number. Leave it out for a random one.")
        return start_drill(jobs, job_id, parse_drill(document["kind"]), rank, caller)

    return router


def plan_routes(jobs: Jobs) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["jobs"])

    @router.post("/plan", openapi_extra=TAKES_SPEC)
    def plan_job(caller: Caller, body: Body, options: Annotated[PlanOptions, Query()]) -> answers.PlanReport:
        """Ranks layouts for a spec. It reads only the model's config.json, and stores nothing."""
        caller.require(Role.USER, "plan a job")
        spec = jobs.parse(for_a_plan(parse_document(body, "the body")), caller)
        check_reach(spec, caller, jobs.settings.roots)
        with jobs.hub_access(spec, caller):
            return answer(answers.PlanReport, plan_report(spec, options, jobs.nodes))

    return router
