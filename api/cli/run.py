"""`everstep run`: checks the job, then serves it alone."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from everstep.api.answers import Job
from everstep.api.cli.batch_display import progress_printer
from everstep.api.cli.time_limit import REQUEUE_STATUS, TimeLimit
from everstep.service.cluster.connection import embedded, joined
from everstep.service.cluster.machine import LOOPBACK, divide_machine
from everstep.service.planner.demand import Demand
from everstep.service.planner.hardware import Node
from everstep.service.planner.search import NoLayoutError, plan
from everstep.service.runs.demand import code_demand
from everstep.service.runs.forking import holding_parent
from everstep.service.runs.records import check_may_restart, history_of
from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.service.runs.waits import is_in_output, open_waits
from everstep.service.scheduler.restrictions import usable
from everstep.service.spec.milestones import about_milestone_job, milestone_spec
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.errors import InputError
from everstep.workers.data.parts import Tokenising
from everstep.workers.processes.stop_signals import StopSignals
from everstep.workers.storage.output import Output
from everstep.workers.storage.output_lock import check_not_in_use

if TYPE_CHECKING:
    from everstep.service.operations.jobs import Jobs
    from everstep.service.operations.kept_acts import Steered

_MOST_SHOWN_EVALUATIONS = 100


def run_job(
    spec: JobSpec,
    nodes: int | None,
    devices_per_node: int | None,
    ray_address: str | None,
    port: int,
    as_json: bool,
    limit: TimeLimit | None = None,
    restarts: bool = False,
) -> int:
    """Returns the exit status."""
    signals, asks_for_requeue = StopSignals(), False
    local_nodes = [] if ray_address else divide_machine(nodes, devices_per_node)
    if missing := [name for name in spec.secrets if not os.environ.get(name)]:
        which = missing[0] if missing[0].isidentifier() else "a variable"
        raise InputError(f"secrets names {which}, and `everstep run` takes secrets from its environment. Set it there.")
    check_not_in_use(Output(str(spec.output)))
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    aside = _place_aside(spec) if restarts and not is_requeued else None
    so_far = None if aside else _steered(spec)
    spec = so_far.spec if so_far else spec
    if spec.command and is_requeued:
        check_may_restart(spec, "Slurm has requeued the job.")
    if wait := next((wait for wait in open_waits(spec) if not is_in_output(wait)), None):
        raise InputError(
            f"{wait.field} waits for the job in {wait.output}, and only a service can wait. Run that job first, or "
            "submit both to a service."
        )
    as_new = spec.model_copy(update={"output": str(aside)}) if aside else spec  # so that a bad spec moves nothing
    checked = validate(as_new, local_nodes)
    demand = checked.demand
    if local_nodes:
        plan(demand, local_nodes)  # no more nodes will come, so what does not fit now never will
        if spec.milestone_job:
            with about_milestone_job():
                plan(code_demand(milestone_spec(spec)), local_nodes)
    if not spec.brings_code:
        print("Reading the data", file=sys.stderr)
        with holding_parent(spec):
            resolve(as_new, local_nodes, Tokenising(on_progress=progress_printer()))
    if aside:
        from everstep.service.disk.setting_aside import set_aside

        set_aside(spec, aside)
        print(f"The earlier run is now in {aside}.", file=sys.stderr)

    # Slow to import, and bad input should not wait for them.
    from everstep.api.cli.display import print_outcome, watch
    from everstep.api.cli.own_service import scratch_jobs, start_serving
    from everstep.api.client import Client
    from everstep.api.rest.server import bind
    from everstep.service.domain.home import ensure_token, where_token_is
    from everstep.service.domain.job_state import WrongStateError
    from everstep.service.domain.users import ADMIN
    from everstep.service.operations.kept_acts import KeepingStore, Steered
    from everstep.service.store.cluster_records import ClusterView

    with contextlib.ExitStack() as stack:
        if as_json:  # Ray prints its own news there
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        listener, token = stack.enter_context(bind(LOOPBACK, port)), ensure_token()
        jobs = scratch_jobs(stack, local_nodes, KeepingStore)
        if ray_address:
            node_list = stack.enter_context(joined(ray_address))
            jobs.store.cluster.publish(ClusterView(tuple(node_list.refresh(timeout_seconds=10))))
        for name in spec.secrets:
            jobs.vault.put(ADMIN.name, name, os.environ[name])
        job_id = (submitted := jobs.submit(spec)).id
        assert isinstance(jobs.store, KeepingStore)
        jobs.store.keep(submitted, so_far or Steered(spec, spec))
        if not ray_address:
            print(f"Starting {len(local_nodes)} Ray node{'s' * (len(local_nodes) > 1)}", file=sys.stderr)
            node_list = stack.enter_context(embedded(local_nodes, record=None))
        whole = node_list.refresh()
        jobs.store.cluster.publish(ClusterView(tuple(whole)))
        signals.be_patient()
        url = start_serving(stack, jobs, node_list, listener, token, is_embedded=not ray_address)
        print(f"Job {job_id} is at {url}/v1/jobs/{job_id}", file=sys.stderr)
        print(f"Its dashboard is at {url}/#/jobs/{job_id} (the token is in {where_token_is()})", file=sys.stderr)

        def is_stranded() -> bool:
            """An embedded cluster never gets back a node that died, or a device that was quarantined."""
            if ray_address or (left := usable(jobs.nodes, jobs.store.cluster.restrictions())) == whole:
                return False
            return not _fits(demand, left)

        def is_out_of_time(job: Job) -> bool:
            save_seconds = job["checkpoint"]["seconds"] if job["checkpoint"] else None
            parameters = checked.parameters / (job["devices"] or demand.min_devices)
            return limit is not None and limit.is_near(job["step_seconds"], save_seconds, parameters)

        def stop_if_need_be(job: Job) -> None:
            nonlocal asks_for_requeue
            asks_for_requeue = asks_for_requeue or is_out_of_time(job)
            if signals.received or asks_for_requeue or is_stranded():
                why = "its time limit is near" if asks_for_requeue else "a local node or device was lost"
                with contextlib.suppress(WrongStateError):
                    jobs.suspend(
                        job_id, why=f"`everstep run` stops, as {'it got a signal' if signals.received else why}."
                    )

        job = watch(Client(url, token), job_id, as_json, stop_if_need_be, signals.pause, shows_output=spec.brings_code)
        if job["state"] == "succeeded" and spec.milestone_job:
            _await_evaluations(jobs, signals, lambda: is_out_of_time(job))
        if job["state"] == "suspended" and is_stranded():
            print("error: a local node or device was lost, and the job cannot go on without it.", file=sys.stderr)
    print_outcome(job, as_json)
    return _exit_status(spec, job, signals.received, asks_for_requeue, restarts)


def _place_aside(spec: JobSpec) -> Path | None:
    from everstep.service.disk.setting_aside import place_aside

    return place_aside(spec)


def _steered(spec: JobSpec) -> "Steered | None":
    """None for an output that no act has been kept in, which spares bad input a slow import."""
    with contextlib.suppress(OSError):  # which validation explains
        if Output(str(spec.output)).journals.exists():
            from everstep.service.operations.kept_acts import steered

            if (so_far := steered(spec)).is_kept or so_far.acts:
                print("It goes on with the changes that were asked of it while it ran.", file=sys.stderr)
            return so_far
    return None


def _await_evaluations(jobs: "Jobs", signals: StopSignals, is_out_of_time: Callable[[], bool]) -> None:
    """Those that are cut short are made by the next run in that output."""
    print("Waiting for the evaluations of its milestones", file=sys.stderr)
    while not (signals.received or is_out_of_time()) and jobs.store.has_work():
        signals.pause(0.5)
    for job in reversed(jobs.store.jobs_page(None, _MOST_SHOWN_EVALUATIONS).items):
        if job.spec.evaluates:
            why = f" {job.status.reason}" if job.status.reason else ""
            print(f"{job.spec.name}: {job.status.state}, in {job.spec.output}.{why}", file=sys.stderr)


def _exit_status(spec: JobSpec, job: Job, signal: int | None, asks_for_requeue: bool, restarts: bool = False) -> int:
    if job["state"] != "suspended":
        return 0 if job["state"] == "succeeded" else 1
    if spec.command and not history_of(spec).may_restart(spec.resume_command):  # the job's reason says what to add
        return 128 + signal if signal else 1
    if asks_for_requeue and not (job["checkpoint"] or signal or spec.resume_command):
        print("error: --time-limit left no time for a step, and so would the next run's. Raise it.", file=sys.stderr)
        return 1
    print(f"Run the same command again{', without --restart,' * restarts} to resume.", file=sys.stderr)
    return 128 + signal if signal else REQUEUE_STATUS if asks_for_requeue else 1


def _fits(demand: Demand, nodes: Sequence[Node]) -> bool:
    try:
        plan(demand, nodes)
    except NoLayoutError:
        return False
    return True
