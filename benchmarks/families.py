"""Probes every causal family of the installed transformers. Usage: python -m benchmarks.families [--write] [FAMILY ...]

Each is described at its config class's default size. With --write, the table replaces that in docs/families.md.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import time
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from everstep.workers.contract.architecture import OWN_ATTENTION, UNTRIED, Architecture, Technique
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.layout import Layout
from everstep.workers.models.describe import describe
from everstep.workers.probe.shrink import shrunken_settings
from everstep.workers.probe.support import find_support
from everstep.workers.state.sharding import computed_piece

PAGE = Path(__file__).parents[1] / "docs/families.md"
COLUMNS = (Technique.ZERO3, Technique.TP, Technique.PP, Technique.CP, Technique.EP)
MOST_HELD = 0.6  # of the blocks' weights, by a rank of TP 2


def refusals_of(shape: Architecture) -> dict[Technique, str | None]:
    found = {technique: shape.support.refusal_of(technique) for technique in Technique}
    if UNTRIED in (found[Technique.TP] or ""):
        return dict.fromkeys(Technique, found[Technique.TP])
    in_blocks = [parameter for parameter in shape.weights if parameter.layer is not None]
    held = sum(computed_piece(one, Layout(tp=2), 0).size for one in in_blocks) / sum(one.size for one in in_blocks)
    if not found[Technique.TP] and (held > MOST_HELD or shape.tp_divisor % 2):
        found[Technique.TP] = (
            f"it runs, but a rank of TP 2 holds {held:.0%}" if held > MOST_HELD else "its heads are odd"
        )
    return found


def row_of(family: str) -> tuple[str, dict[Technique, bool], str]:
    began = time.monotonic()
    try:
        settings = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
        support = find_support(shrunken_settings(settings, None), None)
        shape = from_plain(Architecture, describe(settings, None, True, support)["architecture"])
    except Exception as error:
        return (
            family,
            {},
            "Not at its default config: " + " ".join(str(error).removeprefix("model.from: ").split())[:110],
        )
    refusals, by_reason = refusals_of(shape), {}
    for technique, reason in refusals.items():
        if reason and (technique is not Technique.EP or shape.idle_parameters):
            by_reason.setdefault(reason.partition(" (")[0].partition(". Override")[0], []).append(technique)
    notes = [f"{', '.join(techniques)}: {reason}." for reason, techniques in by_reason.items()]
    if shape.support.attention != OWN_ATTENTION and not shape.support.packs:
        notes.append("Packed sequences run as padded rows.")
    print(f"{family} ({time.monotonic() - began:.1f} s)", *notes, flush=True)
    return family, {technique: not reason for technique, reason in refusals.items()}, " ".join(notes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with concurrent.futures.ProcessPoolExecutor(
        len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")
    ) as pool:
        rows = list(pool.map(row_of, options.families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    totals = [str(sum(passed.get(technique, False) for _, passed, _ in rows)) for technique in COLUMNS]
    lines = [
        ["`model_type`", *COLUMNS, "why not"],
        ["---"] * (len(COLUMNS) + 2),
        [f"**all {len(rows)} of transformers {transformers.__version__}**", *totals, ""],
        *(
            [f"`{family}`", *("yes" if passed.get(one) else "" for one in COLUMNS), notes.replace("|", "/")]
            for family, passed, notes in rows
        ),
    ]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    print(
        *(f"{family}: {notes}" for family, passed, notes in rows if not passed),
        dict(zip(COLUMNS, totals, strict=True)),
        sep="\n",
    )
    if options.write:
        PAGE.write_text(PAGE.read_text().partition("| `model_type`")[0] + table)


if __name__ == "__main__":
    main()
