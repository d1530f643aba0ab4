"""Chooses the share of a source that is held out. No seed enters it, so runs are measured on the same documents."""

import numpy as np

from everstep.workers.data.order import mixed, scattered
from everstep.workers.data.row_tables import Cutting, usable_sequences
from everstep.workers.data.spans import NO_SPANS, Integers, Spans, contains, cut_at, divided, intersection, union
from everstep.workers.data.token_cache import TokenCache

_FEWEST_PIECES = 8
_SHORTEST_DIVIDED = 256


def choose_held_out(cache: TokenCache, share: float, held: Spans = NO_SPANS, trained: Spans = NO_SPANS) -> Spans:
    """By the documents' content. What is `held` already counts towards the share, and nothing `trained` is chosen."""
    documents = cache.documents
    pieces = documents.spans[:, documents.spans[0] < documents.spans[1]]
    if cache.trained is None:
        # A document is held out whole, unless it is so long that it would be most of what is held out.
        wanted = len(cache.tokens) * share
        lengths, piece = pieces[1] - pieces[0], int(max(2, wanted / _FEWEST_PIECES))
        pieces = divided(pieces, np.where(lengths > max(min(_SHORTEST_DIVIDED, wanted), piece), piece, lengths))
    sizes = pieces[1] - pieces[0] if cache.trained is None else np.ones(pieces.shape[1], np.int64)
    numbers = cache.ends.searchsorted(pieces[0], "right")
    keys = mixed(documents.ids[numbers].view(np.uint64) + mixed(pieces[0] - documents.spans[0, numbers]))
    touched = cut_at(intersection(union(pieces), trained), pieces.ravel())[0]
    is_trained = np.isin(np.arange(len(keys)), pieces[0].searchsorted(touched, "right") - 1)
    order = np.lexsort([keys, ~contains(held, pieces[0]), is_trained])
    chosen = order[: _count(sizes[order], share)]
    return union(held, pieces[:, chosen[~is_trained[chosen]]])


def sides_by_position(cache: TokenCache, cutting: Cutting, share: float) -> tuple[Spans, Spans]:
    """What a run of format 3 trains on, and what it holds out. It chose by the places of documents in their source."""
    if cache.trained is None:
        longest = max(cutting.seq_len, int(len(cache.tokens) * share / _FEWEST_PIECES))
        every = pieces = divided(cut_at(cache.everything, cache.ends), longest)
        sizes = pieces[1] - pieces[0]
    else:
        every = cut_at(cache.everything, cache.ends)
        pieces = every[:, np.isin(every[0], usable_sequences(cache, cutting, every)[0][0])]
        sizes = np.ones(pieces.shape[1], np.int64)
    order = scattered(len(sizes))
    is_held_out = np.isin(every[0], pieces[0, order[: _count(sizes[order], share)]])
    return every[:, ~is_held_out], every[:, is_held_out]


def _count(sizes: Integers, share: float) -> int:
    """How many of the first make up the share, with at least one on each side."""
    middles = np.cumsum(sizes) - sizes / 2
    return max(1, min(len(sizes) - 1, int(middles.searchsorted(sizes.sum() * share))))
