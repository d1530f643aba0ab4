"""Joins the ranks' traces of a profile into one."""

import gzip
import json
from collections.abc import Iterator

from everstep.service.access.users import User
from everstep.service.jobs import Jobs
from everstep.service.refusals import NotFoundError
from everstep.workers.storage.place import Place


def open_profile(jobs: Jobs, job_id: str, name: str, caller: User) -> Iterator[bytes]:
    job = jobs.get_own(job_id, caller, "profile")
    files = sorted((jobs.output_of(job, caller).profiles / name).glob("rank-*.json.gz"), key=str)
    if not files:
        raise NotFoundError(f"job {job.id} has no profile {name}. Its log says why, if one could not be written.")
    return _joined(files)


def _joined(files: list[Place]) -> Iterator[bytes]:
    """In the Chrome trace format. Each of a rank's processes and devices gets a track that names the rank."""
    tracks, separator, first_base = dict[tuple[int, object], int](), b"", None
    yield b'{"traceEvents": ['
    for file in files:
        rank, trace = (
            int(file.name.removeprefix("rank-").partition(".")[0]),
            json.loads(gzip.decompress(file.read_bytes())),
        )
        base = trace.get("baseTimeNanoseconds", 0)
        first_base = base if first_base is None else first_base
        for event in trace["traceEvents"]:
            event["pid"] = tracks.setdefault((rank, event.get("pid")), len(tracks) + 1)
            event["ts"] = event.get("ts", 0) + (base - first_base) / 1000
            if event.get("name") == "process_name":
                event["args"]["name"] = f"rank {rank}"
            if "id" in event:  # of an arrow
                event["id"] += rank << 32
        yield separator + json.dumps(trace["traceEvents"]).encode()[1:-1]
        separator = b","
    yield b"]}"
