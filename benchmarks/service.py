"""How the service answers under load. Usage: python -m benchmarks.service [PART ...]"""

import argparse
import collections
import contextlib
import json
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks import systems
from benchmarks.recovery import job_of
from benchmarks.systems import wait_for
from everstep.service.domain.events import Entry, EntryKind
from everstep.service.domain.job_state import DesiredState, JobState, JobStatus
from everstep.service.spec.loading import parse_spec
from everstep.service.store.database import open_database
from everstep.service.store.store import Store
from everstep.workers.contract.layout import Layout
from everstep.workers.storage.json_lines import read_lines
from tests.support.postgres import Postgres

# Jobs, and the steps of the last. The second is the least that fills every page that is asked for.
SIZES = {"1 job": (1, 10), "100 jobs": (100, 500), "10,000 jobs": (10_000, 1_000_000)}
ROUTES = [
    "/v1/jobs",
    "/v1/jobs?state=running",
    "/v1/jobs/{}/steps",
    "/v1/jobs/{}/events",
    "/v1/jobs/{}/chart",
    "/metrics",
]
TURNS = 40
CLIENTS = 50
STARTS = 5


def fill(url: str, folder: Path, jobs: int, steps: int) -> str:
    """Gives the id of the job that has the steps."""
    store, spec, rng = Store(open_database(url)), parse_spec(job_of(), folder), random.Random(0)
    ended = JobStatus(JobState.SUCCEEDED, step=steps, layout=Layout(dp=2), loss=2.5, step_seconds=1, elapsed_seconds=1)
    for number in range(jobs):
        job = store.add_job(spec.model_copy(update={"output": f"{folder}/{number}"}), None)
        store.update(job, ended, wish=DesiredState.RUN)
    for first in range(1, steps + 1, 5000):
        entries = []
        for step in range(first, min(first + 5000, steps + 1)):
            record = {name: rng.random() for name in ("time", "loss", "grad_norm", "lr", "seconds", "mfu")}
            record |= {"step": step, "batch": step, "tokens": 2048, "generation": 1, "peak_memory_bytes": 1 << 30}
            entries.append(Entry(0, EntryKind.STEP, record))
            if step % max(5, steps // 2000) == 0:
                entries.append(Entry(0, EntryKind.EVENT, {"kind": "checkpoint", "step": step, "message": "Saved."}))
        store.update(job, entries=entries)
    return job.id


class Benchmark:
    def __init__(self, scratch: Path, postgres: Postgres) -> None:
        self._scratch = scratch
        self._postgres = postgres

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def database(self, kind: str) -> str:
        return f"sqlite:///{self.folder()}/everstep.db" if kind == "SQLite" else self._postgres.new_database()

    def large_database(self) -> None:
        for kind in ("SQLite", "PostgreSQL"):
            urls = {name: self.database(kind) for name in SIZES}
            ids = {name: fill(urls[name], self.folder(), *size) for name, size in SIZES.items()}
            print(f"{kind}: the median answer in ms with {', '.join(SIZES)}; and the last against the others")
            with contextlib.ExitStack() as stack:
                cluster = stack.enter_context(systems.two_nodes())
                clients = {name: stack.enter_context(self._http(cluster, url)) for name, url in urls.items()}
                for route in ROUTES:
                    seconds = collections.defaultdict(list)
                    for name in list(SIZES) * TURNS:
                        began = time.perf_counter()
                        clients[name].get(route.format(ids[name])).raise_for_status()
                        seconds[name].append(time.perf_counter() - began)
                    *others, large = medians = [statistics.median(times) for times in seconds.values()]
                    figures = [*(f"{1000 * one:6.1f}" for one in medians), *(f"{large / one:5.1f}x" for one in others)]
                    print(f"  {route:<26}", *figures)

    def crowd(self) -> None:
        for kind in ("SQLite", "PostgreSQL"):
            with systems.two_nodes() as cluster, self._http(cluster, self.database(kind)) as http:
                folder, together = self.folder(), threading.Barrier(CLIENTS)

                def submit(number: int, folder: Path = folder, together: threading.Barrier = together) -> tuple:
                    with httpx.Client(
                        base_url=http.base_url, headers=http.headers, timeout=120, trust_env=False
                    ) as own:
                        together.wait()
                        answer = own.post("/v1/jobs", json=job_of() | {"output": f"{folder}/{number}"})
                        return answer.status_code, answer.elapsed.total_seconds()

                with ThreadPoolExecutor(CLIENTS) as pool:
                    statuses, seconds = zip(*pool.map(submit, range(CLIENTS)), strict=True)
                stored = len(http.get("/v1/jobs").json()["items"])
                print(
                    f"{CLIENTS} clients at once on {kind}: {dict(collections.Counter(statuses))}, {stored} jobs stored;"
                )
                print(f"  the median answer took {statistics.median(seconds):.1f} s, and the last {max(seconds):.1f} s")

    def first_step(self) -> None:
        """Each is timed from the start of the user's command, on a Ray cluster that is up and idle."""
        ours, theirs = [], []
        with systems.two_nodes() as cluster, systems.service(self.folder(), cluster, self.database("SQLite")) as client:
            for _ in range(STARTS):
                folder = self.folder()
                (folder / "job.json").write_text(json.dumps(job_of() | {"output": "run", "resources": {"devices": 2}}))
                systems.record(peers := self.folder(), job_of())
                with systems.submitting(folder, client):
                    ours.append(_seconds_to_first_step(folder / "run/steps.jsonl"))
                client.wait(client.cancel(client.jobs()[0]["id"])["id"])
                wait_for(lambda: not any(node["holders"] for node in client.nodes()))
                with systems.running(
                    peers, ["benchmarks.peer_loop", peers, 1000, cluster.address, 2], cluster.environment
                ):
                    theirs.append(_seconds_to_first_step(peers / "steps.jsonl"))
                wait_for(lambda: not systems.ray_actors(cluster))
        ours, theirs = statistics.median(ours), statistics.median(theirs)
        print(f"Until the first step ends: Everstep {ours:.1f} s, Ray Train {theirs:.1f} s, ratio {ours / theirs:.2f}")

    @contextlib.contextmanager
    def _http(self, cluster, database: str) -> Iterator[httpx.Client]:
        with systems.service(self.folder(), cluster, database) as client:
            headers = {"Authorization": f"Bearer {systems.TOKEN}"}
            with httpx.Client(base_url=client.url, headers=headers, trust_env=False) as http:
                yield http


def _seconds_to_first_step(steps: Path) -> float:
    began = time.time()
    return wait_for(lambda: list(read_lines(steps)))[0]["time"] - began


def main() -> None:
    parts = ["large_database", "crowd", "first_step"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="*", choices=[*parts, []])
    with (
        tempfile.TemporaryDirectory(prefix="everstep-benchmark-") as scratch,
        contextlib.closing(Postgres()) as postgres,
    ):
        for part in parser.parse_args().part or parts:
            getattr(Benchmark(Path(scratch), postgres), part)()


if __name__ == "__main__":
    main()
