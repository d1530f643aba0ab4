"""Prometheus metrics, read from the store at each scrape, so that every service of a database gives the same.

Only active jobs, those that have stopped unasked, and the devices in use have series, which bounds the labels.
"""

import collections
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from everstep.service.domain.events import Cause
from everstep.service.domain.job_state import JobState
from everstep.service.operations.jobs import Jobs
from everstep.service.operations.nodes import DEVICE_STATES, NodeControls
from everstep.service.store.store import Job

_FAILURE_SECONDS = 86400  # for which a failed job keeps its series
_JOB_LABELS = ["job_id", "job_name"]
_JOB_GAUGES: dict[str, tuple[str, Callable[[Job], float | None]]] = {
    "step": ("The last step that the job made.", lambda job: job.status.step),
    "loss": ("The loss of the job's last step.", lambda job: job.status.loss),
    "grad_norm": ("The gradient norm of the job's last step, before clipping.", lambda job: job.status.grad_norm),
    "learning_rate": ("The learning rate of the job's last step.", lambda job: job.status.lr),
    "eval_loss": ("The held-out loss of the job's last evaluation.", lambda job: job.status.eval_loss),
    "trained_tokens": ("The tokens of all the run's steps so far.", lambda job: job.status.tokens_trained),
    "reference_answers": (
        "The answers that its latest reference pass has scored.",
        lambda job: job.status.reference_answers,
    ),
    "queue_wait_seconds": (
        "The time for which the job has been queued.",
        lambda job: time.time() - _queued_since(job) if job.status.state is JobState.QUEUED else None,
    ),
    "stopped_seconds": (
        "The time since the job stopped training with no user having asked for it.",
        lambda job: time.time() - job.stopped_at if job.stopped_at else None,
    ),
    "tokens_per_second": ("Tokens trained in a second, over recent steps.", lambda job: job.status.tokens_per_second),
    "mfu_ratio": ("The share of its devices' peak arithmetic that the model uses.", lambda job: job.status.mfu),
    "goodput_ratio": ("The share of the job's time that went into new steps.", lambda job: job.status.goodput),
    "devices": ("The devices that the job trains on.", lambda job: len(job.status.workers)),
    "peak_memory_bytes": ("The most that any of the job's devices has held.", lambda job: job.status.peak_memory_bytes),
    "checkpoint_age_seconds": (
        "The time for which the job has had devices since its last checkpoint.",
        lambda job: time.time() - since if job.has_controller and (since := _last_saved_at(job)) else None,
    ),
    "checkpoint_duration_seconds": (
        "How long the job's last checkpoint took to write.",
        lambda job: job.tally.checkpoint.seconds if job.tally.checkpoint else None,
    ),
}
_OF_TRAINING = ("tokens_per_second", "mfu_ratio", "peak_memory_bytes")
_DEVICE_GAUGES = {
    "utilisation": ("everstep_device_utilization_ratio", "The share of recent time in which the device was busy."),
    "temperature_celsius": ("everstep_device_temperature_celsius", "The temperature of a GPU that is in use."),
}


class JobMetrics(Collector):
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        active = self._jobs.store.active_jobs()
        yield from self._of_service()
        stopped = self._jobs.store.jobs_that_stopped_unasked(time.time() - _FAILURE_SECONDS)
        yield from _of_jobs(list({job.id: job for job in (*active, *stopped)}.values()))
        yield from _of_devices(active, {node.id: node.machine or node.address for node in self._jobs.nodes})

    def _of_service(self) -> Iterator[Metric]:
        counts, tally = self._jobs.store.count_by_state(), self._jobs.store.cluster.tally()
        jobs = GaugeMetricFamily("everstep_jobs", "Jobs, by state.", labels=["state"])
        for state in JobState:
            jobs.add_metric([state], counts.get(state, 0))
        yield jobs
        yield GaugeMetricFamily("everstep_queue_depth", "Jobs that wait to train.", counts.get(JobState.QUEUED, 0))
        standings = NodeControls(self._jobs).all()
        states = collections.Counter(node.state_of(device) for node in standings for device in node.node.devices)
        devices = GaugeMetricFamily("everstep_devices", "The cluster's devices, by state.", labels=["state"])
        for name in DEVICE_STATES:
            devices.add_metric([name], states[name])
        yield devices
        faults = CounterMetricFamily("everstep_faults", "Faults of all jobs, by cause.", labels=["cause"])
        for cause in Cause:
            faults.add_metric([cause], tally.faults.get(cause, 0))
        yield faults
        about = "The time from a fault until its job trains again."
        yield SummaryMetricFamily("everstep_recovery_seconds", about, tally.recoveries, tally.recovery_seconds)


def _last_saved_at(job: Job) -> float:
    return max(job.started_at or 0, job.tally.went_back_at, job.tally.checkpoint.time if job.tally.checkpoint else 0)


def _queued_since(job: Job) -> float:
    """A job that yields or is paused keeps its place in the queue, and so its `queued_at`."""
    return max(job.queued_at, job.tally.change.time)


def _of_jobs(jobs: Sequence[Job]) -> Iterator[Metric]:
    for name, (description, read) in _JOB_GAUGES.items():
        gauge = GaugeMetricFamily(f"everstep_job_{name}", description, labels=_JOB_LABELS)
        for job in (job for job in jobs if job.status.state.is_active or name not in _OF_TRAINING):
            if (value := read(job)) is not None:
                gauge.add_metric([job.id, job.plain_spec["name"]], value)
        yield gauge
    spikes = CounterMetricFamily(
        "everstep_job_spikes", "The job's spikes of the loss or the gradient norm.", labels=_JOB_LABELS
    )
    about = "Always 1. It has the job's owner and state."
    info = GaugeMetricFamily("everstep_job_info", about, labels=[*_JOB_LABELS, "owner", "state"])
    about = "The parts of a recent step, as a mean over the ranks."
    parts = GaugeMetricFamily("everstep_job_step_part_seconds", about, labels=[*_JOB_LABELS, "part"])
    faults = CounterMetricFamily("everstep_job_faults", "The job's faults, by cause.", labels=[*_JOB_LABELS, "cause"])
    about = "The time from a fault until the job trains again."
    recoveries = SummaryMetricFamily("everstep_job_recovery_seconds", about, labels=_JOB_LABELS)
    for job in jobs:
        labels = [job.id, job.plain_spec["name"]]
        spikes.add_metric(labels, job.tally.spikes)
        info.add_metric([*labels, job.owner, job.status.state], 1)
        for part, seconds in vars(job.status.step_parts).items() if job.status.step_parts else ():
            parts.add_metric([*labels, part], seconds)
        for cause, count in job.tally.faults.items():
            faults.add_metric([*labels, cause], count)
        recoveries.add_metric(labels, job.tally.recoveries, job.tally.recovery_seconds)
    yield from (info, parts, faults, recoveries, spikes)


def _of_devices(active: Sequence[Job], machines: Mapping[str, str]) -> Iterator[Metric]:
    # By place: just after a device has changed hands, two jobs may name it.
    workers = {(worker.node_id, worker.device): (job, worker) for job in active for worker in job.status.workers}
    for attribute, (name, description) in _DEVICE_GAUGES.items():
        gauge = GaugeMetricFamily(name, description, labels=["node_id", "device", "machine", *_JOB_LABELS])
        for place, (job, worker) in workers.items():
            if (value := getattr(worker, attribute)) is not None:
                gauge.add_metric([*place, machines.get(worker.node_id, ""), job.id, job.plain_spec["name"]], value)
        yield gauge
