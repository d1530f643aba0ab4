"""Estimates the rows of a spec's sources from the starts of a few files, before anything is tokenised."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from everstep.service.runs.data_samples import LARGEST_DOWNLOAD_BYTES
from everstep.service.runs.objectives import as_read_for, choose_objective
from everstep.service.spec.changes import stages
from everstep.service.spec.data_sources import TRAIN, Entry, entries, reading_of
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.data_config import DataKind
from everstep.workers.data.columns import CHAT_COLUMNS, TEXT_COLUMNS, TOKEN_COLUMNS
from everstep.workers.data.detection import detect_kind
from everstep.workers.data.encoders import TokenCopier, encoder_for, sole_column
from everstep.workers.data.file_batches import sizes_of
from everstep.workers.data.file_formats import FileFormat, Kind, paired
from everstep.workers.data.fingerprints import open_location
from everstep.workers.data.parts import Encoded, joined
from everstep.workers.data.preference_records import read_examples
from everstep.workers.data.readers import read_documents
from everstep.workers.data.records import about
from everstep.workers.data.sizes import content_bytes, count_records
from everstep.workers.data.spans import Integers
from everstep.workers.data.streams import SampleEnded, first_of
from everstep.workers.data.token_files import count_tokens
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.storage.output import Output
from everstep.workers.storage.path import StoragePath

_READ_FILES, _SIZED_FILES = 8, 400  # of all sources together, but at least one of each
_RECORDS = 100
_CHARACTERS = 1 << 16
_BYTES = 4 * _CHARACTERS


def estimate_sources(spec: JobSpec, tokenizer: Tokenizer, vocab_size: int) -> list[tuple[int, float | None]]:
    """The rows and `max_epochs` of each source of the last mixture. Empty if some source's start does not tell.

    The spec's objective is resolved.
    """
    mixture = [entry for entry in entries(stages(spec)[-1].data, TRAIN) if entry.source.weight != 0]
    estimator = _Estimator(spec, tokenizer, vocab_size, len(mixture))
    trained = 1 - spec.data.eval if isinstance(spec.data.eval, float) else 1
    try:
        with about(TRAIN):
            return [(round(estimator.rows(entry) * trained), entry.source.max_epochs) for entry in mixture]
    except SampleEnded:
        return []


@dataclass(frozen=True)
class _Estimator:
    spec: JobSpec
    tokenizer: Tokenizer
    vocab_size: int
    sources: int

    def rows(self, entry: Entry) -> float:
        """Those of a few files, scaled by the bytes of all."""
        sizes, _ = entry.listing(Output(str(self.spec.output)))
        names = list(sizes)
        groups = [names[at : (index or at) + 1] for at, index in paired(names)]
        sized = groups if entry.is_on_hub else self._spread(groups, _SIZED_FILES)
        if not entry.is_on_hub:
            sizes = dict(
                zip((one[0] for one in sized), sizes_of([open_location(one[0]) for one in sized]), strict=True)
            )
        read = sized[:1] if entry.is_on_hub else self._spread(sized, _READ_FILES)
        read_bytes = sum(sizes[one[0]] for one in read)
        if not read_bytes or (entry.is_on_hub and read_bytes > LARGEST_DOWNLOAD_BYTES):
            raise SampleEnded
        files = [list(map(open_location, one)) for one in read]
        if (kind := detect_kind([one[0] for one in files], _BYTES, self.spec.data.format, entry.options)) is None:
            raise SampleEnded
        kind = as_read_for(choose_objective(self.spec), entry, kind)
        rows = sum(self._of_file(entry, kind, one) for one in files)
        return rows / read_bytes * sum(sizes.values()) * len(groups) / len(sized)

    def _spread(self, groups: list[list[str]], most: int) -> list[list[str]]:
        count = min(len(groups), max(1, most // self.sources))
        return [groups[at * len(groups) // count] for at in range(count)]

    def _of_file(self, entry: Entry, kind: DataKind, files: Sequence[StoragePath]) -> float:
        """`files` are the file and any index."""
        file, data = files[0], self.spec.data
        encoder = encoder_for(kind, self.tokenizer, self.vocab_size, reading_of(data), entry.options)
        if isinstance(encoder, TokenCopier) and FileFormat.of(file.name).kind is Kind.TOKENS:
            if not data.pack:  # the lengths of its documents would be needed
                raise SampleEnded
            return count_tokens(file, next(iter(files[1:]), None), encoder.reading) / data.seq_len
        if isinstance(encoder, TokenCopier):
            sample = joined(_some(encoder.blocks(files, 0, _BYTES)))
            return self._of_records(sample, kind) * count_records(file, TOKEN_COLUMNS)
        if kind.has_chats:
            sample = encoder.encode(_some(read_examples(kind, file, _BYTES, reading_of(data), entry.options)))
            columns = [*entry.options.mapped_columns, *CHAT_COLUMNS]
            return self._of_records(sample, kind) * count_records(file, columns)
        column = sole_column(reading_of(data), entry.options)
        texts = list(filter(None, first_of(read_documents(file, _CHARACTERS, column), _RECORDS)))
        lengths = np.array(list(map(len, self.tokenizer.encode(texts))))
        if FileFormat.of(file.name).has_records:
            if not texts:
                raise SampleEnded
            return self._of_texts(lengths) * count_records(file, [column] if column else TEXT_COLUMNS)
        return self._of_texts(lengths * content_bytes(file) / len(texts[0].encode())) if texts else 0

    def _of_texts(self, lengths: Integers) -> float:
        """The mean rows of a document."""
        data = self.spec.data
        return float(np.mean(lengths / data.seq_len if data.pack else np.ceil((lengths - 1) / data.seq_len)))

    def _of_records(self, sample: Encoded, kind: DataKind) -> float:
        """The mean rows of a record."""
        data, lengths = self.spec.data, np.diff(np.union1d([0, *sample.ends], sample.splits))
        if not kind.has_labels:
            return self._of_texts(lengths)
        kept = np.minimum(lengths[(lengths <= data.seq_len) | (data.too_long != "drop")], data.seq_len)
        if kind.is_preference:
            return len(kept) / kind.sequences_in_a_row / len(sample.ends)
        return float(kept.sum() / data.seq_len if data.pack else len(kept)) / len(sample.ends)


def _some(records: Iterator[Any]) -> list[Any]:
    if not (first := first_of(records, _RECORDS)):
        raise SampleEnded
    return first
