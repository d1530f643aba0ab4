"""Asks the Hugging Face hub, and tells a file that it lacks from a hub that does not answer."""

import contextlib
import hashlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.files import cache_folder
from everstep.workers.storage.hub_access import access
from everstep.workers.storage.path import FileStatus

T = TypeVar("T")
GATED_FIX = (
    "Accept its terms on the hub, store your token with `everstep secret set HF_TOKEN`, "
    "and list HF_TOKEN in the job's `secrets`."
)
RETRY_SECONDS = (1, 2, 4)
_ANSWER_SECONDS = 30


def retried(request: Callable[[], T]) -> T:
    """Asks again after a 429, a 5xx, a timeout or a lost connection."""
    for seconds in RETRY_SECONDS:
        try:
            return request()
        except Exception as error:
            if not _may_pass(error):
                raise
        time.sleep(seconds)
    return request()


def download(source: ModelSource, name: str) -> Path | None:
    """None if the hub says that it has no such file. What it said of a commit is not asked again."""
    from huggingface_hub import hf_hub_download  # slow to import

    note = _note_of_absence(source, name)
    if note and note.exists():
        return None
    path = _of_file(source, name, lambda: hf_hub_download(source.location, name, revision=source.revision, **access()))
    return Path(path) if path else None


class HubFile:
    """Reads parts of a file that has not been downloaded."""

    def __init__(self, source: ModelSource, name: str) -> None:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        self._source, self.name = source, name
        self._url = hf_hub_url(source.location, name, revision=source.revision)
        self._headers = build_hf_headers(token=access()["token"])  # here, as other threads lack the job's token
        self._status: FileStatus | None = None
        self._note = _note_of_absence(source, name)
        self._signed_url: str | None = None
        self.serves_ranges = False  # known after the first answer

    def __str__(self) -> str:
        return f"{self._source.location}/{self.name}"

    def status(self) -> FileStatus | None:
        if not (self._status or (self._note and self._note.exists())):
            self.read_into(memoryview(bytearray(1)), 0)
        return self._status

    def read_into(self, buffer: memoryview, start: int) -> int:
        content = _of_file(self._source, self.name, lambda: self._get(start, len(buffer)), self._note) or b""
        buffer[: len(content)] = content
        return len(content)

    def _get(self, start: int, length: int) -> bytes:
        """The hub limits the rate of its own answers, and not that of the servers to which it redirects."""
        if signed_url := self._signed_url:
            with contextlib.suppress(
                Exception
            ):  # it may have expired, and only the hub's own answer counts as an error
                return self._get_from(signed_url, {}, start, length)
            self._signed_url = None
        return self._get_from(self._url, self._headers, start, length)

    def _get_from(self, url: str, headers: dict[str, str], start: int, length: int) -> bytes:
        from huggingface_hub.utils import get_session, hf_raise_for_status  # type: ignore[attr-defined]

        headers = headers | {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        options = {"headers": headers, "follow_redirects": True, "timeout": _ANSWER_SECONDS}
        with get_session().stream("GET", url, **options) as answer:  # type: ignore[arg-type]
            hf_raise_for_status(answer)
            if answer.history and "authorization" not in answer.request.headers:
                self._signed_url = str(answer.url)
            self.serves_ranges = "Content-Range" in answer.headers
            total = answer.headers.get("Content-Range", "").rpartition("/")[2] or answer.headers["Content-Length"]
            self._status = FileStatus(int(total), str(self._source.revision))
            skipped, content = 0 if self.serves_ranges else start, bytearray()  # a mirror may send all
            for chunk in answer.iter_bytes():
                content += chunk[skipped:]
                skipped = max(0, skipped - len(chunk))
                if len(content) >= length:
                    break
            return bytes(content[:length])


def cached_file(source: ModelSource, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(source.location, name, access()["cache_dir"], source.revision)
    return Path(found) if isinstance(found, str) else None


def _of_file(source: ModelSource, name: str, request: Callable[[], T], note: Path | None = None) -> T | None:
    from huggingface_hub import constants, errors

    try:
        return retried(request)
    except errors.GatedRepoError:
        raise InputError(f"{source.location} is a gated model. {GATED_FIX}") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        return None
    except Exception as error:  # the hub's library lets those of its HTTP library through
        if status_code(error) == 404:
            with contextlib.suppress(OSError):
                if note := note or _note_of_absence(source, name):
                    note.parent.mkdir(parents=True, exist_ok=True)
                    note.touch()
            return None
        if constants.HF_HUB_OFFLINE:  # the user has said that the cache is all there is
            return None
        problem = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        fix = "Try again once it answers, or download the model." if _may_pass(error) else "Check the name."
        raise InputError(f"the hub did not give {name} of {source.location} ({problem}). {fix}") from None


def _note_of_absence(source: ModelSource, name: str) -> Path | None:
    if not re.fullmatch("[0-9a-f]{40}", source.revision or ""):
        return None
    key = f"{access()['cache_dir']} {source.location} {source.revision} {name}"
    return cache_folder() / "hub" / "absent" / hashlib.sha256(key.encode()).hexdigest()[:32]


def status_code(error: BaseException | None) -> int | None:
    while error and not hasattr(error, "response"):
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)


def _may_pass(error: Exception) -> bool:
    from huggingface_hub import constants

    if code := status_code(error):
        return code in (408, 429) or code >= 500
    # The library reports a hub that it cannot reach as a file that the cache lacks, or as a ValueError.
    cause = error.__cause__ or error
    return not constants.HF_HUB_OFFLINE and any(kind.__name__ == "TransportError" for kind in type(cause).__mro__)
