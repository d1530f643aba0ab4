"""Where a flat file of tokens has them, and of which type: Megatron's, llm.c's, nanotron's, or one with no header."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from everstep.workers.data.file_formats import FileFormat
from everstep.workers.data.megatron import HEADER, Header
from everstep.workers.data.records import DataError
from everstep.workers.data.streams import damaged, open_bytes, open_raw
from everstep.workers.storage.hub import lfs_problem
from everstep.workers.storage.path import StoragePath

_LLMC_HEADER = struct.Struct("<3i1012x")  # a magic number, a version and the number of tokens
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # GPT-2's tokens, and Llama 3's
_END_BYTES = 8  # nanotron's index has where each document ends, as uint64
_SAMPLE_BYTES = 1 << 16
_FEWEST_TELLING_TOKENS = 8
_LARGEST_USUAL_VOCABULARY = 1 << 20
_LACKS = {".npy": "NumPy header", ".bin": "llm.c header, and no .idx beside it", ".ds": ".ds.index beside it"}


@dataclass(frozen=True)
class TokenLayout:
    dtype: str
    tokens: int
    documents: int = 1  # without an index, counting them would take a pass over the file
    header_bytes: int = 0
    marks_starts: bool = False  # of documents, and not their ends


def has_array_header(file: StoragePath) -> bool:
    """A compressed `.npy` needs one."""
    name = FileFormat.of(file.name)
    return name.suffix.lower() == ".npy" and (name.is_compressed or _read(file, 0, 6) == np.lib.format.MAGIC_PREFIX)


def layout_of(file: StoragePath, index: StoragePath | None, dtype: str | None, vocab_size: int) -> TokenLayout:
    """`dtype` is the spec's, and is refused if the file shows that it is wrong."""
    name, start = FileFormat.of(file.name), _read(file, 0, _SAMPLE_BYTES)
    if problem := lfs_problem(start):
        raise DataError(f"{file} {problem}")
    if name.is_compressed:
        raise DataError(f"{file} is compressed, and of tokens only a NumPy array may be. Unpack it.")
    of_index = _of_megatron if name.suffix == ".bin" else _of_nanotron
    if (layout := of_index(file, index) if index else _of_llmc(file, start)) is None:
        return _without_header(file, start, dtype, vocab_size)
    if layout.tokens:
        check_dtype(file, dtype, layout.dtype, "index" if index else "header")
    return layout


def check_dtype(file: StoragePath, given: str | None, found: DTypeLike, witness: str) -> None:
    if given and np.dtype(given).itemsize != np.dtype(found).itemsize:
        raise DataError(
            f"{file} holds {np.dtype(found).name} by its {witness}, but its source's dtype is {given}. "
            "Remove the dtype."
        )


def check_ids(file: StoragePath, tokens: NDArray[Any], before: int, vocab_size: int) -> None:
    """`before` of the file's tokens come before these."""
    if len(wrong := np.flatnonzero((tokens < 0) | (tokens >= vocab_size))):
        raise DataError(
            f"{file} has the id {tokens[wrong[0]]} as token {before + wrong[0] + 1:,}, outside the "
            f"model's vocabulary of {vocab_size:,}. Use a model for the tokenizer that made the file."
        )


def _of_megatron(file: StoragePath, index: StoragePath) -> TokenLayout:
    with open_bytes(index, None) as content:
        header = Header.parse(index, content.read(HEADER.size), _size_bytes(index))
    return TokenLayout(header.dtype, _size_bytes(file) // np.dtype(header.dtype).itemsize, header.firsts - 1)


def _of_nanotron(file: StoragePath, index: StoragePath) -> TokenLayout:
    documents, rest = divmod(_size_bytes(index), _END_BYTES)
    tokens = int.from_bytes(_read(index, (documents - 1) * _END_BYTES, _END_BYTES), "little") if documents else 0
    width = next((width for width in (2, 4) if width * tokens == _size_bytes(file)), None)
    if rest or width is None:
        raise damaged(file, ValueError("it does not end where its .ds.index does"))
    return TokenLayout(f"<u{width}", tokens, documents)


def _of_llmc(file: StoragePath, start: bytes) -> TokenLayout | None:
    magic, version, tokens = _LLMC_HEADER.unpack_from(start.ljust(_LLMC_HEADER.size, b"\0"))
    if magic not in dict(_LLMC_DTYPES.keys()):
        return None
    if (dtype := _LLMC_DTYPES.get((magic, version))) is None:
        raise DataError(f"{file} has version {version} of llm.c's header, which is not known. Write it as llm.c does.")
    if _size_bytes(file) != _LLMC_HEADER.size + tokens * np.dtype(dtype).itemsize:
        raise damaged(file, ValueError(f"its header says that it has {tokens:,} tokens of {np.dtype(dtype).name}"))
    return TokenLayout(dtype, tokens, header_bytes=_LLMC_HEADER.size, marks_starts=True)


def _without_header(file: StoragePath, start: bytes, dtype: str | None, vocab_size: int) -> TokenLayout:
    size_bytes = _size_bytes(file)
    width = _likely_width(start, vocab_size)
    if dtype is None:
        with open_bytes(file, None):  # which names a file that is compressed
            lack = _LACKS[FileFormat.of(file.name).suffix.lower()]
        likely = f", which seems to be uint{8 * width}" if width else ", such as uint16 or uint32"
        raise DataError(f"{file} has no {lack} to give its type of number. Give its source a dtype{likely}.")
    given = np.dtype(dtype).newbyteorder("<")
    if width and width != given.itemsize:
        effect = "each id would become several" if width > given.itemsize else "its ids would be joined"
        raise DataError(
            f"{file} seems to hold uint{8 * width}, but its source's dtype is {dtype}, with which {effect}. "
            f"Set the dtype to uint{8 * width}."
        )
    if size_bytes % given.itemsize:
        raise DataError(
            f"{file} has {size_bytes:,} bytes, which is no whole number of {dtype}. "
            "Correct its source's dtype, or copy the file again."
        )
    return TokenLayout(given.str, size_bytes // given.itemsize)


def _likely_width(start: bytes, vocab_size: int) -> int | None:
    """The widest type whose values are all ids. A narrower one gives ids too, but with zeros between them."""
    for width in (8, 4, 2):
        tokens = np.frombuffer(start, f"<u{width}", len(start) // width)
        if int(tokens.max(initial=0)) < max(vocab_size, _LARGEST_USUAL_VOCABULARY * (width > 2)):
            return width if np.count_nonzero(tokens) >= _FEWEST_TELLING_TOKENS else None
    return None


def _read(file: StoragePath, start: int, count: int) -> bytes:
    with open_raw(file):  # which names a file that cannot be read
        content = memoryview(bytearray(max(0, min(count, _size_bytes(file) - start))))
        return bytes(content[: file.read_into(content, start)]) if content else b""


def _size_bytes(file: StoragePath) -> int:
    return status.size_bytes if (status := file.status()) else 0
