"""A model's files, from a folder, a store or the Hugging Face hub.

Files are fetched by name, because many mirrors do not answer requests for a listing.
"""

import json
import re
from pathlib import Path
from typing import Any

from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.hub_access import access
from everstep.workers.storage.locations import is_url
from everstep.workers.storage.place import Place
from everstep.workers.storage.places import place_of

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION_SETTINGS = "generation_config.json"
GATED_FIX = (
    "Accept its terms on the hub, store your token with `everstep secret set HF_TOKEN`, "
    "and list HF_TOKEN in the job's `secrets`."
)


def pin(location: str, revision: str, file_name: str) -> ModelSource | None:
    """The source with its revision as a commit, or None if it has no such file."""
    if is_folder(location):
        return ModelSource(location) if find_file(ModelSource(location), file_name) else None
    path = find_file(ModelSource(location, revision), file_name)
    # The hub's cache keeps files under snapshots/<commit>/.
    return ModelSource(location, path.parent.name) if path else None


def find_file(source: ModelSource, name: str) -> Place | None:
    if source.revision is None:
        place = place_of(source.location) / name
        try:
            return place if place.status() else None
        except OSError as error:
            raise InputError(f"{source.location} cannot be read ({error.strerror}).") from None

    from huggingface_hub import errors, hf_hub_download  # slow to import, and folders do not need it

    try:
        return place_of(hf_hub_download(source.location, name, revision=source.revision, **access()))
    except errors.GatedRepoError:
        raise InputError(f"{source.location} is a gated model. {GATED_FIX}") from None
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        return None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise InputError(f"the hub did not give {name} of {source.location}: {error}") from None


def require_file(source: ModelSource, name: str) -> Place:
    path = find_file(source, name)
    if path is None:
        raise InputError(f"model.from: {source.location} lacks {name}. Restore the file.")
    return path


def is_folder(location: str) -> bool:
    """Of a spec's location, which otherwise is a hub id."""
    return is_url(location) or Path(location).is_absolute()


def is_hub_id(location: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location) is not None and ".." not in location


def read_json_object(path: Place) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Repair the file.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, such as {{...}}. Repair the file.")
    return content


def weight_files(source: ModelSource) -> list[Place]:
    if single := find_file(source, SINGLE_FILE):
        return [single]
    index = find_file(source, INDEX)
    if index is None:
        raise InputError(
            f"model.from: {source.location} has no model.safetensors. "
            "Add weights in that format, or set model.init to random."
        )
    return [require_file(source, name) for name in indexed_names(index)]


def indexed_names(index: Place) -> list[str]:
    places = read_json_object(index).get("weight_map")
    if not (isinstance(places, dict) and all(isinstance(name, str) for name in places.values())):
        raise InputError(f"model.from: {index} has no weight_map of tensors to file names. Restore the file.")
    names = sorted(set(places.values()))
    for name in names:
        if not name.isprintable() or {"", ".."} & set(name.split("/")):
            raise InputError(f"model.from: {index} names {name!r}, outside the model's folder. Restore the file.")
    return names
