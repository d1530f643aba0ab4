"""The files of a data set on the Hugging Face hub, each named with the commit that it is of."""

import contextlib
import json
import re
from collections.abc import Iterator

from everstep.workers.contract.errors import InputError
from everstep.workers.storage import hub_access
from everstep.workers.storage.data_sets import Choice, choose_files
from everstep.workers.storage.hub_requests import GATED_FIX, retried
from everstep.workers.storage.path import StoragePath
from everstep.workers.storage.paths import storage_path

HUB_PREFIX = "hub:"
_ANSWER_SECONDS = 10
_DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|arrow|txt)(\.(gz|gzip|zst|zstd))?", re.IGNORECASE)


def list_dataset(name: str, revision: str, choice: Choice) -> tuple[dict[str, int], list[str]]:
    """The locations and sizes of the chosen files, and the names of the other files of data."""
    from huggingface_hub import HfApi  # slow to import

    with _asking(f"{choice.field}: {name} is no file or folder here, and the hub"):
        api = HfApi(token=hub_access.access()["token"])
        info = retried(lambda: api.dataset_info(name, revision=revision, files_metadata=True, timeout=_ANSWER_SECONDS))
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or () if _is_data(file.rfilename)}
    if not sizes:
        raise InputError(f"{choice.field}: {name} has no text, JSON, CSV or Parquet files. Save it as such.")
    configs = getattr(info.card_data, "configs", None)
    card = f"---\nconfigs: {json.dumps(configs)}\n---\n" if configs else ""
    files = choose_files(name, sorted(sizes), card, choice, needs_a_split=True)
    return {f"{HUB_PREFIX}{name}@{info.sha}/{file}": sizes[file] for file in files}, sorted(sizes.keys() - files)


def fetch(location: str) -> StoragePath:
    from huggingface_hub import hf_hub_download

    name, _, rest = location.removeprefix(HUB_PREFIX).partition("@")
    commit, _, file = rest.partition("/")
    with _asking(f"{file} of {name} cannot be fetched: the hub"):
        access = hub_access.access()
        return storage_path(
            retried(lambda: hf_hub_download(name, file, repo_type="dataset", revision=commit, **access))
        )


@contextlib.contextmanager
def _asking(subject: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{subject} keeps that data set gated. {GATED_FIX}") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise InputError(
            f"{subject} has no such data set or revision. Correct the name; a private one needs the secret HF_TOKEN."
        ) from None
    except Exception as error:  # the hub's library lets those of its HTTP library through
        problem = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"{subject} did not give it ({problem}). Correct the name, or download it.") from None


def _is_data(file: str) -> bool:
    return bool(_DATA_FILE.fullmatch(file)) and all(part[:1] not in "." for part in file.split("/"))
