"""A quick look at the start of a spec's data, to find most faults before anything is tokenised."""

import contextlib
import functools
import itertools
from collections.abc import Sequence

from everstep.service.spec.changes import all_entries
from everstep.service.spec.data_sources import EVAL, Entry
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.data_config import DataKind
from everstep.workers.contract.errors import InputError
from everstep.workers.data.chat_records import Chat, read_chats
from everstep.workers.data.detection import detect_kind
from everstep.workers.data.encoders import ChatEncoder
from everstep.workers.data.readers import read_documents
from everstep.workers.data.records import DataError, about
from everstep.workers.data.sources import open_location
from everstep.workers.data.streams import SampleEnded
from everstep.workers.data.token_files import read_tokens
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.storage.output import Output
from everstep.workers.storage.place import Place

_FILES = 200
_DOCUMENTS = 100
_CHARACTERS = 1 << 16
_BYTES = 4 * _CHARACTERS
_LARGEST_DOWNLOAD_BYTES = 8 << 20


class Sample:
    """What needs no tokenizer is checked as it is made, so that a fault in the data waits for no download."""

    def __init__(self, spec: JobSpec) -> None:
        self._locations_of: dict[Entry, list[str]] = {}
        self._data = spec.data
        self._chats: list[tuple[str, list[Chat]]] = []
        self._token_files: list[tuple[str, list[Place]]] = []
        sources = all_entries(spec)
        for entry in sources:
            with about(entry.field):
                self._look_at(entry, Output(str(spec.output)), max(2, _FILES // len(sources)))

    @property
    def locations(self) -> list[str]:
        return list(itertools.chain(*self._locations_of.values()))

    def check_held_out_is_apart(self) -> None:
        """A folder or glob may take in a held-out file unnoticed. A source that names only such files means it."""
        held_out = {file for entry, files in self._locations_of.items() if entry.field == EVAL for file in files}
        for entry, files in self._locations_of.items():
            if entry.source.weight != 0 and (both := held_out.intersection(files)) and len(both) < len(files):
                raise InputError(
                    f"{min(both)} is in {EVAL}, but {entry.field} is {entry.source.path}, which takes it in too. "
                    "Move it out, or name only the files to train on."
                )

    def check_with(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        for field, files in self._token_files:
            with about(field):
                for index in range(min(len(files), _FILES // len(self._token_files) + 1)):
                    next(read_tokens(files, index, tokenizer.end_id, vocab_size, is_sample=True), None)
        if not (self._chats or self._data.chat_template):
            return
        encoder = ChatEncoder(tokenizer)
        for field, chats in self._chats:
            chats = chats[: max(1, _DOCUMENTS // len(self._chats))]
            with about(field):
                for chat, start, stop in zip(chats, [0, *(ends := encoder.encode(chats).ends)], ends, strict=False):
                    if self._data.too_long == "fail" and stop - start > self._data.seq_len:
                        raise too_long(chat, stop - start, self._data.seq_len)

    def _look_at(self, entry: Entry, output: Output, most_files: int) -> None:
        if entry.is_on_hub:
            sizes = entry.hub_files()
            self._locations_of[entry] = list(sizes)
            files = [open_location(first) for first in list(sizes)[:1] if sizes[first] <= _LARGEST_DOWNLOAD_BYTES]
        else:
            files = entry.files(output)
            self._locations_of[entry] = list(map(str, files))
        if not files:
            return
        first_files, is_all = files[:most_files], len(files) <= most_files and not entry.is_on_hub
        kind = detect_kind(first_files, _BYTES) if self._data.format == "auto" else DataKind(self._data.format)
        if kind is DataKind.TOKENS:
            self._token_files.append((entry.field, files))
        elif kind is DataKind.CHAT:
            read = functools.partial(_first_chats, max(1, _DOCUMENTS // len(first_files)))
            self._chats.append((entry.field, list(itertools.chain(*files[0].map(read, first_files)))))
        elif kind and not any(files[0].map(_count_first_documents, first_files)) and is_all:
            raise InputError(f"{entry.field} is {entry.source.path}, which is empty. Give a file with text in it.")


def too_long(chat: Chat, tokens: int, seq_len: int) -> DataError:
    return DataError(
        f"{chat.where} is a chat of {tokens:,} tokens, more than data.seq_len of {seq_len:,}. "
        "Raise data.seq_len, or set data.too_long to cut or drop."
    )


def _first_chats(count: int, file: Place) -> Sequence[Chat]:
    chats: list[Chat] = []
    with contextlib.suppress(SampleEnded):
        chats += itertools.islice(read_chats(file, _BYTES), count)
    return chats


def _count_first_documents(file: Place) -> int:
    return len(list(itertools.islice(read_documents(file, _CHARACTERS), _DOCUMENTS)))
