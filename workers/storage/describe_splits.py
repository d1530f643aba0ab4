"""Says to which config and split `datasets` gives each file. It runs in a subprocess, on empty files."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets.data_files import SPLIT_KEYWORDS, get_data_patterns, resolve_pattern, sanitize_patterns
from datasets.utils.metadata import MetadataConfigs
from huggingface_hub import DatasetCard

_DEFAULT = "default"


def describe(names: Sequence[str], card: str) -> dict[str, Any]:
    """Gives the `configs`, each with its splits' files, the `default` one, and the files that are `held_out`."""
    listed = MetadataConfigs.from_dataset_card_data(DatasetCard(card, ignore_metadata_errors=True).data)
    configs = {name: _splits(names, settings) for name, settings in (listed or {_DEFAULT: {}}).items()}
    splits = [split for config in configs.values() for split in config.items()]
    # The first rule that fits hides the later ones, so val.jsonl beside train/ is in no split.
    left = sorted(set(names).difference(*(files for _, files in splits)))
    while left and (more := _splits(left, {})):
        splits += more.items()
        left = sorted(set(left).difference(*more.values()))
    words = {word for split, its_words in SPLIT_KEYWORDS.items() if split != "train" for word in its_words}
    held_out = {file for split, files in splits if words & set(re.findall("[a-z]+", split.lower())) for file in files}
    default = listed.get_default_config_name() if listed else _DEFAULT
    return {"configs": configs, "default": default, "held_out": sorted(held_out)}


def _splits(names: Sequence[str], settings: Mapping[str, Any]) -> dict[str, list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        base = str(root / _within(settings.get("data_dir") or ""))
        try:
            patterns = sanitize_patterns(settings.get("data_files") or get_data_patterns(base))
        except FileNotFoundError:
            return {}
        found = {str(split): _matches(its_patterns, base, root) for split, its_patterns in patterns.items()}
        return {split: files for split, files in found.items() if files}


def _matches(patterns: Sequence[str], base: str, root: Path) -> list[str]:
    found: set[str] = set()
    for pattern in patterns:
        try:
            found |= {str(Path(file).relative_to(root)) for file in resolve_pattern(_within(pattern), base)}
        except FileNotFoundError:
            continue
    return sorted(found)


def _within(path: str) -> str:
    if path.startswith(("/", "~")) or ":" in path or ".." in path.split("/"):
        raise ValueError(f"its card names {path}, which is outside the data set")
    return path
