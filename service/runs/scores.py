"""Reads the numbers from the JSON files that an evaluation has written."""

import json
import re
import sys
from collections.abc import Iterator

from everstep.workers.contract.errors import InputError
from everstep.workers.storage.path import StoragePath

MOST_SCORES = 1000
_MOST_BYTES = 16 << 20
_LONGEST_NAME_BYTES = 200


def read_scores(folder: StoragePath) -> dict[str, float]:
    """By their keys, joined with slashes. Of two files that have one name, the later by its path counts."""
    files = {file: status for file in folder.files() if file.suffix.lower() == ".json" and (status := file.status())}
    if sum(status.size_bytes for status in files.values()) > _MOST_BYTES:
        raise InputError(f"its .json files have over {_MOST_BYTES >> 20} MiB. Write samples to .jsonl files.")
    scores: dict[str, float] = {}
    for file in sorted(files, key=str):
        try:
            scores |= _numbers("", _scored_part(json.loads(file.read_bytes())))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file} is not JSON: {error}.") from None
    if not scores:
        raise InputError('it wrote no number to a .json file in EVERSTEP_RESULTS. Write such as {"accuracy": 0.5}.')
    if len(scores) > MOST_SCORES:
        raise InputError(f"it wrote {len(scores):,} numbers, and the most is {MOST_SCORES:,}.")
    return scores


def _scored_part(document: object) -> object:
    """Beside `results`, lm-evaluation-harness and lighteval write their settings, which have numbers too."""
    results = document.get("results") if isinstance(document, dict) else None
    return results if isinstance(results, dict) else document


def _numbers(name: str, value: object) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if "_stderr" not in key:
                yield from _numbers(f"{name}/{_plain(key)}" if name else _plain(key), inner)
    elif name and isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max:
        if len(name.encode()) > _LONGEST_NAME_BYTES:
            raise InputError(f"the name {name[:40]}... has over {_LONGEST_NAME_BYTES} bytes. Shorten it.")
        yield name, float(value)


def _plain(key: str) -> str:
    """MLflow refuses other names, and with them the run's own figures that are sent beside them."""
    parts = (re.sub(r"[^\w .-]", "_", part).strip(" .") for part in key.removesuffix(",none").split("/"))
    return "/".join(part or "_" for part in parts)
