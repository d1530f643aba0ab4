"""Runs seeded schedules, or replays one and prints all that happened.

Usage: python -m tests.simulation [--seeds N] [--first SEED] [--seed SEED]
"""

import argparse
import collections
import multiprocessing
import sys
import time

from tests.simulation.invariants import ViolationError
from tests.simulation.schedules import draw, many_schedules, run_schedule

_SEEDS_A_FORK = 500
_SEEDS_SHOWN = 8  # for each invariant


def replay(seed):
    print(draw(seed)[0])
    try:
        world, violation = run_schedule(seed), None
    except ViolationError as error:
        world, violation = error.world, error
    for seconds, text in sorted(world.history, key=lambda line: line[0]):
        print(f"{seconds:8.3f}  {text}")
    print(violation or "Every invariant holds.")
    return violation is None


def broken_invariant(seed):
    try:
        run_schedule(seed)
    except Exception as error:
        return getattr(error, "invariant", repr(error))
    return None


def in_forks(seeds):
    """A schedule's greenlets are never all freed, so each batch has a process of its own."""
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        yield from zip(seeds, pool.imap(broken_invariant, seeds, _SEEDS_A_FORK), strict=True)


@many_schedules()
def explore(seeds):
    began, failures = time.monotonic(), collections.defaultdict(list)
    for count, (seed, invariant) in enumerate(in_forks(seeds), 1):
        if invariant:
            failures[invariant].append(seed)
            if len(failures[invariant]) <= _SEEDS_SHOWN:
                print(f"Seed {seed}: {invariant}")
        if count % 10_000 == 0 or count == len(seeds):
            seconds, failed = time.monotonic() - began, sum(map(len, failures.values()))
            print(f"{count:,} schedules in {seconds:.0f} s, {seconds / count * 1000:.1f} ms each: {failed} failed")
    return not failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    sys.exit(not (explore(seeds) if options.seed is None else replay(options.seed)))
