"""A client of the REST API. It loads neither torch nor Ray."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack, cast

from everstep.api.answers import (
    Checkpoint,
    Cleaning,
    Disk,
    Event,
    Job,
    JobUsage,
    LogLine,
    NewToken,
    Node,
    NodeEvent,
    PlanReport,
    Rights,
    Secret,
    State,
    Step,
    Token,
    User,
    Worker,
)
from everstep.api.transport import DEFAULT_URL, OnProgress, Transport, UnreachableError, segment
from everstep.service.domain.job_state import JobState
from everstep.workers.contract.errors import InputError

__all__ = ["DEFAULT_URL", "Client", "Feed", "Json", "OnProgress", "UnreachableError"]

Json = dict[str, Any]
Spans = Sequence[tuple[int, int]]  # of batches, each with its first and its last

_PAGE, _MEASURED_PAGE = 1000, 50
_RESTART_SECONDS = 300


class Client:
    """A refused request raises InputError, with the service's own words."""

    def __init__(self, url: str | None = None, token: str | None = None, ca_file: str | None = None) -> None:
        """By default from EVERSTEP_URL, EVERSTEP_TOKEN and EVERSTEP_CA_FILE."""
        self._transport = Transport(url, token, ca_file)
        self._request = self._transport.request
        self.url = self._transport.url

    def submit(self, spec: Mapping[str, Any], idempotency_key: str | None = None) -> Job:
        """Its paths are the service's."""
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else {}
        job: Job = self._request("POST", "/v1/jobs", json=spec, headers=headers)
        return job

    def submit_file(
        self,
        path: str | os.PathLike[str],
        settings: Sequence[str] = (),
        on_progress: OnProgress | None = None,
        idempotency_key: str | None = None,
    ) -> Job:
        """Uploads the local files that the service cannot see. `settings` are as for `--set`."""
        from everstep.api.uploading import spec_for_service

        return self.submit(spec_for_service(self._transport, Path(path), settings, on_progress), idempotency_key)

    def sweep_specs(
        self,
        path: str | os.PathLike[str],
        sweeps: Sequence[str],
        settings: Sequence[str] = (),
        on_progress: OnProgress | None = None,
    ) -> list[Json]:
        """For `submit`: a spec for each combination of `sweeps`, such as "train.lr=1e-5,3e-5". All are checked."""
        from everstep.api.sweeps import settings_of_sweep
        from everstep.api.uploading import spec_for_service

        of_jobs = settings_of_sweep(Path(path), settings, sweeps)
        specs = [spec_for_service(self._transport, Path(path), its_own, on_progress) for its_own in of_jobs]
        for spec in specs:
            try:
                self._request("POST", "/v1/validate", json=spec)
            except InputError as error:
                raise InputError(f"{spec['name']}: {error}") from None
        return specs

    def plan(self, spec: Mapping[str, Any], **terms: str | float | None) -> PlanReport:
        """`terms` are the options of `everstep plan`, such as cluster="16x8:h100-80gb" and tokens="15T"."""
        given = {name: value for name, value in terms.items() if value is not None}
        report: PlanReport = self._request("POST", "/v1/plan", json=spec, params=given)
        return report

    def download(
        self,
        job_id: str,
        destination: str | os.PathLike[str],
        step: int | Literal["best"] | None = None,
        on_progress: OnProgress | None = None,
        *,
        dtype: str | None = None,
        average: Sequence[int | str] = (),
    ) -> int:
        """Writes a Hugging Face folder from a checkpoint, by default the newest, or from the mean of several.

        Gives the latest of their steps.
        """
        from everstep.api.downloading import download_model

        choice = {"step": step, "dtype": dtype, "average": ",".join(map(str, average)) if average else None}
        return download_model(self._transport, f"{_job_path(job_id)}/model", Path(destination), choice, on_progress)

    def job(self, job_id: str) -> Job:
        job: Job = self._request("GET", _job_path(job_id))
        return job

    def spec(self, job_id: str) -> Json:
        spec: Json = self._request("GET", f"{_job_path(job_id)}/spec")
        return spec

    def jobs(self, states: Sequence[State] = (), owner: str | None = None) -> list[Job]:
        """Newest first."""
        return list(Feed(self, "/v1/jobs", state=list(states), owner=owner).read())

    def wait(self, job_id: str, timeout_seconds: float | None = None) -> Job:
        """Until the job ends or is suspended. Raises TimeoutError."""
        job, began = self.job(job_id), time.monotonic()
        with self.patient(timeout_seconds):
            while JobState(job["state"]).is_active:
                if timeout_seconds is not None and time.monotonic() - began >= timeout_seconds:
                    raise TimeoutError(f"job {job_id} is still {job['state']} after {timeout_seconds:g} s.")
                time.sleep(0.5)
                job = self.job(job_id)
        return job

    def patient(self, seconds: float | None = None) -> contextlib.AbstractContextManager[None]:
        """Within it, reads outlast a restart of the service."""
        return self._transport.patient(_RESTART_SECONDS if seconds is None else seconds)

    def cancel(self, job_id: str) -> Job:
        return self._steer(job_id, "cancel")

    def suspend(self, job_id: str) -> Job:
        return self._steer(job_id, "suspend")

    def resume(self, job_id: str) -> Job:
        return self._steer(job_id, "resume")

    def resize(self, job_id: str, devices: int | str | Mapping[str, int | None]) -> Job:
        """`devices` is as resources.devices in the spec."""
        return self._steer(job_id, "resize", {"devices": devices})

    def update(
        self,
        job_id: str,
        settings: Mapping[str, Any],
        at_step: int | None = None,
        unskip: Spans = (),
        resume: bool = False,
    ) -> Job:
        """Such as {"train.lr": 1e-4}. Its paths are the service's. Like each act, it only asks; see `outcome`."""
        return self._steer(job_id, "update", {"set": settings, "at_step": at_step, "unskip": unskip, "resume": resume})

    def upload_settings(self, job_id: str, settings: Mapping[str, Any], on_progress: OnProgress | None = None) -> Json:
        """For `update`, with any local data that the service cannot see uploaded."""
        from everstep.api.uploading import settings_for_service
        from everstep.service.spec.schema import JobSpec

        spec = JobSpec.model_validate(self.spec(job_id))
        return settings_for_service(self._transport, spec, settings, Path.cwd(), on_progress)

    def rollback(self, job_id: str, to_step: int, skip: Spans = (), unskip: Spans = (), resume: bool = False) -> Job:
        return self._steer(job_id, "rollback", {"to_step": to_step, "skip": skip, "unskip": unskip, "resume": resume})

    def save_checkpoint(self, job_id: str) -> Job:
        return self._steer(job_id, "checkpoints")

    def profile(self, job_id: str, steps: int = 2) -> Job:
        return self._steer(job_id, "profiles", {"steps": steps})

    def outcome(self, asked: Job) -> Event:
        """Waits for the event that says what came of the operation which gave `asked`. It may be `refused`."""
        events = self.feed(asked["id"], "events", kind=["updated", "rolled_back", "saved", "profiled", "refused"])
        with self.patient():
            while not (own := [event for event in events.read() if event.get("act") == asked["acts"][-1]["id"]]):
                time.sleep(0.2)
        last: Event = own[-1]
        return last

    def download_profile(self, job_id: str, name: str, destination: str | os.PathLike[str]) -> None:
        try:
            fetching = self._transport.streaming("GET", f"{_job_path(job_id)}/profiles/{segment(name)}")
            with fetching as response, open(destination, "wb") as file:
                file.writelines(response.iter_bytes())
        except OSError as error:
            raise InputError(f"{destination} cannot be written: {error.strerror}. Choose another.") from None

    def checkpoints(self, job_id: str) -> list[Checkpoint]:
        """Oldest first."""
        return list(self.feed(job_id, "checkpoints").read())

    def pin(self, job_id: str, step: int, is_pinned: bool = True) -> Checkpoint:
        found: Checkpoint = self._request(
            "POST", f"{_job_path(job_id)}/checkpoints/{step}/{'pin' if is_pinned else 'unpin'}"
        )
        return found

    def steps(self, job_id: str) -> Iterator[Step]:
        return self.feed(job_id, "steps").read()

    def events(self, job_id: str, kinds: Sequence[str] = ()) -> Iterator[Event]:
        return self.feed(job_id, "events", kind=list(kinds)).read()

    def logs(self, job_id: str, rank: int | None = None) -> Iterator[LogLine]:
        return self.feed(job_id, "logs", rank=rank).read()

    def workers(self, job_id: str) -> list[Worker]:
        return list(self.feed(job_id, "workers").read())

    def nodes(self) -> list[Node]:
        return list(Feed(self, "/v1/nodes").read())

    def node_history(self, node_id: str) -> Iterator[NodeEvent]:
        """Newest first."""
        return Feed(self, f"{_node_path(node_id)}/history").read()

    def retest(self, node_id: str, device: str | None = None, timeout_seconds: float | None = None) -> list[NodeEvent]:
        """Tests what is quarantined on the node, and waits until each has passed or failed. Raises TimeoutError."""
        results: list[NodeEvent] = self._request("POST", f"{_node_path(node_id)}/retest", json={"device": device})[
            "items"
        ]
        asked, began = {result["id"] for result in results}, time.monotonic()
        with self.patient(timeout_seconds):
            while any(result["status"] == "pending" for result in results):
                if timeout_seconds is not None and time.monotonic() - began >= timeout_seconds:
                    raise TimeoutError(f"the retest of node {node_id} has not ended after {timeout_seconds:g} s.")
                time.sleep(0.5)
                own = (event for event in self.node_history(node_id) if event["id"] in asked)
                results = [*itertools.islice(own, len(asked))][::-1]
        return results

    def act(self, job_id: str, action: str, body: Json | None = None) -> Json:
        """`action` is a route under the job's, such as cancel or drill."""
        answer: Json = self._request("POST", f"{_job_path(job_id)}/{action}", json=body)
        return answer

    def act_on_node(self, node_id: str, action: str) -> Node:
        """`action` is cordon, drain or uncordon."""
        node: Node = self._request("POST", f"{_node_path(node_id)}/{action}")
        return node

    def disk(self) -> Disk:
        found: Disk = self._request("GET", "/v1/disk", timeout=None)
        return found

    def jobs_on_disk(self) -> list[JobUsage]:
        """Newest first."""
        return list(Feed(self, "/v1/disk/jobs", limit=_MEASURED_PAGE).read())

    def clean(
        self,
        *,
        dry_run: bool = False,
        log_days: float | None = None,
        export_days: float | None = None,
        cache_days: float | None = None,
    ) -> Cleaning:
        """Removes what no run needs. Logs, exports and cache entries go only if they are older than the days given."""
        order = {"dry_run": dry_run, "log_days": log_days, "export_days": export_days, "cache_days": cache_days}
        cleaning: Cleaning = self._request("POST", "/v1/disk/clean", json=order, timeout=None)
        return cleaning

    def delete(self, job_id: str, *, with_output: bool = False, dry_run: bool = False) -> Cleaning:
        choice = {"output": with_output, "dry_run": dry_run}
        cleaning: Cleaning = self._request("DELETE", _job_path(job_id), params=choice, timeout=None)
        return cleaning

    def create_token(self, user: str, **rights: Unpack[Rights]) -> NewToken:
        """Adds the user if need be, and sets the rights that are given."""
        token: NewToken = self._request("POST", "/v1/tokens", json={"user": user, **rights})
        return token

    def tokens(self) -> list[Token]:
        return list(Feed(self, "/v1/tokens").read())

    def revoke_token(self, token_id: str) -> Token:
        token: Token = self._request("DELETE", f"/v1/tokens/{segment(token_id)}")
        return token

    def users(self) -> list[User]:
        return list(Feed(self, "/v1/users").read())

    def change_user(self, name: str, **rights: Unpack[Rights]) -> User:
        user: User = self._request("PATCH", f"/v1/users/{segment(name)}", json=rights)
        return user

    def secrets(self) -> list[Secret]:
        return list(Feed(self, "/v1/secrets").read())

    def set_secret(self, name: str, value: str) -> None:
        self._request("PUT", f"/v1/secrets/{segment(name)}", json={"value": value})

    def remove_secret(self, name: str) -> None:
        self._request("DELETE", f"/v1/secrets/{segment(name)}")

    def feed(self, job_id: str, records: str, **filters: Any) -> "Feed":
        """`records` is steps, events, logs, workers or checkpoints."""
        return Feed(self, f"{_job_path(job_id)}/{records}", **filters)

    def page(self, path: str, cursor: str | None, **filters: Any) -> Json:
        given = {name: value for name, value in {"cursor": cursor, **filters}.items() if value is not None}
        page: Json = self._request("GET", path, params={"limit": _PAGE, **given})
        return page

    def _steer(self, job_id: str, action: str, body: Json | None = None) -> Job:
        return cast(Job, self.act(job_id, action, body))


class Feed:
    """Each `read` gives the items of a list that have come since the last."""

    def __init__(self, client: Client, path: str, **filters: Any) -> None:
        self._client = client
        self._path = path
        self._filters = filters
        self._cursor: str | None = None

    def read(self) -> Iterator[Any]:
        has_more = True
        while has_more:
            page = self._client.page(self._path, self._cursor, **self._filters)
            self._cursor, has_more = page["last"] or self._cursor, page["next"] is not None
            yield from page["items"]


def _job_path(job_id: str) -> str:
    return f"/v1/jobs/{segment(job_id)}"


def _node_path(node_id: str) -> str:
    return f"/v1/nodes/{segment(node_id)}"
