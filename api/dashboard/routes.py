"""Serves the dashboard's pages and files, each read and compressed once."""

import functools
import gzip
import hashlib
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from everstep.api.rest.callers import MaybeCaller, unknown_caller

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@dataclass(frozen=True)
class Asset:
    content: bytes
    gzipped: bytes
    media_type: str
    etag: str


@functools.cache
def page(name: str) -> bytes:
    return (_FOLDER / "pages" / name).read_bytes()


def find_static(name: str) -> Asset | None:
    """A name is only looked up, and never joined to a path."""
    path = _static_paths().get(name)
    return _read(path) if path else None


@functools.cache
def _static_paths() -> dict[str, Path]:
    static = _FOLDER / "static"
    paths = {path.relative_to(static).as_posix(): path for path in static.rglob("*") if path.suffix in _MEDIA_TYPES}
    # Found without an import, as Plotly's Python is of no use here.
    if (plotly := find_spec("plotly")) and plotly.origin:
        paths["plotly.min.js"] = Path(plotly.origin).with_name("package_data") / "plotly.min.js"
    return paths


@functools.cache
def _read(path: Path) -> Asset:
    content = path.read_bytes()
    etag = f'W/"{hashlib.sha256(content).hexdigest()[:20]}"'
    return Asset(content, gzip.compress(content, compresslevel=6), _MEDIA_TYPES[path.suffix], etag)


def dashboard_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    def get_dashboard(caller: MaybeCaller, request: Request) -> Response:
        if caller:
            return Response(page("index.html"), media_type="text/html")
        if "text/html" in request.headers.get("Accept", "") and "Authorization" not in request.headers:
            return RedirectResponse("/login", 303)  # the browser keeps the fragment
        raise unknown_caller()

    @router.get("/login")
    def get_login_page() -> Response:
        return Response(page("login.html"), media_type="text/html")

    @router.get("/static/{name:path}")
    def get_static_file(name: str, request: Request) -> Response:
        if asset := find_static(name):
            return _cacheable(asset, request)
        raise HTTPException(404, "the dashboard has no such file.")

    return router


def _cacheable(asset: Asset, request: Request) -> Response:
    # A browser asks each time whether its copy still holds, so an upgrade never mixes old and new modules.
    headers = {"Cache-Control": "no-cache", "ETag": asset.etag, "Vary": "Accept-Encoding"}
    if asset.etag in request.headers.get("If-None-Match", ""):
        return Response(status_code=304, headers=headers)
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        return Response(asset.gzipped, headers=headers | {"Content-Encoding": "gzip"}, media_type=asset.media_type)
    return Response(asset.content, headers=headers, media_type=asset.media_type)
