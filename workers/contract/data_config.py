"""A run's data, resolved."""

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class DataKind(StrEnum):
    TEXT = "text"
    CHAT = "chat"
    TOKENS = "tokens"
    LABELLED = "labelled"  # tokens with labels or a mask
    PAIRS = "pairs"  # a chosen and a rejected answer in each row
    UNPAIRED = "unpaired"  # a desirable or an undesirable answer in each row

    @property
    def is_preference(self) -> bool:
        return self in (DataKind.PAIRS, DataKind.UNPAIRED)

    @property
    def has_chats(self) -> bool:
        return self is DataKind.CHAT or self.is_preference

    @property
    def has_labels(self) -> bool:
        return self.has_chats or self is DataKind.LABELLED

    @property
    def sequences_in_a_row(self) -> int:
        """How many times `seq_len` a row is long."""
        return 2 if self is DataKind.PAIRS else 1


class TooLong(StrEnum):
    CUT = "cut"
    DROP = "drop"
    FAIL = "fail"


@dataclass(frozen=True)
class DataFile:
    path: str
    sha256: str
    version: str = field(default="", compare=False)  # its size and time when it was hashed


NO_COLUMN = ""  # for a part that the records lack, whatever their columns are called


@dataclass(frozen=True)
class FileOptions:
    """What the spec says about one source's files."""

    text_column: str | None = None
    dtype: str | None = None
    columns: tuple[tuple[str, str], ...] = ()  # each part of a chat that the spec maps, and the column that holds it

    @property
    def mapped_columns(self) -> list[str]:
        return [column for _, column in self.columns if column != NO_COLUMN]


def contents_key(files: Iterable[DataFile], options: FileOptions = FileOptions()) -> str:
    """What a source is known by, wherever its files lie. A file has only one dtype, but may have many columns."""
    names = [*(file.sha256 for file in files), *filter(None, [options.text_column]), *map(repr, options.columns)]
    return hashlib.sha256(" ".join(names).encode()).hexdigest()


@dataclass(frozen=True)
class Delimiters:
    """The tokens that mark documents, in a file that has no index."""

    start_id: int = 0
    end_id: int = 0


@dataclass(frozen=True)
class TokenCounts:
    """What a source's rows hold, and which of its chats are not in them as they were written."""

    rows: int
    tokens: int  # without padding
    examples: int = 0  # documents or chats; 0 if the run is too old to know
    cut: int = 0
    dropped: int = 0
    empty: int = 0  # with nothing to train on, at least within a row's length
    rewritten: int = 0  # as the template has no place for their system turn, tool calls or tool results


@dataclass(frozen=True)
class Reading:
    """What the spec says about how records become tokens."""

    only_text: bool = False  # whatever else a record has
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    only_last_turn: bool = False


@dataclass(frozen=True)
class Inherited:
    """How far the parent of a fork had come with a source's documents."""

    epochs: int
    trained_spans: str  # a file under the output's data/, with what the epoch under way has trained


@dataclass(frozen=True)
class Source:
    name: str
    kind: DataKind
    first_file: int  # in DataConfig.files
    file_count: int
    tally: TokenCounts
    held_out_share: float = 0  # a training source lacks this share of its files' content, and a held-out one is it
    row_limit: int | None = None  # of a held-out source, for the sake of its weight or of `eval_tokens`
    taken_at_fork: int = 0  # rows that it had given in the run that this one is a fork of
    order: int | None = None  # keys its shuffle, as in that run. By default its own number does
    digest: str = ""  # of its rows, which tokenising again must give
    shuffles_blocks: bool = False  # of rows, and not single ones
    held_out_spans: str | None = None  # a file under data/. Without one, the share is chosen by position
    follows: tuple[int, ...] = ()  # the earlier sources whose epoch it goes on with, the latest first
    inherited: Inherited | None = None
    head_start_rows: int = 0  # what `follows` or `inherited` counts as, towards `train.epochs`
    planned: TokenCounts | None = (
        None  # of a source that format 3 read otherwise. The run's length and weights keep to it
    )
    shift_rows: int = 0  # which keeps such a source at the same share of its epoch
    left_out: tuple[str, ...] = ()  # the first of its folder's files that are no part of it
    left_out_count: int = 0
    unused_columns: tuple[str, ...] = ()
    options: FileOptions = FileOptions()
    delimiters: Delimiters = Delimiters()  # so that reading in place needs no tokenizer

    @property
    def as_planned(self) -> TokenCounts:
        return self.planned or self.tally

    @property
    def evaluated_rows(self) -> int:
        return self.row_limit or self.tally.rows


def unique_names(sources: Iterable[Source]) -> tuple[str, ...]:
    """A name that is taken gets a number, so a later source never renames an earlier one."""
    names: dict[str, None] = {}
    for source in sources:
        numbered = (f"{source.name} ({number})" for number in itertools.count(2))
        names[next(name for name in itertools.chain([source.name], numbered) if name not in names)] = None
    return tuple(names)


@dataclass(frozen=True)
class SizePhase:
    first_step: int
    rows: int
    ramp_start: int = 0
    ramp_steps: int = 0


@dataclass(frozen=True)
class MixturePhase:
    first_step: int
    row_weights: tuple[int, ...]  # by source. Those beyond its end were added later, and have none
    listed: tuple[int, ...] = ()  # the source of each item in the `changes` entry that began it
    drawn_at_fork: int | None = None  # only in the phase that begins a fork: how far the sources' turns had come
    max_epochs: tuple[float | None, ...] = ()  # by source. Empty if none has a cap


@dataclass(frozen=True)
class ShortStep:
    """It ended the last epoch, before the run was made longer."""

    step: int
    rows: int


@dataclass(frozen=True)
class DataConfig:
    """To change a run from some step on, append phases, sources and files. What is here stays."""

    files: tuple[DataFile, ...]
    seq_len: int
    token_count: int  # in the rows of all training sources
    row_limit: int | None  # where the last epoch ends, for a run that is measured in epochs
    skip: tuple[tuple[int, int], ...] = ()  # the first and last of each run of batches that is left out, in order
    turn_end_ids: tuple[int, ...] = ()  # the tokens that end an assistant's turn
    template_token_ids: tuple[int, ...] = ()  # the added tokens that the chat template puts in
    pack: bool = True
    too_long: TooLong = TooLong.CUT
    held_out: tuple[Source, ...] = ()
    short_steps: tuple[ShortStep, ...] = ()
    # A run that was stored in format 1 or 2 lacks these three. `timetable.completed` fills them in.
    sources: tuple[Source, ...] = ()
    sizes: tuple[SizePhase, ...] = ()
    mixtures: tuple[MixturePhase, ...] = ()
    held_out_spans: str | None = None  # all that a share has held out, which no later source trains on
    reading: Reading = Reading()
    separate_documents: bool = False  # packed texts do not attend to each other
    eval_tokens: int | None = None  # the most that an evaluation reads

    @property
    def row_len(self) -> int:
        return self.seq_len * (self.sources[0].kind.sequences_in_a_row if self.sources else 1)

    def first_step_of(self, source: int) -> int:
        """That of the mixture which added it."""
        return next(phase.first_step for phase in self.mixtures if source < len(phase.row_weights))

    def files_of(self, source: Source) -> tuple[DataFile, ...]:
        return self.files[source.first_file : source.first_file + source.file_count]

    def contents_of(self, source: Source) -> str:
        return contents_key(self.files_of(source), source.options)

    @property
    def held_out_rows(self) -> int:
        return sum(source.evaluated_rows for source in self.held_out)
