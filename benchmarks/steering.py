"""What an update, a milestone and a rollback cost a job that trains. Usage: python -m benchmarks.steering"""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import systems
from benchmarks.recovery import job_of, step_seconds
from benchmarks.systems import Training, wait_for

TURNS = 3
MILESTONE_STEPS = 25


def outcome(training: Training, kind: str, body: dict) -> tuple[dict, float]:
    """Returns the operation's event, and the seconds until it came."""
    began, act = time.time(), training.act(kind, body)["acts"][-1]["id"]
    (event,) = wait_for(lambda: [event for event in training.events() if event.get("act") == act])
    assert event["kind"] != "refused", event["message"]
    return event, event["time"] - began


def last_lines(training: Training, step: int, since: float = 0) -> list[dict]:
    wait_for(lambda: (lines := training.lines()) and lines[-1]["step"] >= step and lines[-1]["time"] > since)
    return training.lines()


def lost_between(lines: list[dict], first: int, last: int) -> float:
    """In steps: the time from the end of `first` to that of `last`, beyond that of usual steps."""
    ends, usual = {line["step"]: line["time"] for line in lines}, statistics.median(step_seconds(lines))
    return (ends[last] - ends[first]) / usual - (last - first)


def report(name: str, lost: list[float], more: str = "") -> None:
    print(f"  {name:<10} loses {statistics.median(lost):.2f} steps (each: {[round(one, 2) for one in lost]}){more}")


def updates(training: Training) -> None:
    ahead = (10_000 * turn for turn in range(1, 9))
    changes = {"rate": lambda: {"train.lr": next(ahead) * 1e-8}, "length": lambda: {"train.steps": 10**5 + next(ahead)}}
    changes["skips"] = lambda: {"data.skip": [[first := 5000 + len(training.lines()), first]]}
    for name, settings in changes.items():
        lost, waits = [], []
        for _ in range(TURNS):
            asked_at = training.lines()[-1]["step"]
            event, seconds = outcome(training, "update", {"set": settings()})
            lost.append(lost_between(last_lines(training, event["at_step"] + 1), asked_at, event["at_step"] + 1))
            waits.append(seconds)
        report(name, lost, f", and is answered after {statistics.median(waits):.1f} s")


def milestones(training: Training) -> int:
    after = outcome(training, "update", {"set": {"checkpoint.keep_every_steps": MILESTONE_STEPS}})[0]["at_step"]
    steps = [(after // MILESTONE_STEPS + turn) * MILESTONE_STEPS for turn in range(1, TURNS + 1)]
    lines = last_lines(training, steps[-1] + 2)
    report("milestone", [lost_between(lines, step - 1, step + 2) for step in steps], ", with its replay")
    print(f"  All of that took {lines[-1]['generation']} generation")
    return steps[-1]


def rollbacks(training: Training, to_step: int) -> None:
    lost = []
    for _ in range(TURNS):
        lines = last_lines(training, to_step + 4, outcome(training, "rollback", {"to_step": to_step})[0]["time"])
        first = next(at for at, line in enumerate(lines) if line["generation"] == lines[-1]["generation"])
        lost.append((lines[first]["time"] - lines[first - 1]["time"]) / statistics.median(step_seconds(lines)) - 1)
    report("rollback", lost)


def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="everstep-benchmark-") as folder,
        systems.everstep(Path(folder), job_of()) as training,
    ):
        print(f"A step takes {statistics.median(step_seconds(last_lines(training, 12))):.2f} s")
        updates(training)
        rollbacks(training, milestones(training))


if __name__ == "__main__":
    main()
