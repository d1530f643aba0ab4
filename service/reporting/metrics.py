"""Prometheus metrics, read from the store at each scrape."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from everstep.service.job_state import JobState
from everstep.service.store.store import Store

# By the attribute of JobStatus. Only active jobs have them, which bounds the labels.
_JOB_GAUGES = {
    "step": ("everstep_job_step", "The last step that the job made."),
    "loss": ("everstep_job_loss", "The loss of the job's last step."),
    "tokens_per_second": ("everstep_job_tokens_per_second", "Tokens trained in a second, over recent steps."),
    "goodput": ("everstep_job_goodput_ratio", "The share of the job's time that went into new steps."),
}


class JobMetrics(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        counts = self._store.count_by_state()
        jobs = GaugeMetricFamily("everstep_jobs", "Jobs, by state.", labels=["state"])
        for state in JobState:
            jobs.add_metric([state], counts.get(state, 0))
        yield jobs
        active = self._store.active_jobs()
        for attribute, (name, description) in _JOB_GAUGES.items():
            gauge = GaugeMetricFamily(name, description, labels=["job_id", "job_name"])
            for job in active:
                if (value := getattr(job.status, attribute)) is not None:
                    gauge.add_metric([job.id, job.spec.name], value)
            yield gauge
