"""`everstep data show`."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Sequence

from everstep.service.runs.resolving import Resolved
from everstep.workers.contract.data_config import DataKind
from everstep.workers.data.batches import UNTRAINED, Batch, Origin, describe_data
from everstep.workers.data.parts import Progress
from everstep.workers.data.summary import data_notes
from everstep.workers.data.tokenizer import Tokenizer

_SECONDS_BETWEEN_LINES = 3


def progress_printer() -> Callable[[Progress], None]:
    """Silent for data that is tokenised in a moment."""
    last = time.monotonic()

    def show(progress: Progress) -> None:
        nonlocal last
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(f"Tokenising: {progress}", file=sys.stderr)

    return show


def print_batches(resolved: Resolved, steps: range, as_json: bool) -> None:
    batches = resolved.batches
    if as_json:
        print(json.dumps({"steps": [_plain(step, batches.of_step(step)) for step in steps]}))
        return
    print("Trained tokens are between ⟦ and ⟧.")
    print(f"The run has {describe_data(resolved.config)}.")
    for note in (*data_notes(resolved.config.data.sources), *resolved.notices):
        print(note)
    for step in steps:
        batch = batches.of_step(step)
        for row, origins in enumerate(batches.origins(step)):
            print(f"\n--- step {step}, row {row}: {batch[row : row + 1].trained_tokens} trained tokens")
            print(f"--- from {_named(origins)}")
            starts = [at for at, position in enumerate(batch.position_ids[row]) if position == 0]
            sides = iter(_sides(resolved.config.data.sources[0].kind, batch, row))
            for start, stop in itertools.pairwise([*starts, None]):
                ids, labels = batch.input_ids[row, start:stop].tolist(), batch.labels[row, start:stop].tolist()
                if text := _marked(ids, labels, resolved.tokenizer):
                    print(next(sides, "") + text)


def _sides(kind: DataKind, batch: Batch, row: int) -> list[str]:
    """The headings of a row's sequences."""
    if batch.is_desirable is not None:
        return ["--- desirable\n" if batch.is_desirable[row] else "--- undesirable\n"]
    return ["--- chosen\n", "--- rejected\n"] * (kind is DataKind.PAIRS)


def _named(origins: Sequence[Origin]) -> str:
    by_file = itertools.groupby(sorted(origins, key=lambda o: (o.path, o.document)), key=lambda origin: origin.path)
    return "; ".join(f"{path} #{', #'.join(str(origin.document) for origin in some)}" for path, some in by_file)


def _plain(step: int, batch: Batch) -> dict[str, object]:
    return {"step": step, **{name: array.tolist() for name, array in vars(batch).items() if array is not None}}


def _marked(input_ids: list[int], labels: list[int], tokenizer: Tokenizer) -> str:
    """A token is trained if it is the label of the position before it. What follows the last one is left out."""
    tokens = list(zip([*input_ids, labels[-1]], [False, *(label != UNTRAINED for label in labels)], strict=True))
    while tokens and not tokens[-1][1]:
        tokens.pop()
    runs = itertools.groupby(tokens, key=lambda token: token[1])
    texts = ((is_trained, tokenizer.decode([token for token, _ in run])) for is_trained, run in runs)
    return "".join(f"⟦{text}⟧" if is_trained else text for is_trained, text in texts)
