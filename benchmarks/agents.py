"""Real agents and trainers on one machine, with the caller in the controller's place. No Ray."""

import dataclasses
import importlib.util
import os
import sys
from unittest import mock

from everstep.service.recovery.sources import choose_source
from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.launch import Launch, Protection, RankAssignment
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.reports import TrainerError, TrainerExit

_SNAPSHOT_BYTES = 60 << 30
_EPOCH = 1


def first_device(on_cpu: bool) -> str:
    return "cpu:0" if on_cpu else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


class Job:
    """One agent for each rank. NCCL takes each for a host of its own, so that all may share one GPU."""

    def __init__(self, config: RunConfig, ranks: int = 1, compiles: bool = False) -> None:
        if "pynvml" not in sys.modules and not importlib.util.find_spec("pynvml"):
            sys.modules["pynvml"] = mock.MagicMock(**{"nvmlDeviceGetMemoryInfo.return_value.used": 0})
        from everstep.workers.agent.agent import Agent, AgentSettings

        settings = AgentSettings(config, "127.0.0.1", os.urandom(16).hex(), compiles=compiles)
        on_loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        self._agents = [
            Agent(dataclasses.replace(settings, environment=on_loopback | {"NCCL_HOSTID": f"host-{rank}"}))
            for rank in range(ranks)
        ]
        self._config, self._cursors, self._generation = config, [0] * ranks, 0
        self.peak_flops = self.peak_memory_bytes = 0
        for agent in self._agents:
            while not (report := agent.poll(_EPOCH, 0)).ready:
                assert not report.problem, report.problem

    def launch(self, layout: Layout, device: str, protection: Protection, resumes: bool = False) -> dict[int, int]:
        """From the newest snapshot if it `resumes`, or else from the initial weights. Gives each rank's pid."""
        held, pids = {}, {}
        for rank, agent in enumerate(self._agents):
            report, held[str(rank)] = agent.halt(_EPOCH, self._cursors[rank])
            self._cursors[rank] = report.cursor
        self._generation += 1
        source = choose_source(held, None, lambda _: True).state if resumes else None
        launch = Launch(self._config, self._generation, layout, held["0"].rendezvous, source, protection)
        for rank, agent in enumerate(self._agents[: layout.devices]):
            pids |= agent.launch(_EPOCH, launch, [RankAssignment(rank, device)], None, _SNAPSHOT_BYTES)
        return pids

    def wait_for(self, kind: type, count: int) -> list:
        found = []
        while len(found) < count:
            for rank, agent in enumerate(self._agents):
                report = agent.poll(_EPOCH, self._cursors[rank])
                self._cursors[rank] = report.cursor
                for usage in (progress.usage for progress in report.progress[:1]):
                    self.peak_flops, self.peak_memory_bytes = usage.peak_flops, usage.peak_memory_bytes
                found += [message for message in report.messages if isinstance(message, kind)]
                failures = [message for message in report.messages if isinstance(message, TrainerError | TrainerExit)]
                assert kind is TrainerExit or not failures, failures
        return found

    def close(self) -> None:
        for agent in self._agents:
            agent.close()
