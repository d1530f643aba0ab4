"""Lays a source's tokens out in rows, once, and keeps the table beside the tokens."""

import bisect
import collections
import dataclasses
import hashlib
import io
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from everstep.workers.contract.data_config import DataKind, TokenCounts, TooLong
from everstep.workers.data.order import scattered
from everstep.workers.data.rows import JoinedRows, PreferenceRows, Rows, SeparateRows
from everstep.workers.data.source_tokens import SourceTokens
from everstep.workers.data.spans import Integers, Spans, contains, cut_at, divided
from everstep.workers.data.timetable import rows_per_epoch
from everstep.workers.data.token_cache import locked
from everstep.workers.storage.files import replace_file


def pack(lengths: NDArray[np.int64], seq_len: int) -> NDArray[np.int64]:
    """The row of each example. Longest first, each goes to the fullest row that has room for it."""
    mixed = scattered(len(lengths))  # or a file that is sorted by topic would give rows of one topic
    rows, row_count = np.empty_like(lengths), 0
    by_room = collections.defaultdict[int, list[int]](list)
    rooms: list[int] = []
    for example in mixed[np.argsort(-lengths[mixed], kind="stable")]:
        length = int(lengths[example])
        at = bisect.bisect_left(rooms, length)
        if at == len(rooms):
            row, room, row_count = row_count, seq_len, row_count + 1
        else:
            room = rooms[at]
            row = by_room[room].pop()
            if not by_room[room]:
                del rooms[at]
        rows[example] = row
        if room := room - length:
            if not by_room[room]:
                bisect.insort(rooms, room)
            by_room[room].append(row)
    return rows


@dataclass(frozen=True)
class Cutting:
    seq_len: int
    pack: bool = True
    too_long: TooLong = TooLong.CUT
    preference: DataKind | None = None


@dataclass(frozen=True)
class Selection:
    """Some of a source's tokens. The same `key` stands for the same ones, so they are seldom worked out."""

    key: object
    spans: Callable[[], Spans]
    is_held_out: bool = False  # or else it also counts the source's chats that have no tokens or were rewritten


def rows_of(cache: SourceTokens, cutting: Cutting, selection: Selection | None = None, verifies: bool = False) -> Rows:
    kind: type[JoinedRows | SeparateRows] = JoinedRows if cutting.pack and cache.trained is None else SeparateRows
    kind = PreferenceRows if cutting.preference else kind

    def rows(table: Integers, tally: TokenCounts, checksum: int) -> Rows:
        digest = hashlib.sha256(f"{cache.digest} {cutting.seq_len} {kind.__name__} {checksum}".encode()).hexdigest()
        return kind(cache, table, cutting.seq_len, tally, digest[:32] if cache.digest else "")

    if kind is JoinedRows and selection is None:  # the table is one span
        table = np.vstack([cache.everything, [0]])
        tally = TokenCounts(rows_per_epoch(cache.token_count, cutting.seq_len), cache.token_count, cache.document_count)
        return rows(table, tally, zlib.crc32(table.data))
    key = json.dumps([cache.digest, *dataclasses.astuple(cutting), selection and selection.key])
    path = cache.folder / f"rows-{hashlib.sha256(key.encode()).hexdigest()[:16]}.npy"
    try:
        table, facts = np.load(path, mmap_mode="r"), json.loads(path.with_suffix(".json").read_bytes())
        if not verifies or zlib.crc32(table.data if table.size else b"") == facts["checksum"]:
            return rows(table, TokenCounts(**facts["tally"]), facts["checksum"])
    except (OSError, ValueError, EOFError):  # not made, or cut short
        pass
    spans = selection.spans() if selection else cache.everything
    if cache.trained is None:
        table, tally = _of_text(cache, cutting, spans)
    else:
        table, tally = _of_chats(cache, cutting, spans, bool(selection and selection.is_held_out))
    table = np.ascontiguousarray(table, np.int64)
    facts = {"tally": dataclasses.asdict(tally), "checksum": zlib.crc32(table.tobytes())}
    with locked(cache.folder):
        np.save(content := io.BytesIO(), table)
        replace_file(path, content.getvalue())
        replace_file(path.with_suffix(".json"), json.dumps(facts).encode())
    return rows(table, tally, facts["checksum"])


def usable_sequences(cache: SourceTokens, cutting: Cutting, sequences: Spans) -> tuple[Spans, TokenCounts]:
    """Of chats, each cut to a row's length. The counts say what became of the others."""
    assert cache.trained is not None
    starts, whole = sequences[0], sequences[1] - sequences[0]
    lengths = np.minimum(whole, cutting.seq_len)
    is_long = whole > lengths
    is_dropped = is_long & (cutting.too_long == TooLong.DROP)
    masks = (cache.trained[start + 1 : start + length] for start, length in zip(starts, lengths, strict=True))
    is_empty = ~np.fromiter(map(np.any, masks), bool, len(starts)) & ~is_dropped
    is_kept = ~is_dropped & ~is_empty
    fates = {"cut": is_long & is_kept, "dropped": is_dropped, "empty": is_empty}
    tally = TokenCounts(0, int(lengths[is_kept].sum()), **{fate: int(which.sum()) for fate, which in fates.items()})
    return np.stack([starts, starts + lengths])[:, is_kept], tally


def _of_text(cache: SourceTokens, cutting: Cutting, spans: Spans) -> tuple[Integers, TokenCounts]:
    tokens, examples = int(np.diff(spans, axis=0).sum()), _count_documents(cache, spans)
    if cutting.pack:
        lengths = spans[1] - spans[0]
        rows = rows_per_epoch(tokens, cutting.seq_len) if tokens else 0
        return np.vstack([spans, np.cumsum(lengths) - lengths]), TokenCounts(rows, tokens, examples)
    pieces = cut_at(spans, cache.ends)
    starts, stops = divided(
        np.stack([pieces[0], pieces[1] - 1]), cutting.seq_len
    )  # a row's last label is the next one's first input
    return np.stack([starts, stops + 1, np.arange(len(starts))]), TokenCounts(len(starts), tokens, examples)


def _of_chats(cache: SourceTokens, cutting: Cutting, spans: Spans, is_held_out: bool) -> tuple[Integers, TokenCounts]:
    sequences = cache.sequences
    sequences = sequences[:, contains(spans, sequences[0])]
    if cutting.preference:
        each = cutting.preference.sequences_in_a_row
        fits = (sequences[1] - sequences[0] <= cutting.seq_len).reshape(-1, each).all(axis=1)
        kept = sequences[:, fits.repeat(each)]
        rows = np.arange(kept.shape[1]) // each
        tally = TokenCounts(0, int((kept[1] - kept[0]).sum()), dropped=int((~fits).sum()))
    else:
        kept, tally = usable_sequences(cache, cutting, sequences)
        rows = pack(kept[1] - kept[0], cutting.seq_len) if cutting.pack else np.arange(kept.shape[1])
    tally = dataclasses.replace(tally, rows=int(rows.max(initial=-1)) + 1, examples=_count_documents(cache, kept))
    if not is_held_out:
        without_tokens = int((np.diff(cache.ends, prepend=0) == 0).sum())
        tally = dataclasses.replace(tally, empty=tally.empty + without_tokens, rewritten=cache.rewritten)
    order = np.argsort(rows, kind="stable")
    return np.vstack([kept[:, order], rows[order]]), tally


def _count_documents(cache: SourceTokens, spans: Spans) -> int:
    firsts, lasts = cache.documents_at(spans[0]), cache.documents_at(spans[1] - 1)
    return int((lasts - firsts + 1).sum() - (firsts[1:] == lasts[:-1]).sum())
