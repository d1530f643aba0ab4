"""Runs a Ray Train loop on the devices that the job was granted."""

import contextlib
import importlib
import inspect
import json
import numbers
import os
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.exceptions import RayActorError
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.queue import Queue

from everstep.workers.contract.config import CodeConfig
from everstep.workers.contract.launch import RankAssignment
from everstep.workers.contract.reports import TrainersReady, WorkerFailed, WorkerStarted
from everstep.workers.own_code.attachment import Attachment
from everstep.workers.own_code.ray_private import give_worker_a_gpu
from everstep.workers.own_code.workdir import local_workdir
from everstep.workers.processes.environment import JOB_VARIABLES, visible_devices
from everstep.workers.storage.output import Output

train: Any = ray.train  # its annotations are those of an older version
_OWN_RESTARTS = 2  # after which Everstep's policy decides
_SAVED_STEP = "step.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class _RankDevices:
    config: CodeConfig
    generation: int
    devices_by_node: dict[str, tuple[str, ...]]
    environment: dict[str, str]
    news: Queue


@dataclass(frozen=True)
class _Report:
    metrics: dict[str, Any]
    has_checkpoint: bool


def drive(config: CodeConfig, attachment: Attachment) -> None:
    launch, output = attachment.setup.launch, Output(config.output)
    ray.init(log_to_driver=True)
    environment = {name: os.environ[name] for name in [*json.loads(os.environ[JOB_VARIABLES]), "EVERSTEP_OUTPUT"]}
    news = Queue(actor_options={"num_cpus": 0})
    rank_devices = _RankDevices(config, launch.generation, dict(launch.devices_by_node), environment, news)
    nodes = [{"ray.io/node-id": node_id} for node_id, devices in launch.devices_by_node for _ in devices]
    trainer = TorchTrainer(
        _run_loop,
        train_loop_config={"name": config.ray_train},
        torch_config=_RankDevicesConfig(rank_devices, "nccl" if attachment.setup.assignment.on_gpu else "gloo"),
        # The job's reservations hold the devices, and a bundle cannot be empty.
        scaling_config=train.ScalingConfig(
            num_workers=len(nodes), resources_per_worker={"CPU": 0, "memory": 1}, label_selector=nodes
        ),
        run_config=train.RunConfig(
            name=output.ray_train.name,
            storage_path=config.output,
            failure_config=train.FailureConfig(_OWN_RESTARTS),
            callbacks=[_Reporter(news)],
        ),
    )
    relay = threading.Thread(target=_relay, args=[news, attachment, output], daemon=True)
    relay.start()
    try:
        trainer.fit()
    finally:
        with contextlib.suppress(ray.exceptions.RayError):
            news.put(None)
            relay.join()


def _relay(news: Queue, attachment: Attachment, output: Output) -> None:
    """Each report is a step. After a restart, they count on from the one whose checkpoint Ray Train resumes."""
    generation, saved = attachment.setup.launch.generation, output.ray_train / _SAVED_STEP
    step = saved_step = json.loads(saved.read_bytes())["step"] if saved.status() else 0
    since = time.monotonic()
    while (message := news.get()) is not None:
        if isinstance(message, _Report):
            step = attachment.progress.step = step + 1
            attachment.progress.tick()
            attachment.report_step(step, time.monotonic() - since, message.metrics)
            if message.has_checkpoint:
                saved.overwrite(json.dumps({"version": _FORMAT_VERSION, "step": (saved_step := step)}).encode())
        elif isinstance(message, WorkerStarted):
            attachment.link.send(message)
            if message.rank == 0:
                step = saved_step
                attachment.link.send(TrainersReady(generation, time.time()))
        else:
            attachment.link.send(WorkerFailed(generation, *message))
        since = time.monotonic()


class _Reporter(ray.train.UserCallback):
    def __init__(self, news: Queue) -> None:
        self._news = news

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        plain = {name: value for name, value in metrics[0].items() if isinstance(value, numbers.Real)}
        self._news.put(_Report(plain, checkpoint is not None))

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        def has_died(rank: int) -> bool:
            return isinstance(getattr(worker_exceptions[rank], "health_check_failure", None), RayActorError)

        rank = max(worker_exceptions, key=has_died)  # the others may only have lost it
        summary = "its process died" if has_died(rank) else str(worker_exceptions[rank]).strip().rpartition("\n")[2]
        self._news.put((rank, summary[:500], has_died(rank)))


class _RankDevicesConfig(TorchConfig):
    """Gives each worker its rank and device before it joins the process group."""

    def __init__(self, rank_devices: _RankDevices, backend: str) -> None:
        super().__init__(backend=backend)
        self.rank_devices = rank_devices

    @property
    def backend_cls(self) -> type:
        class Backend(super().backend_cls):  # type: ignore[misc]
            share_cuda_visible_devices = False

            def on_start(self, worker_group: Any, backend_config: _RankDevicesConfig) -> None:
                worker_group.execute(_take_rank, rank_devices=backend_config.rank_devices)
                super().on_start(worker_group, backend_config)

        return Backend


def _take_rank(rank_devices: _RankDevices) -> None:
    context, node_id = train.get_context(), ray.get_runtime_context().get_node_id()
    devices, index = rank_devices.devices_by_node[node_id], context.get_local_rank()
    assignment = RankAssignment(context.get_world_rank(), devices[index])
    os.environ.update(rank_devices.environment | visible_devices(assignment, devices))
    if assignment.on_gpu:
        give_worker_a_gpu(index)
    os.chdir(workdir := local_workdir(rank_devices.config))
    sys.path.insert(0, str(workdir))
    rank_devices.news.put(
        WorkerStarted(rank_devices.generation, assignment.rank, node_id, assignment.device, os.getpid())
    )


def _run_loop(config: dict[str, str]) -> None:
    module, _, function = config["name"].partition(":")
    loop = getattr(importlib.import_module(module), function)
    loop(*[{}] * bool(inspect.signature(loop).parameters))  # Ray Train's loops may take a config
