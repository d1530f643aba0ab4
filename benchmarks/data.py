"""Tokenising against the `tokenizers` library's own batch speed, its peak memory, and the cost of a late step.

Usage: python -m benchmarks.data [--megabytes SMALL LARGE] [--no-memory]
"""

import argparse
import itertools
import json
import multiprocessing
import os
import re
import shutil
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tokenizers

from everstep.service.runs.resolving import record_run, resolve
from everstep.service.spec.loading import parse_spec
from everstep.workers.contract.config import ModelSource
from everstep.workers.data.batches import Batches
from everstep.workers.data.encoders import TextEncoder
from everstep.workers.data.fingerprints import fingerprints
from everstep.workers.data.tokenising import tokenise
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.data.tokenizer_files import DEFINITION
from everstep.workers.storage import hub

MODEL = "HuggingFaceTB/SmolLM2-135M"
DOCUMENT_CHARACTERS, PEER_BATCH = 3000, 1000
TURNS, TURN_MEGABYTES = 9, 15  # short, as the machine's speed drifts
SUFFIXES = (".jsonl", ".txt")


def documents(megabytes: int) -> Iterator[str]:
    """Python's standard library, over and over."""
    text = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    starts = itertools.cycle(range(0, len(text) - DOCUMENT_CHARACTERS, DOCUMENT_CHARACTERS))
    for start in itertools.islice(starts, megabytes * 10**6 // DOCUMENT_CHARACTERS):
        yield text[start : start + DOCUMENT_CHARACTERS]


def write_corpus(path: Path, megabytes: int) -> Path:
    with open(path, "w") as file:
        file.writelines(json.dumps({"text": d}) + "\n" if path.suffix == ".jsonl" else d for d in documents(megabytes))
    return path


def peer_seconds(source: ModelSource, megabytes: int) -> float:
    """Its fastest call, on text that is in memory already. Its ids are neither fetched nor written."""
    backend = tokenizers.Tokenizer.from_file(str(hub.require_file(source, DEFINITION)))
    texts = list(documents(megabytes))
    began = time.perf_counter()
    for start in range(0, len(texts), PEER_BATCH):
        backend.encode_batch_fast(texts[start : start + PEER_BATCH])
    return time.perf_counter() - began


def own_seconds_and_peak(source: ModelSource, path: Path) -> tuple[float, int]:
    """From the file to a synced cache, hashing included."""
    os.environ["EVERSTEP_CACHE"] = str(cache := path.with_name("cold"))
    encoder = TextEncoder(Tokenizer.load(source))
    began = time.perf_counter()
    tokenise(fingerprints([str(path)]), encoder)
    seconds = time.perf_counter() - began
    shutil.rmtree(cache)
    return seconds, int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_speed(source: ModelSource, path: Path) -> None:
    write_corpus(path, TURN_MEGABYTES)
    turns = [(peer_seconds(source, TURN_MEGABYTES), own_seconds_and_peak(source, path)[0]) for _ in range(TURNS)]
    peer, own = (TURN_MEGABYTES / statistics.median(seconds) for seconds in zip(*turns, strict=True))
    ratios = [theirs / ours for theirs, ours in turns]
    print(
        f"{path.suffix}: {own:.1f} MB/s against {peer:.1f}. By turns, {statistics.median(ratios):.0%} of its speed, "
        f"from {min(ratios):.0%} to {max(ratios):.0%}."
    )


def measure_resuming(folder: Path) -> None:
    os.environ["EVERSTEP_CACHE"] = str(folder / "cache")
    sources = [{"path": str(write_corpus(folder / f"{size}.jsonl", size)), "weight": 4 - size} for size in (1, 2, 3)]
    train = {"steps": 2_000_000, "global_batch_size": 256, "batch_ramp": {"start": 32, "steps": 1000}}
    data = {"train": sources, "skip": [[500, 520], [900_000, 900_100]]}
    spec = parse_spec({"name": "late", "model": MODEL, "data": data, "train": train}, folder)
    resolved = resolve(spec, ())
    Path(str(spec.output)).mkdir(parents=True)
    record_run(spec, resolved)

    def seconds(step: int) -> float:
        began = time.perf_counter()
        Batches.of_run(resolved.config).of_step(step, range(32))
        return time.perf_counter() - began

    first, late = map(statistics.median, zip(*[(seconds(1), seconds(10**6)) for _ in range(200)], strict=True))
    print(
        f"\nOpening a mixture of three sources and making 32 rows: {first * 1e3:.2f} ms at step 1, "
        f"{late * 1e3:.2f} ms at step 1,000,000 ({late / first:.2f} times)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs=2, default=(100, 1000), metavar=("SMALL", "LARGE"))
    parser.add_argument("--no-memory", action="store_true", help="leave out the part that takes ten minutes")
    options, source = parser.parse_args(), hub.pin(MODEL, "main", DEFINITION)
    with tempfile.TemporaryDirectory() as folder:
        for path in (Path(folder, f"corpus{suffix}") for suffix in SUFFIXES):
            measure_speed(source, path)
            for megabytes in () if options.no_memory else options.megabytes:
                _, peak = apart(own_seconds_and_peak, source, write_corpus(path, megabytes))
                print(f"  peak memory for {megabytes} MB: {peak / 1e6:.0f} MB")
            path.unlink()
        measure_resuming(Path(folder))


if __name__ == "__main__":
    main()
