"""Takes the measurements of `everstep doctor` on one node. It judges nothing."""

import importlib.metadata
import platform
import shutil
import socket
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from everstep.workers.agent.gpu_watch import check_gpus
from everstep.workers.agent.gpus import Gpu, visible_gpus
from everstep.workers.agent.probe_process import ProbeProcess
from everstep.workers.contract.errors import EverstepError
from everstep.workers.contract.gpu_reports import GpuReport
from everstep.workers.contract.launch import RankAssignment
from everstep.workers.contract.probes import (
    AllReduce,
    AllReduceSpeed,
    DeviceSpeed,
    Failure,
    ProbeOrder,
    StorageMeasures,
    Versions,
)
from everstep.workers.contract.snapshots import Address
from everstep.workers.processes.environment import trainer_environment
from everstep.workers.processes.warm_parent import WarmParent
from everstep.workers.storage import probe as storage

_SHARED_MEMORY = Path("/dev/shm")
_NVML_SECONDS = 15


@dataclass(frozen=True)
class NodeFacts:
    versions: Versions
    shm_size_bytes: int
    shm_free_bytes: int
    gpus: tuple[Gpu, ...]


def installed_versions() -> Versions:
    return Versions(
        _version_of("everstep"), platform.python_version(), _version_of("torch"), _version_of("transformers")
    )


class Examiner:
    def __init__(self, host: str, probe_module: str = "everstep.workers.trainer.probe") -> None:
        self._host = host
        self._warmed_up = threading.Event()
        self._parent = WarmParent(probe_module, trainer_environment({}), self._warmed_up.set)
        self._rendezvous: socket.socket | None = None
        self._probes: list[ProbeProcess] = []
        self._gpu_reports: list[GpuReport] | TimeoutError = []

    def ping(self) -> None:
        """Answered while other calls are under way."""

    def facts(self) -> NodeFacts:
        size_bytes, _, free_bytes = shutil.disk_usage(_SHARED_MEMORY) if _SHARED_MEMORY.is_dir() else (0, 0, 0)
        return NodeFacts(installed_versions(), size_bytes, free_bytes, tuple(visible_gpus()))

    def unseen_marks(self, folder: Path, names: Sequence[str], patience_seconds: float) -> list[str]:
        return storage.unseen_marks(folder, names, patience_seconds)

    def measure_storage(self, folder: Path, name: str) -> StorageMeasures:
        return storage.measure_storage(folder, name)

    def gpu_reports(self) -> list[GpuReport]:
        """Of the last `measure_devices`."""
        if isinstance(self._gpu_reports, TimeoutError):
            raise self._gpu_reports
        return self._gpu_reports

    def wait_for_torch(self) -> None:
        self._warmed_up.wait()
        if not self._parent.ready:
            raise EverstepError(f"the trainer cannot be imported: {self._parent.import_error}")

    def measure_devices(self, devices: tuple[str, ...], timeout_seconds: float) -> dict[str, DeviceSpeed | Failure]:
        """All at once, as in training, and each in a process of its own."""
        orders = [ProbeOrder(RankAssignment(0, device), (device,)) for device in devices]
        results: dict[str, DeviceSpeed | Failure] = {}
        try:
            self._gpu_reports = check_gpus(
                devices, _NVML_SECONDS, lambda: results.update(self._probe(orders, timeout_seconds))
            )
        except TimeoutError as error:
            if not results:
                raise
            self._gpu_reports = error
        finally:
            self.end_probes()
        return results

    def open_rendezvous(self) -> Address:
        """For the next all-reduce, whose rank 0 is on this node."""
        self._rendezvous = socket.create_server((self._host, 0), backlog=socket.SOMAXCONN)
        return Address(self._host, self._rendezvous.getsockname()[1])

    def all_reduce(
        self, all_reduce: AllReduce, assignments: Sequence[RankAssignment]
    ) -> dict[str, AllReduceSpeed | Failure]:
        devices = tuple(assignment.device for assignment in assignments)
        return self._probe(
            [ProbeOrder(assignment, devices, all_reduce) for assignment in assignments], all_reduce.timeout_seconds
        )

    def end_probes(self) -> None:
        """Follows each all-reduce, once all nodes have answered: a rank that ended sooner could fail the others."""
        probes, self._probes = self._probes, []
        for probe in probes:
            probe.kill()
        for probe in probes:
            probe.close()
        if self._rendezvous:
            self._rendezvous.close()
        self._rendezvous = None

    def close(self) -> None:
        self._parent.close()  # its children die with it

    def _probe(self, orders: Sequence[ProbeOrder], timeout_seconds: float) -> dict[str, Any]:
        for order in orders:
            listener = self._rendezvous if order.all_reduce and order.assignment.rank == 0 else None
            self._probes.append(ProbeProcess(self._parent, order, listener))
        return {probe.order.assignment.device: probe.result(timeout_seconds) for probe in self._probes}


def _version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "none"
