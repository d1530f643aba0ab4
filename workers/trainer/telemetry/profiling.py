"""Records a few steps when a user asks, as a trace that Perfetto opens."""

import gzip
import shutil
import tempfile

import torch

from everstep.workers.contract.launch import Launch
from everstep.workers.contract.link import ProfileOrder
from everstep.workers.contract.reports import Phase, Profiled
from everstep.workers.parallel.mesh import Mesh
from everstep.workers.storage.output import Output
from everstep.workers.trainer.agent_link import Link


class Profiler:
    def __init__(self, launch: Launch, mesh: Mesh, link: Link) -> None:
        self._launch, self._mesh, self._link = launch, mesh, link
        self._recording: tuple[ProfileOrder, torch.profiler.profile] | None = None

    def before_step(self) -> None:
        if self._recording is None and (order := self._link.take_profile_order()):
            self._mesh.progress.enter(Phase.PROFILING)
            self._recording = order, torch.profiler.profile(schedule=lambda _: torch.profiler.ProfilerAction.RECORD)
            self._recording[1].start()

    def after_step(self, is_final: bool) -> None:
        if self._recording is None:
            return
        order, profile = self._recording
        if profile.step_num + 1 < order.steps and not is_final:
            profile.step()
            return
        self._mesh.progress.enter(Phase.PROFILING)
        profile.stop()
        self._recording = None
        try:
            self._save(profile, order.name)
        except OSError as error:  # the training matters more
            print(f"The profile cannot be written: {error}")
        self._link.send(Profiled(self._launch.generation, self._mesh.rank, order.name))

    def _save(self, profile: torch.profiler.profile, name: str) -> None:
        folder = Output(self._launch.config.output).profiles / name
        folder.make_folder(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            profile.export_chrome_trace(f"{scratch}/trace.json")
            with open(f"{scratch}/trace.json", "rb") as trace, gzip.open(f"{scratch}/trace.gz", "wb", 1) as packed:
                shutil.copyfileobj(trace, packed)
            with open(f"{scratch}/trace.gz", "rb") as packed_file:
                (folder / f"rank-{self._mesh.rank:05d}.json.gz").overwrite(packed_file.read())
