"""Reads bodies and the parameters of lists."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Query, Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from everstep.service.domain.bad_values import in_words, path_of
from everstep.service.spec.documents import MAX_BYTES, parse_document
from everstep.workers.contract.errors import InputError

Model = TypeVar("Model", bound=BaseModel)

Limit = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[int | None, Query(ge=0, lt=2**63)]
Step = Annotated[int | None, Query(ge=1, lt=2**53)]


async def chunks_of(request: Request, most_bytes: int, whose_limit: str) -> AsyncIterator[bytes]:
    too_large = HTTPException(413, f"the body is larger than the {most_bytes:,} bytes that {whose_limit}.")
    if (stated := request.headers.get("Content-Length", "")).isdecimal() and int(stated[:20]) > most_bytes:
        raise too_large
    try:
        async for chunk in request.stream():
            if (most_bytes := most_bytes - len(chunk)) < 0:
                raise too_large
            yield chunk
    except ClientDisconnect:
        raise HTTPException(400, "the body broke off.") from None


async def _body(request: Request) -> bytes:
    return b"".join([chunk async for chunk in chunks_of(request, MAX_BYTES, "this route takes")])


# FastAPI would read a declared body whole, and before the token is checked.
Body = Annotated[bytes, Depends(_body)]


def takes(schema: dict[str, Any] | type[BaseModel], or_yaml: bool = False, is_required: bool = True) -> dict[str, Any]:
    """Describes a `Body` for OpenAPI."""
    described = schema if isinstance(schema, dict) else schema.model_json_schema()
    media_types = ["application/json", *(["application/yaml"] if or_yaml else [])]
    content = {name: {"schema": described} for name in media_types}
    return {"requestBody": {"required": is_required, "content": content}}


TAKES_SPEC = takes({"$ref": "#/components/schemas/JobSpec"}, or_yaml=True)


def read_json(body: bytes, kind: type[Model]) -> Model:
    """Its errors show no value, as that may be a secret."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as failure:
        problems = (in_words(path_of(error) or "the body", error, is_secret=True) for error in failure.errors())
        raise InputError("\n".join(problems)) from None


def read_json_or_yaml(body: bytes, kind: type[Model]) -> Model:
    try:
        return kind.model_validate(parse_document(body, "the body"))
    except ValidationError as failure:
        error = failure.errors()[0]
        problem = in_words(str(error["loc"][0]) if error["loc"] else "the body", error)
        raise InputError(f"{problem} The body's fields are {', '.join(kind.model_fields)}.") from None
