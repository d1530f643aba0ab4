"""A Ray cluster on this machine: a head with no devices, and real nodes beside it, all on loopback."""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from everstep.service.cluster.machine import LOOPBACK, unused_port
from everstep.service.planner.hardware import Node
from everstep.service.planner.labels import MACHINES
from everstep.workers.contract.errors import EverstepError
from everstep.workers.processes.environment import without_credentials
from everstep.workers.storage.files import create_file

HEAD_READY = "head-ready"
START_SECONDS = 180
_STOP_SECONDS = 30
_OBJECT_STORE_BYTES = 100 << 20  # only small messages pass through it
_PORTS_TO_CHOOSE_FREELY = ("min_worker_port", "max_worker_port", "node_manager_port", "dashboard_agent_listen_port")


class EmbeddedRay:
    """Call `start` or `adopt` before Ray is imported: it reads some of its settings only then."""

    def __init__(self, folder: Path, port: int, token: str, tied: bool) -> None:
        self.address = f"{LOOPBACK}:{port}"
        self.keepers: list[psutil.Process] = []  # the head's first
        self.environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray use loopback
            "RAY_memory_monitor_refresh_ms": "0",  # it would kill an agent for holding snapshots
            "RAY_worker_niceness": "0",  # at Ray's 15, any busy process would starve agents and trainers
            # Nothing reads these without Ray's dashboard, and on CPUs they take time from the trainers.
            "RAY_task_events_report_interval_ms": "0",
            "RAY_enable_metrics_collection": "false",
            "RAY_event_stats": "false",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        self._folder = folder
        self._port = port
        self._tied = tied
        self._children: list[subprocess.Popen[bytes]] = []

    @classmethod
    def start(cls, nodes: Sequence[Node], tied: bool) -> "EmbeddedRay":
        """A `tied` cluster ends with this process, however that ends."""
        # Ray keeps Unix sockets here, whose paths may not be long.
        folder = tempfile.mkdtemp(prefix="everstep-", dir=None if len(tempfile.gettempdir()) < 16 else "/tmp")
        cluster = cls(Path(folder), unused_port(LOOPBACK), secrets.token_hex(32), tied)
        cluster._start_head()
        for number, node in enumerate(nodes):
            # Ray gives a node a new id at each start, so its cordon, drain or quarantine goes by this name.
            cluster.add_node(dataclasses.replace(node, labels=((MACHINES[0], f"{_host_name()}-{number}"),)))
        return cluster

    @classmethod
    def adopt(cls, record: Path, nodes: Sequence[Node]) -> "EmbeddedRay | None":
        """The cluster that a crashed service left, if it is whole and of this shape. Otherwise it is ended."""
        if not record.exists():
            return None
        saved = json.loads(record.read_bytes())
        cluster = cls(Path(saved["folder"]), saved["port"], saved["token"], tied=False)
        for pid, created in saved["keepers"]:
            with contextlib.suppress(psutil.NoSuchProcess):
                if abs(psutil.Process(pid).create_time() - created) < 2 and _is_alive(psutil.Process(pid)):
                    cluster.keepers.append(psutil.Process(pid))
        if len(cluster.keepers) == len(saved["keepers"]) and saved["devices"] == [[*node.devices] for node in nodes]:
            return cluster
        cluster.stop()
        return None

    @staticmethod
    def has_passed_on(record: Path) -> bool:
        """True if another process has adopted the cluster, or started its own in its place."""
        return record.exists() and json.loads(record.read_bytes()).get("owner") != os.getpid()

    @property
    def has_head(self) -> bool:
        return _is_alive(self.keepers[0])

    def save(self, record: Path, nodes: Sequence[Node]) -> None:
        saved = {
            "version": 1,
            "owner": os.getpid(),
            "folder": str(self._folder),
            "port": self._port,
            "token": self.environment["RAY_AUTH_TOKEN"],
            "keepers": [(keeper.pid, keeper.create_time()) for keeper in self.keepers],
            "devices": [node.devices for node in nodes],
        }
        record.unlink(missing_ok=True)
        create_file(record, json.dumps(saved).encode(), mode=0o600)

    def add_node(self, node: Node) -> psutil.Process:
        """Returns its keeper, from which all of the node's processes descend."""
        gpus = node.devices if node.gpu_memory_bytes else ()
        options = {"num_cpus": node.device_count, "num_gpus": len(gpus), "memory": node.host_memory_bytes}
        joining = {"gcs_address": self.address, "labels": dict(node.labels), **options}
        return self._keep([], joining, {"CUDA_VISIBLE_DEVICES": ",".join(gpus)})

    def wait_for_head(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not (self._folder / HEAD_READY).exists():
            self.check_started(deadline)
            time.sleep(0.05)

    def check_started(self, deadline: float) -> None:
        if time.monotonic() > deadline or not all(map(_is_alive, self.keepers)):
            said = "nothing"
            if self._children:
                self._log.seek(0)
                said = self._log.read().decode(errors="replace")[-3000:]
            raise EverstepError(f"The embedded Ray cluster did not start. It said:\n{said}")

    def stop(self) -> None:
        # The head last: its keeper removes the folder that the others write to.
        for keepers in (self.keepers[1:], self.keepers[:1]):
            for keeper in keepers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    keeper.terminate()
            deadline = time.monotonic() + _STOP_SECONDS
            while any(map(_is_alive, keepers)) and time.monotonic() < deadline:
                time.sleep(0.01)
        for child in self._children:
            child.communicate(timeout=_STOP_SECONDS)

    def _start_head(self) -> None:
        # Without this file in its HOME, a Ray head asks cloud metadata addresses where it runs.
        (self._folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        options = {"gcs_server_port": self._port, "num_cpus": 0, "num_gpus": 0, "no_monitor": True}
        # With HOME moved, packages of `pip install --user` must still be found.
        environment = {"HOME": str(self._folder), "PYTHONUSERBASE": site.getuserbase()}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._keep(["--remove", str(self._folder)], {**options, "include_dashboard": False}, environment)

    def _keep(self, keeper_options: list[str], options: dict[str, Any], environment: dict[str, str]) -> psutil.Process:
        options |= dict.fromkeys(_PORTS_TO_CHOOSE_FREELY, 0)
        options |= {"node_ip_address": LOOPBACK, "temp_dir": str(self._folder), "include_log_monitor": False}
        options |= {"object_store_memory": _OBJECT_STORE_BYTES}
        python = [sys.executable, "-P", "-m"]
        command = [*python, "everstep.service.cluster.keeper", *(["--tied"] if self._tied else []), *keeper_options]
        command += ["--", *python, "everstep.service.cluster.local_node", json.dumps(options)]
        child = subprocess.Popen(
            command,
            env=without_credentials(os.environ) | self.environment | environment,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C must reach the service alone, which then saves the jobs
        )
        self._children.append(child)
        self.keepers.append(psutil.Process(child.pid))
        return self.keepers[-1]


def _host_name() -> str:
    """As the value of a Ray label may be."""
    return "-".join(re.findall("[A-Za-z0-9]+", socket.gethostname()[:50])) or "local"


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
