"""The files of a data set on the Hugging Face hub, each named with the commit that it is of."""

import contextlib
import fnmatch
import re
from collections.abc import Iterator, Sequence
from typing import Any

from everstep.workers.contract.errors import InputError
from everstep.workers.storage import hub, hub_access
from everstep.workers.storage.place import Place
from everstep.workers.storage.places import place_of

HUB_PREFIX = "hub:"
_ANSWER_SECONDS = 10
_DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|txt)(\.(gz|gzip|zst|zstd))?", re.IGNORECASE)
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json", "requirements.txt"}
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


def list_dataset(field: str, name: str, revision: str, config: str | None, splits: Sequence[str]) -> dict[str, int]:
    """The locations and sizes of the files of the first of `splits` that it has."""
    from huggingface_hub import HfApi  # slow to import

    with _asking(f"{field}: {name} is no file or folder here, and the hub"):
        api = HfApi(token=hub_access.access()["token"])
        info = api.dataset_info(name, revision=revision, files_metadata=True, timeout=_ANSWER_SECONDS)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or () if _is_data(file.rfilename)}
    configs = getattr(info.card_data, "configs", None) or []
    try:
        by_split = _splits(f"{field}: {name}", configs, config, sorted(sizes))
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{field}: the card of {name} lists its files in an unknown way. Download them.") from None
    if not any(by_split.values()):
        raise InputError(f"{field}: {name} has no text, JSON, CSV or Parquet files. Save it as such with `datasets`.")
    files = next((by_split[split] for split in splits if by_split.get(split)), None)
    if files is None:
        raise InputError(
            f"{field}: {name} has no split {' or '.join(splits)}, only {', '.join(by_split)}. "
            f"Choose one as {{path: {name}, split: NAME}}."
        )
    return {f"{HUB_PREFIX}{name}@{info.sha}/{file}": sizes[file] for file in files}


def fetch(location: str) -> Place:
    from huggingface_hub import hf_hub_download

    name, _, rest = location.removeprefix(HUB_PREFIX).partition("@")
    commit, _, file = rest.partition("/")
    with _asking(f"{file} of {name} cannot be fetched: the hub"):
        return place_of(hf_hub_download(name, file, repo_type="dataset", revision=commit, **hub_access.access()))


@contextlib.contextmanager
def _asking(subject: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{subject} keeps that data set gated. {hub.GATED_FIX}") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise InputError(
            f"{subject} has no such data set or revision. Correct the name; a private one needs the secret HF_TOKEN."
        ) from None
    except Exception as error:  # the hub's library lets those of its HTTP library through
        problem = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"{subject} did not give it ({problem}). Correct the name, or download it.") from None


def _is_data(file: str) -> bool:
    parts = file.split("/")
    return bool(_DATA_FILE.fullmatch(file)) and parts[-1] not in _NOT_DATA and all(p[:1] not in "." for p in parts)


def _splits(subject: str, configs: list[Any], wanted: str | None, files: list[str]) -> dict[str, list[str]]:
    by_name = {config["config_name"]: config for config in configs} or {"default": {}}
    defaults = [name for name, config in by_name.items() if config.get("default") or name == "default"]
    chosen = wanted or next(iter(defaults or (by_name if len(by_name) == 1 else ())), None)
    if chosen not in by_name:
        problem = f"has no config {wanted}, only" if wanted else "has several configs:"
        raise InputError(f"{subject} {problem} {', '.join(by_name)[:300]}. Choose one as {{path: ..., config: NAME}}.")
    folder = by_name[chosen].get("data_dir", "").strip("/")
    prefix, listed = f"{folder}/" if folder else "", by_name[chosen].get("data_files")
    if not listed:
        return _by_names([file for file in files if file.startswith(prefix)])
    if not (isinstance(listed, list) and isinstance(listed[0], dict)):
        listed = [{"split": "train", "path": listed}]
    return {entry["split"]: _matching(files, prefix, entry["path"]) for entry in listed}


def _matching(files: list[str], prefix: str, patterns: str | list[str]) -> list[str]:
    def matches(file: str, pattern: str) -> bool:
        if "**" in pattern:
            return fnmatch.fnmatchcase(file, pattern.replace("**/", "*"))
        return file.count("/") == pattern.count("/") and fnmatch.fnmatchcase(file, pattern)

    patterns = [patterns] if isinstance(patterns, str) else patterns
    return [file for file in files if any(matches(file, prefix + pattern.removeprefix("./")) for pattern in patterns)]


def _by_names(files: list[str]) -> dict[str, list[str]]:
    """As `datasets` does without a card: by shard names, else by words in the paths, else all is for training."""
    found: dict[str, list[str]] = {}
    for file in files:
        if shard := re.match(r"data/(\w+)-\d{5}-of-\d{5}", file):
            found.setdefault(shard[1], []).append(file)
    for split, words in () if found else _SPLIT_WORDS.items():
        if named := [file for file in files if re.search(rf"(^|[-._ /\d])({words})[-._ /\d]", file)]:
            found[split] = named
    return found or {"train": files}
