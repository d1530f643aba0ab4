"""Shows jobs in a terminal, or in a log file."""

import contextlib
import datetime
import heapq
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn, TransferSpeedColumn
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

from everstep.api.answers import Event, Job, LogLine
from everstep.api.client import Client, OnProgress
from everstep.service.domain.job_state import JobState
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.layout import Layout
from everstep.workers.processes.terminal import escape_standard_streams, escaped, unescaped

JOB_COLUMNS = ("id", "name", "state", "step", "loss", "eval loss", "owner", "priority", "layout")
_PLAIN_PROGRESS_SECONDS = 10
_EVENT_STYLES = {
    **dict.fromkeys(("fault", "failed", "quarantined"), "bold red"),
    **dict.fromkeys(("recovered", "succeeded"), "bold green"),
    **dict.fromkeys(
        ("checkpoint_damaged", "checkpoint_failed", "node_unfit", "unprotected", "tracker_failed"),
        "yellow",
    ),
    **dict.fromkeys(("drill", "no_scores", "notice", "refused", "skipped", "spike", "waiting", "yielding"), "yellow"),
}


class _Console(Console):
    """The one writer whose escape sequences reach the terminal. Those in the text that it is given do not."""

    def __init__(self, to_stderr: bool = False, width: int | None = None) -> None:
        super().__init__(file=unescaped(sys.stderr if to_stderr else sys.stdout), highlight=False, width=width)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else Segment(escaped(segment.text), segment.style)


@contextlib.contextmanager
def _drawing(bars: Progress) -> Iterator[None]:
    with bars:
        escape_standard_streams()  # rich has replaced them with its own, which obey escape sequences
        yield


def watch(
    client: Client,
    job_id: str,
    to_stderr: bool,
    each_turn: Callable[[Job], None] = lambda _: None,
    pause: Callable[[float], object] = time.sleep,
    shows_output: bool = False,
) -> Job:
    """A progress bar and a line for each event, until the job is no longer active. `shows_output` adds its ranks'."""
    console = _Console(to_stderr)
    figures = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    bar = Progress(BarColumn(20), figures, console=console, auto_refresh=False, disable=not console.is_terminal)
    task, events = bar.add_task("", total=None), client.feed(job_id, "events")
    printed_at, printed, log = 0.0, "", client.feed(job_id, "logs")
    with _drawing(bar) if console.is_terminal else contextlib.nullcontext():
        while True:
            job = client.job(job_id)
            news = [(event["time"], _event_line(event)) for event in events.read()]
            output = _output_lines(log.read()) if shows_output else ()
            for _, text in heapq.merge(output, news, key=lambda one: one[0]):
                console.print(text, soft_wrap=True)
            line, is_active = progress_line(job), JobState(job["state"]).is_active
            bar.update(task, description=line, completed=job["step"], total=job["total_steps"], refresh=True)
            is_due = not is_active or time.monotonic() - printed_at >= _PLAIN_PROGRESS_SECONDS
            if not console.is_terminal and is_due and line != printed and (job["step"] or job["reason"]):
                console.print(line, markup=False, soft_wrap=True)
                printed_at, printed = time.monotonic(), line
            if not is_active:
                return job
            pause(_seconds_until_news(job))
            each_turn(job)


def _seconds_until_news(job: Job) -> float:
    """On CPUs, asking takes time from the trainers."""
    if job["state"] != "running":
        return 0.3
    step_seconds: float = job["step_seconds"] or 0
    return min(3, max(1, 2 * step_seconds))


def progress_line(job: Mapping[str, Any]) -> str:
    parts = [f"step {_steps(job)}"]
    if job["loss"] is not None:
        parts.append(f"loss {job['loss']:.4f}")
    if job["tokens_per_second"]:
        parts.append(f"{job['tokens_per_second']:,.0f} tokens/s")
    if job.get("seconds_left") is not None:
        parts.append(f"{datetime.timedelta(seconds=round(job['seconds_left']))} left")
    if job["layout"]:
        parts.append(_layout(job))
    if job["state"] != "running":
        parts.append(f"{job['state']}: {job['reason']}" if job["state"] == "queued" and job["reason"] else job["state"])
    return "  ".join(parts)


def print_outcome(job: Job, as_json: bool) -> None:
    if as_json:
        print(json.dumps(job))
    if job["state"] == "failed":
        print(f"error: {job['reason']}", file=sys.stderr)


def print_job(job: Mapping[str, Any], as_json: bool) -> None:
    """It also takes the summary of an output, which has only some of a job's fields."""
    if as_json:
        print(json.dumps(job))
        return
    fields = {
        "job": f"{job['id']} ({job['name']})" if "id" in job else job["name"],
        "owner": job.get("owner"),
        "state": job["state"],
        "reason": job["reason"],
        "progress": progress_line({**job, "state": "running"}),
        "eval loss": shown_loss(job.get("eval_loss")),
        "best": job.get("best_step") and f"step {job['best_step']}, with eval loss {job['best_eval_loss']:.4f}",
        "holds": job["state"] == "queued" and job["held_devices"] and f"{job['held_devices']} device(s), kept warm",
        "generation": job["generation"],
        "goodput": job.get("goodput") and f"{job['goodput']:.1%}",
        "output": job["output"],
    }
    for name, value in fields.items():
        if value:
            print(f"{name:<11}{value}".replace("\n", "\n" + " " * 11))  # so that no line of it passes for a field


def job_row(job: Job) -> Sequence[object]:
    losses = shown_loss(job["loss"]), shown_loss(job.get("eval_loss"))
    return job["id"], job["name"], job["state"], _steps(job), *losses, job["owner"], job["priority"], _layout(job)


def shown_loss(loss: float | None) -> str:
    return "" if loss is None else f"{loss:.4f}"


@contextlib.contextmanager
def showing_transfers() -> Iterator[OnProgress]:
    """On standard error: a bar for each task or, in a log file, a line now and then."""
    console, tasks, printed_at = _Console(to_stderr=True), dict[str, TaskID](), time.monotonic()
    bars = Progress(
        TextColumn("{task.description}"), BarColumn(20), DownloadColumn(), TransferSpeedColumn(), console=console
    )

    def show(deed: str, done_bytes: int, total_bytes: int) -> None:
        nonlocal printed_at
        if console.is_terminal:
            if not tasks:
                drawn.enter_context(_drawing(bars))
            tasks[deed] = tasks[deed] if deed in tasks else bars.add_task(deed, total=total_bytes)
            bars.update(tasks[deed], completed=done_bytes)
        elif done_bytes == total_bytes or time.monotonic() - printed_at >= _PLAIN_PROGRESS_SECONDS:
            print(f"{deed}: {done_bytes:,} of {total_bytes:,} bytes", file=sys.stderr)
            printed_at = time.monotonic()

    with contextlib.ExitStack() as drawn:
        yield show


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(header.upper() for header in headers), box=None, pad_edge=False, show_header=bool(headers))
    for row in rows:
        table.add_row(*(Text("" if cell is None else escaped(str(cell))) for cell in row))
    _Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def clock(unix_seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(unix_seconds))


def _output_lines(lines: Iterable[LogLine]) -> Iterator[tuple[float, Text]]:
    """Rank 0's as it printed them. The log's lines of no rank repeat the events, but for its notices."""
    for line in lines:
        if line["rank"] is not None or line["text"].startswith("[everstep]"):
            yield line["time"], Text(f"[rank {line['rank']}] " * bool(line["rank"]) + line["text"])


def _event_line(event: Event) -> Text:
    kind = f"{event['kind']} ({event['cause']})" if "cause" in event else event["kind"]
    style = _EVENT_STYLES.get(event["kind"], "cyan")
    return Text.assemble((clock(event["time"]), "dim"), "  ", (f"{kind:<14}", style), " ", event["message"])


def _steps(job: Mapping[str, Any]) -> str:
    return f"{job['step']}/{job['total_steps'] or '?'}"


def _layout(job: Mapping[str, Any]) -> str:
    return str(from_plain(Layout, job["layout"])) if job["layout"] else ""
