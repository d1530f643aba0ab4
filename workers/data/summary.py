"""What a run will train on, from its configuration alone."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.data_config import DataKind, Source
from everstep.workers.data.timetable import Timetable, completed

MOST_LISTED = 20
_MOST_NAMED_SOURCES = 8
_NOUNS = {DataKind.CHAT: "chat", DataKind.PAIRS: "pair", DataKind.UNPAIRED: "answer"}
_FATES = {
    "cut": "cut",
    "dropped": "dropped as too long",
    "empty": "left out with nothing to train on",
    "rewritten": "rewritten to fit the template",
}


def data_facts(config: RunConfig) -> dict[str, Any]:
    data, steps = completed(config), config.train.steps
    timetable = Timetable(dataclasses.replace(data, skip=()))
    pairs = list(zip(timetable.taken_until(steps), data.sources, strict=True))
    capped = timetable.capped_at(config.fork.step + 1 if config.fork else 1, steps)
    epochs = [(rows + source.head_start_rows + source.shift_rows) / source.tally.rows for rows, source in pairs]
    examples = sum(rows / source.tally.rows * source.tally.examples for rows, source in pairs)
    return {
        "steps": steps,
        "examples_per_step": examples / steps,
        **{fate: sum(getattr(source.tally, fate) for source in data.sources) for fate in _FATES},
        "sources": [
            _facts(source) | {"epochs": epochs[at]} | ({"capped_at_step": capped[at]} if at in capped else {})
            for at, source in enumerate(data.sources)
        ],
        "held_out": [_facts(source) for source in data.held_out],
    }


def describe_data(config: RunConfig) -> str:
    """A phrase with no full stop, such as `20 steps of 8 x 32 tokens, 0.5 epochs of 10,240 tokens`."""
    data, facts = completed(config), data_facts(config)
    size = data.sizes[0]
    rows = f"{size.ramp_start} rising to {size.rows}" if size.ramp_steps else size.rows
    phrase = f"{_count(facts['steps'], 'step')} of {rows} x {data.seq_len} tokens"
    if (kind := data.sources[0].kind).is_preference:
        phrase = f"{_count(facts['steps'], 'step')} of {config.train.objective.upper()} on {rows} {_NOUNS[kind]}s"
    elif any(source.kind.has_labels for source in data.sources):
        phrase += f" (about {facts['examples_per_step']:,.1f} examples a step)"
    phrases = [phrase]
    for source, known in list(zip(data.sources, facts["sources"], strict=True))[:_MOST_NAMED_SOURCES]:
        name = f" in {source.name}" if len(data.sources) > 1 else ""
        cap = f" by step {known['capped_at_step']:,}" if "capped_at_step" in known else ""
        phrases.append(f"{known['epochs']:.3g} epochs of {_amount(source)}{name}{_fates(source)}{cap}")
    if len(data.sources) > _MOST_NAMED_SOURCES:
        phrases.append(_count(len(data.sources) - _MOST_NAMED_SOURCES, "more source"))
    if data.held_out:
        held_out = sum(source.tally.rows for source in data.held_out)
        sample = f", of which {data.held_out_rows:,} are evaluated" * (data.held_out_rows < held_out)
        phrases.append(f"{_count(held_out, 'row')} held out{_fates(*data.held_out)}{sample}")
    return ", ".join(phrases)


def data_notes(sources: Sequence[Source]) -> list[str]:
    """Sentences on what the sources have that is not trained."""
    left_out = [name for source in sources for name in source.left_out]
    unused = [name for source in sources for name in source.unused_columns]
    count = sum(source.left_out_count for source in {source.left_out: source for source in sources}.values())
    return notes_on(left_out, count, unused)


def notes_on(left_out: Sequence[str], count: int, unused_columns: Sequence[str]) -> list[str]:
    notes = [f"Left out as other splits or as metadata: {listed(left_out, count)}."] * bool(left_out)
    return notes + [f"Columns that are not used: {listed(unused_columns)}."] * bool(unused_columns)


def listed(names: Sequence[str], count: int = 0) -> str:
    names = list(dict.fromkeys(names))
    more = max(count, len(names)) - len(names[:MOST_LISTED])
    return ", ".join(name[:200] for name in names[:MOST_LISTED]) + f" and {more:,} more" * (more > 0)


def _facts(source: Source) -> dict[str, Any]:
    unused = {"left_out": list(source.left_out), "unused_columns": list(source.unused_columns)}
    return {"name": source.name, "format": source.kind.value, **dataclasses.asdict(source.tally), **unused}


def _amount(source: Source) -> str:
    tally = source.tally
    if source.kind.is_preference:
        return _count(tally.rows, _NOUNS[source.kind])
    noun = _NOUNS.get(source.kind, "example")
    return _count(tally.examples, noun) if source.kind.has_labels else _count(tally.tokens, "token")


def _fates(*sources: Source) -> str:
    counts = {words: sum(getattr(source.tally, fate) for source in sources) for fate, words in _FATES.items()}
    told = ", ".join(f"{count:,} {words}" for words, count in counts.items() if count)
    return f" ({told})" if told else ""


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
