"""/v1/uploads, and /v1/jobs/{id}/model"""

from collections.abc import Iterator
from typing import Annotated, Literal
from urllib.parse import quote

import anyio
from fastapi import APIRouter, HTTPException, Path, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from everstep.api.rest.callers import Caller
from everstep.api.rest.requests import Body, chunks_of, read_json, takes
from everstep.service.domain.users import Role, User
from everstep.service.operations.downloads import archive_of, open_model
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.uploads import SHA256, Digest, Uploads
from everstep.workers.models.export import ModelFile

NamedDigest = Annotated[str, Path(pattern=SHA256)]
ModelStep = Annotated[
    Annotated[int, Field(ge=1, lt=2**53)] | Literal["best"] | None,
    Query(description="A checkpoint's step, or `best` for the one with the lowest eval loss."),
]
Dtype = Annotated[str | None, Query(max_length=16, description="fp32, bf16 or fp16. Defaults to the training's.")]
Average = Annotated[str | None, Query(max_length=4000, description="Steps whose weights are averaged: `10,20,30`.")]
_BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
_UPLOADS_AT_ONCE = 16
_STALL_SECONDS = 60


class Lookup(BaseModel, extra="forbid"):
    files: Annotated[dict[str, str], Field(max_length=1000, description="By path: `MTIME-CTIME`, in nanoseconds.")]
    output: str | None = None


class Sharing(BaseModel):
    shared: bool


class Digests(BaseModel, extra="forbid"):
    sha256: Annotated[list[Digest], Field(max_length=1000)]


class Folder(BaseModel):
    location: str


class ModelView(BaseModel):
    step: int
    files: Annotated[dict[str, int], Field(description="The size in bytes, by name.")]


def file_routes(jobs: Jobs) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["files"])
    upload_threads = anyio.CapacityLimiter(_UPLOADS_AT_ONCE)  # of their own, so that slow ones hold up no other route

    def uploads_of(caller: User) -> Uploads:
        caller.require(Role.USER, "upload files")
        return Uploads(jobs.settings.roots, caller)

    @router.post("/uploads/lookup", openapi_extra=takes(Lookup))
    def look_up(caller: Caller, body: Body) -> Sharing:
        """Whether the caller's jobs can use these very files where they are."""
        uploads, lookup = uploads_of(caller), read_json(body, Lookup)
        return Sharing(shared=uploads.is_shared(lookup.files, lookup.output))

    @router.post("/uploads/missing", openapi_extra=takes(Digests))
    def find_missing(caller: Caller, body: Body) -> Digests:
        """Those of the files that the caller has not uploaded."""
        return Digests(sha256=uploads_of(caller).missing(read_json(body, Digests).sha256))

    @router.put("/uploads/files/{sha256}", status_code=204, openapi_extra={"requestBody": _BYTES})
    async def upload_file(caller: Caller, sha256: NamedDigest, request: Request) -> None:
        chunks = chunks_of(request, jobs.settings.max_upload_bytes, "the service takes in one file (--max-upload-gb)")

        async def next_chunk() -> bytes | None:
            with anyio.move_on_after(_STALL_SECONDS):
                return await anext(chunks, None)
            raise HTTPException(408, f"nothing of the upload came for {_STALL_SECONDS} s.")

        def receive() -> Iterator[bytes]:
            while (chunk := anyio.from_thread.run(next_chunk)) is not None:
                yield chunk

        stated = request.headers.get("Content-Length", "")
        size_bytes = int(stated[:20]) if stated.isdecimal() else 0
        add_file = uploads_of(caller).add_file
        await anyio.to_thread.run_sync(add_file, sha256, receive(), size_bytes, limiter=upload_threads)

    @router.put("/uploads/folders/{sha256}")
    def make_folder(caller: Caller, sha256: NamedDigest) -> Folder:
        """Makes a folder of the files that the uploaded list `{"version": 1, "files": {NAME: SHA256}}` names."""
        return Folder(location=uploads_of(caller).add_folder(sha256))

    @router.get("/jobs/{job_id}/model")
    def list_model(
        caller: Caller, job_id: str, step: ModelStep = None, dtype: Dtype = None, average: Average = None
    ) -> ModelView:
        """The files of a Hugging Face folder, by default of the newest checkpoint."""
        model = open_model(jobs, job_id, step, caller, dtype, average)
        return ModelView(step=model.step, files={file.name: file.size_bytes for file in model.files})

    @router.get("/jobs/{job_id}/model/{name:path}", response_class=StreamingResponse, responses={200: _BYTES})
    def get_model_file(
        caller: Caller, job_id: str, name: str, step: ModelStep = None, dtype: Dtype = None, average: Average = None
    ) -> StreamingResponse:
        files = open_model(jobs, job_id, step, caller, dtype, average).files
        file = next((file for file in files if file.name == name), None)
        if file is None:
            raise HTTPException(404, f"the model has no file {name}.")
        return _attachment(file, "attachment")

    @router.get("/jobs/{job_id}/archive", response_class=StreamingResponse, responses={200: _BYTES})
    def get_archive(
        caller: Caller,
        job_id: str,
        step: ModelStep = None,
        dtype: Dtype = None,
        average: Average = None,
        adapter: bool = False,
    ) -> StreamingResponse:
        """That folder as one tar file. With `adapter`, it has only a LoRA's adapter."""
        model = open_model(jobs, job_id, step, caller, dtype, average)
        file = archive_of(model, f"{jobs.get(job_id).spec.name}-{model.step}" + "-adapter" * adapter, adapter)
        return _attachment(file, f"attachment; filename*=UTF-8''{quote(file.name, safe='')}")

    return router


def _attachment(file: ModelFile, disposition: str) -> StreamingResponse:
    headers = {"Content-Length": str(file.size_bytes), "Content-Disposition": disposition}
    return StreamingResponse(file.read(), headers=headers, media_type="application/octet-stream")
