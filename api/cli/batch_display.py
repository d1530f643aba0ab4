"""`everstep data show`."""

import itertools
import json

from everstep.service.spec.resolving import Resolved
from everstep.workers.data.batches import UNTRAINED, Batch, Batches
from everstep.workers.data.tokenizer import Tokenizer


def print_batches(resolved: Resolved, steps: range, as_json: bool) -> None:
    batches = Batches(resolved.cache.tokens, resolved.config)
    if as_json:
        print(json.dumps({"steps": [_plain(step, batches.of_step(step)) for step in steps]}))
        return
    print("Trained tokens are between ⟦ and ⟧.")
    for step in steps:
        batch = batches.of_step(step)
        for row in range(len(batch)):
            print(f"\n--- step {step}, row {row}: {batch[row : row + 1].trained_tokens} trained tokens")
            print(_marked(batch.input_ids[row].tolist(), batch.labels[row].tolist(), resolved.tokenizer))


def _plain(step: int, batch: Batch) -> dict[str, object]:
    return {"step": step, **{name: array.tolist() for name, array in vars(batch).items()}}


def _marked(input_ids: list[int], labels: list[int], tokenizer: Tokenizer) -> str:
    """A token is trained if it is the label of the position before it. Padding is left out."""
    tokens = list(zip([*input_ids, labels[-1]], [False, *(label != UNTRAINED for label in labels)], strict=True))
    while tokens and not tokens[-1][1]:
        tokens.pop()
    runs = itertools.groupby(tokens, key=lambda token: token[1])
    texts = ((is_trained, tokenizer.decode([token for token, _ in run])) for is_trained, run in runs)
    return "".join(f"⟦{text}⟧" if is_trained else text for is_trained, text in texts)
