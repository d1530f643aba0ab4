"""/v1/jobs/{id}/update, /rollback, /checkpoints and /profiles"""

from typing import Annotated, Any

from fastapi import APIRouter, Path
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from everstep.api import answers
from everstep.api.rest.callers import Caller
from everstep.api.rest.requests import Body, Cursor, Limit, read_json_or_yaml, takes
from everstep.api.rest.views import Listing, answer, job_answer, listing_of_all
from everstep.service.operations import steering
from everstep.service.operations.downloads import open_profile
from everstep.service.operations.jobs import Jobs
from everstep.service.spec.fields import Count, CountOrZero

StepInPath = Annotated[int, Path(ge=1, lt=2**53)]
Unskipped = Annotated[
    list[tuple[Count, Count]], Field(max_length=1000, description="[first, last] skipped batches to train after all.")
]
Resumes = Annotated[bool, Field(strict=True, description="Whether a job that was cancelled is to train again.")]


class Update(BaseModel, extra="forbid"):
    set: Annotated[dict[str, Any], Field(description='Such as {"train.lr": 1e-4}.')] = {}
    at_step: Annotated[Count | None, Field(description="By default the first that can still change.")] = None
    unskip: Unskipped = []
    resume: Resumes = False


class Rollback(BaseModel, extra="forbid"):
    to_step: CountOrZero
    skip: Annotated[list[tuple[Count, Count]], Field(max_length=1000, description="[first, last] batches.")] = []
    unskip: Unskipped = []
    resume: Resumes = False


class Profile(BaseModel, extra="forbid"):
    steps: Annotated[int, Field(ge=1, le=20, strict=True)] = 2


def steering_routes(jobs: Jobs) -> APIRouter:
    router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["steering"])

    @router.post("/update", openapi_extra=takes(Update, or_yaml=True))
    def update_job(caller: Caller, job_id: str, body: Body) -> answers.Job:
        """Changes any field that a resume may change. The event `updated` follows, or `refused`."""
        asked = read_json_or_yaml(body, Update)
        return job_answer(
            steering.update(jobs, job_id, asked.set, asked.at_step, caller, asked.unskip, asked.resume), caller
        )

    @router.post("/rollback", openapi_extra=takes(Rollback, or_yaml=True))
    def roll_back_job(caller: Caller, job_id: str, body: Body) -> answers.Job:
        """Goes back to a checkpoint. The event `rolled_back` follows, or `refused`."""
        asked = read_json_or_yaml(body, Rollback)
        return job_answer(
            steering.roll_back(jobs, job_id, asked.to_step, asked.skip, caller, asked.unskip, asked.resume), caller
        )

    @router.get("/checkpoints")
    def list_checkpoints(job_id: str, cursor: Cursor = None, limit: Limit = 100) -> Listing[answers.Checkpoint]:
        """Oldest first."""
        return listing_of_all(steering.checkpoints_of(jobs, job_id), cursor, limit)

    @router.post("/checkpoints")
    def save_checkpoint(caller: Caller, job_id: str) -> answers.Job:
        """Asks for a checkpoint of the step that is running. The event `saved` follows."""
        return job_answer(steering.save_checkpoint(jobs, job_id, caller), caller)

    @router.post("/checkpoints/{step}/pin")
    def pin_checkpoint(caller: Caller, job_id: str, step: StepInPath) -> answers.Checkpoint:
        """It is never pruned while it is pinned."""
        return answer(answers.Checkpoint, steering.set_pin(jobs, job_id, step, True, caller))

    @router.post("/checkpoints/{step}/unpin")
    def unpin_checkpoint(
        caller: Caller, job_id: str, step: StepInPath, generation: int | None = None
    ) -> answers.Checkpoint:
        """`generation` tells a checkpoint that a rollback has abandoned from a later one of the same step."""
        return answer(answers.Checkpoint, steering.set_pin(jobs, job_id, step, False, caller, generation))

    @router.post("/profiles", openapi_extra=takes(Profile, or_yaml=True))
    def profile_job(caller: Caller, job_id: str, body: Body) -> answers.Job:
        """Records the next steps. The event `profiled` follows, and its `act` names the profile."""
        asked = read_json_or_yaml(body or b"{}", Profile)
        return job_answer(steering.profile(jobs, job_id, asked.steps, caller), caller)

    @router.get(
        "/profiles/{name}", response_class=StreamingResponse, responses={200: {"content": {"application/json": {}}}}
    )
    def get_profile(
        caller: Caller, job_id: str, name: Annotated[str, Path(pattern="^[0-9a-f]{12}$")]
    ) -> StreamingResponse:
        """A trace that Perfetto opens."""
        headers = {"Content-Disposition": f'attachment; filename="profile-{name}.json"'}
        return StreamingResponse(
            open_profile(jobs, job_id, name, caller), headers=headers, media_type="application/json"
        )

    return router
