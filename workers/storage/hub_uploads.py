"""Uploads a folder to a model's repository on the Hugging Face hub, as the user who is logged in."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from everstep.workers.contract.errors import EverstepError, InputError
from everstep.workers.storage.files import cache_folder
from everstep.workers.storage.hub import is_hub_id
from everstep.workers.storage.hub_requests import status_code

_SCHEME = "hf://"


def repository_named(destination: str) -> str | None:
    """None for a destination that is not on the hub."""
    if not destination.strip().lower().startswith(_SCHEME):
        return None
    if not is_hub_id(repository := destination.strip()[len(_SCHEME) :].rstrip("/")):
        raise InputError(f"DEST is {destination}. Name a model on the hub as hf://Org/Name.")
    return repository


@contextlib.contextmanager
def uploading(repository: str, is_public: bool, message: str, replaced: Sequence[str]) -> Iterator[Path]:
    """Gives a folder to fill. The repository is made first, so that a refusal costs no export.

    The commit deletes the repository's other files that match a pattern in `replaced`.
    """
    from huggingface_hub import HfApi, get_token  # slow to import

    if not get_token():
        raise InputError(f"hf://{repository} needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
    hub = HfApi()
    with _explained(repository):
        hub.create_repo(repository, private=not is_public, exist_ok=True)
    cache_folder().mkdir(parents=True, exist_ok=True)  # /tmp is often too small for a model
    with tempfile.TemporaryDirectory(prefix="upload-", dir=cache_folder()) as scratch:
        yield (folder := Path(scratch, "model"))
        for settings in folder.rglob("*config.json"):
            settings.write_text(json.dumps(json.loads(settings.read_bytes(), object_hook=_without_paths), indent=2))
        with _explained(repository):
            hub.upload_folder(
                repo_id=repository, folder_path=folder, commit_message=message, delete_patterns=[*replaced]
            )


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """PEFT and transformers note where a model came from. A place that is not on the hub is private."""
    return {
        key: value
        for key, value in settings.items()
        if not (key.endswith("name_or_path") and isinstance(value, str) and not is_hub_id(value))
    }


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's library lets those of its HTTP library through
        if status_code(error) in (401, 403):
            fix = f"Use a token that may write to {repository.partition('/')[0]}."
            raise InputError(f"the hub does not let this token write hf://{repository}. {fix}") from None
        problem = " ".join(str(error).split())[:300]
        raise EverstepError(f"the upload to hf://{repository} failed: {problem}") from None
