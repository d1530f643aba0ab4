"""Chooses the files of a data set, be it a folder or on the hub."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from everstep.workers.contract.errors import InputError
from everstep.workers.processes.calls import CallError, call
from everstep.workers.storage.answers import cached_answer

CARD = "README.md"
_PATIENCE_SECONDS = 600
_EVAL_SPLITS = ("validation", "test")
_LICENCE_WORDS = (
    "cc0?|by|sa|nc|nd|mit|apache|bsd|[al]?gpl|mpl|odc|odbl|cdla|data(set)?|code|model|third|party|en|v?\\d+"
)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|data(set)?[-_]?(card|sheet))(\.(md|markdown|rst|txt|cff|bib|html|pdf))?"
    r"|(?-i:README|LICEN[CS]E|COPYING)[-_.][\w-]+(\.\d+)*(\.(md|rst|txt))?"
    r"|[\w-]+[-_.](?-i:README|LICEN[CS]E)(\.(md|rst|txt))?"
    # In small letters, the name must say more: license_plates.txt is data.
    r"|([\w-]+[-_.])?(readme|licen[cs]es?)([-_.][\w.-]+)?\.(md|rst)|readme[-_.][a-z]{2}([-_][a-z]{2,4})?(\.txt)?"
    rf"|(({_LICENCE_WORDS})[-_.])*(readme|licen[cs]es?)([-_.]({_LICENCE_WORDS}))*(\.txt)?"
    r"|(dataset_infos?|dataset_dict|config|croissant|stats|statistics|manifest)\.json|metadata\.(json|ya?ml)|meta\.pkl"
    r"|requirements\.txt|_success|_(common_)?metadata|_(started|committed)_\d+|thumbs\.db|desktop\.ini"
    r"|(sha\d*|md5|check)sums?(\.txt)?|.*\.(crc|md5|sha1|sha256|lock|metadata)"
    # Masks, and what Megatron and `datasets` cache beside the data.
    r"|(.*[-_.])?masks?([-_.].*)?\.(npy|bin|idx)|.*_(doc|sample|shuffle)_idx\.npy|cache-[0-9a-f]{16}.*\.arrow"
    r"|.*-(document|sample|shuffle|dataset|dataset_sample)_index\.npy|[0-9a-f]+-\w+Dataset-.*description\.txt",
    re.IGNORECASE,
)
_RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")


@dataclass(frozen=True)
class Choice:
    """What a spec asks of a data set."""

    field: str = "data.train"
    config: str | None = None
    split: str | None = None


def choose_files(where: str, names: Sequence[str], card: str, choice: Choice, needs_a_split: bool = False) -> list[str]:
    """`names` are relative to the data set. With `needs_a_split`, held-out data must come from a split for that."""
    subject, present = f"{choice.field}: {where}", set(names)
    data = [name for name in names if not _is_metadata(name, PurePosixPath(where).name, present)]
    if not data:
        raise InputError(
            f"{subject} holds only a card, a licence or metadata. Add data, or name a file to train on it."
        )
    found = _ask(subject, data, card)
    configs, held_out = found["configs"], set(found["held_out"])
    if (config := choice.config or found["default"]) not in configs:
        problem = f"has no config {config}, only" if config else "has several configs:"
        raise InputError(f"{subject} {problem} {', '.join(configs)[:300]}. Choose one as {{path: ..., config: NAME}}.")
    splits: dict[str, list[str]] = configs[config]
    is_eval = choice.field != "data.train"
    wanted = [choice.split] if choice.split else _EVAL_SPLITS if is_eval else ["train"]
    chosen = set(next((splits[split] for split in wanted if split in splits), ()))
    if not (choice.split or len(configs) > 1):
        in_no_split = set(data).difference(*splits.values())
        if is_eval and not needs_a_split and not (chosen and "train" in splits):  # all of it is there for evaluating
            chosen = set(data)
        elif not is_eval and (chosen or held_out.issuperset(set(data) - in_no_split)):
            chosen |= in_no_split - held_out
    if not chosen:
        raise InputError(
            f"{subject} has no split {' or '.join(wanted)}, only {', '.join(splits) or 'files in none'}. "
            f"Choose one as {{path: {where}, split: NAME}}."
        )
    return [name for name in names if name in chosen]


def _is_metadata(name: str, data_set: str, present: set[str]) -> bool:
    path = PurePosixPath(name)
    if path.name == "state.json":  # of save_to_disk
        return str(path.with_name("dataset_info.json")) in present
    if name.endswith(".csv.gz"):  # OLMo's index of the documents in an array
        return f"{name.removesuffix('.csv.gz')}.npy" in present
    if name == f"{data_set}.py":  # a loading script
        return any(other.endswith(_RECORD_SUFFIXES) for other in present)
    return bool(_NOT_DATA.fullmatch(path.name))


def _ask(subject: str, names: Sequence[str], card: str) -> dict[str, Any]:
    def ask() -> Any:
        try:
            return call(
                "everstep.workers.storage.describe_splits:describe", names, card, timeout_seconds=_PATIENCE_SECONDS
            )
        except CallError as error:
            raise InputError(
                f"{subject} cannot be divided into splits ({error}). Name its files with a glob."
            ) from error

    return dict(cached_answer("datasets", [names, card], ask))
