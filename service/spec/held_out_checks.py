"""Finds training data among the sources that `data.eval` names."""

import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from everstep.service.spec.data_schema import DataSpec
from everstep.service.spec.data_sources import EVAL, Entry, entries
from everstep.workers.contract.data_config import DataConfig, Source
from everstep.workers.contract.errors import InputError
from everstep.workers.data.run_rows import RunTokens

LOSS_IS_TOO_LOW = "The held-out loss will be lower than on unseen data."


def check_apart(entry: Entry, files: Sequence[str], held_out: Collection[str], data: DataSpec) -> list[str]:
    """A folder or glob may take in a held-out file unnoticed. Gives those that the training source names outright."""
    both, path = [file for file in files if file in held_out], entry.source.path
    is_file = path in files or f"{path}.bin" in files  # Megatron names its pair by what they have in common
    is_as_in_eval = len(both) == len(files) and any(path == one.source.path for one in entries(data, EVAL))
    if both and not (is_file or is_as_in_eval):
        raise InputError(
            f"{min(both)} is in {EVAL}, but {entry.field} is {path}, which takes it in too. "
            "Move it out, or name only the files to train on."
        )
    return both


def named_held_out(data: DataConfig) -> list[Source]:
    """Not those that are a share of a training source."""
    return [source for source in data.held_out if not source.held_out_share]


def trained_sources(data: DataConfig) -> Iterator[Source]:
    """Those that have a weight at any step."""
    weighted = {at for phase in data.mixtures for at, weight in enumerate(phase.row_weights) if weight}
    return (data.sources[at] for at in sorted(weighted))


def notices_on_held_out(data: DataConfig, tokens: RunTokens, before: DataConfig | None = None) -> list[str]:
    """By content, so copies in other files count. The sources that the run trained `before` have had their notice."""
    told = {before.contents_of(source) for source in trained_sources(before)} if before else set()
    new = [source for source in trained_sources(data) if data.contents_of(source) not in told]
    notices = []
    for held_out, source in itertools.product(named_held_out(data), new):
        own = tokens.of(data, held_out).ids
        if shared := np.isin(own, tokens.of(data, source).ids).sum():
            notices.append(
                f"{source.name} is trained, and has {shared:,} of the {len(own):,} documents of {held_out.name} in "
                f"{EVAL}. {LOSS_IS_TOO_LOW}"
            )
    return notices
