"""The agent of one job on one node. It outlives the trainers, and so do the snapshots that it holds."""

import contextlib
import os
import signal as signals
import socket
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from everstep.workers.agent.checkpoint_writer import CheckpointWriter
from everstep.workers.agent.code_process import CodeProcess
from everstep.workers.agent.fork import Fork
from everstep.workers.agent.gpu_watch import GpuWatch
from everstep.workers.agent.gpus import used_memory_bytes, wait_for_memory
from everstep.workers.agent.link_tests import measure_links
from everstep.workers.agent.logins import with_own_logins
from everstep.workers.agent.logs import Redactor
from everstep.workers.agent.node_setup import prepare_node
from everstep.workers.agent.outbox import Outbox
from everstep.workers.agent.probes import Probes
from everstep.workers.agent.slot_desk import SlotDesk
from everstep.workers.agent.standbys import Standbys
from everstep.workers.agent.trainer_process import TrainerProcess
from everstep.workers.contract.config import AnyConfig, CodeConfig, RunConfig
from everstep.workers.contract.errors import EverstepError
from everstep.workers.contract.launch import Launch, Login, NodeProtection, RankAssignment
from everstep.workers.contract.link import Drill, InMemory, ProfileOrder, RunChange, Signal
from everstep.workers.contract.probes import AllReduce, AllReduceSpeed, Failure
from everstep.workers.contract.reports import (
    PROTOCOL,
    AgentReport,
    CheckpointFailure,
    ErrorKind,
    Inventory,
    Message,
    TrainerError,
)
from everstep.workers.contract.snapshots import Address, CheckpointId, Retention, ShardId, SnapshotId, SnapshotSource
from everstep.workers.contract.standby import StandbyOrder
from everstep.workers.data.batches import prepare_data
from everstep.workers.processes import linux
from everstep.workers.processes.environment import code_environment, engine_environment
from everstep.workers.processes.warm_parent import WarmParent
from everstep.workers.state.frozen import FrozenStore
from everstep.workers.state.slots import SlotPool
from everstep.workers.state.transfer import TransferClient, TransferServer
from everstep.workers.storage.generations import SupersededError
from everstep.workers.storage.hub_access import token_of, using_token
from everstep.workers.storage.store_errors import is_outage

_EXIT_DEADLINE_SECONDS = 60  # a process that is stuck in a driver survives SIGKILL
_STACK_DEADLINE_SECONDS = 1
_WARM_UP_ATTEMPTS = 2
_OUTAGE_SECONDS = 2
_STANDBY_SLACK_BYTES = 2 << 30  # nothing limits what NCCL takes in a standby
_STANDBY_PATIENCE_SECONDS = 10


@dataclass(frozen=True)
class AgentSettings:
    config: AnyConfig
    host: str
    secret: str
    environment: dict[str, str] = field(default_factory=dict)
    lease_seconds: float = 60
    trainer_module: str = "everstep.workers.trainer.forked"
    node_id: str = ""
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    ray_address: str = ""
    compiles: bool = False
    withheld_logins: tuple[Login, ...] = ()


class Agent:
    """Each call names the controller's epoch, and is refused once a later controller has called."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._outbox = Outbox()
        self._redactor = Redactor(settings.secrets.values())
        self._pool = SlotPool(budget_bytes=0, has_replicas=isinstance(settings.config, RunConfig))
        self._frozen = FrozenStore()
        self._standbys = Standbys(self._outbox.wake)
        self._writer = CheckpointWriter(settings.config, self._pool, self._outbox, settings.node_id)
        self._gpus = GpuWatch(settings.node_id, self._outbox.put)
        self._transfers = TransferServer(settings.host, settings.secret, self._pool)
        self._parent = self._start_parent()
        self._trainers: list[TrainerProcess] = []
        self._probes: Probes | None = None
        self._desk: SlotDesk | None = None
        self._rendezvous: socket.socket | None = None
        self._idle_gpu_bytes: dict[str, int] = {}
        self._prepared = False
        self._problem: str | None = None
        self._failed_warm_ups = 0
        self._epoch = 0
        self._heard_at = time.monotonic()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._prepare, name="prepare", daemon=True).start()
        threading.Thread(target=self._keep_watch, name="lease", daemon=True).start()

    def poll(self, epoch: int, cursor: int) -> AgentReport:
        """Answers at once on a fault, and otherwise within a second."""
        self._admit(epoch)
        cursor, messages = self._outbox.take(cursor)
        return self._report(cursor, messages)

    def launch(
        self, epoch: int, launch: Launch, assignments: Sequence[RankAssignment], protection: NodeProtection
    ) -> dict[int, int]:
        """Makes each rank's trainer of a standby, or forks it, and gives their pids. Follows a `halt`."""
        with self._lock:
            self._admit(epoch)
            resumed = launch.source.snapshot if isinstance(launch.source, SnapshotSource) else None
            keep = tuple(filter(None, (resumed, launch.last_copied, launch.last_verified, launch.fallback)))
            self._pool.retain(Retention(SnapshotId(launch.generation, 0), keep))
            secret, devices = self._settings.secret, tuple(assignment.device for assignment in assignments)
            ranks, frozen = [assignment.rank for assignment in assignments], {}
            if isinstance(launch.config, RunConfig):
                frozen = self._frozen.assign(launch.config, launch.layout, ranks, protection.frozen_bytes)
            self._pool.budget_bytes = protection.budget_bytes - self._frozen.size_bytes
            self._gpus.watch(devices)
            self._idle_gpu_bytes = used_memory_bytes(devices)
            local_shards = {slot.shard: slot.shared.path for slot in self._pool.retained()}
            client = TransferClient(protection.peer, secret) if protection.peer else None
            self._desk = SlotDesk(self._pool, self._writer, self._outbox, client, ranks, protection.replicated_ranks)
            process_class = CodeProcess if isinstance(launch.config, CodeConfig) else TrainerProcess
            standbys = self._standbys.take(devices, launch.prepared)
            for assignment in assignments:
                listener = self._rendezvous if assignment.rank == 0 and not launch.prepared else None
                fork = standbys.get(assignment.device) or Fork(self._parent, assignment.device, devices, listener)
                trainer = process_class(fork, launch, assignment, self._outbox, self._redactor)
                trainer.begin(InMemory(secret, local_shards, frozen.get(assignment.rank)), self._desk.serve)
                if listener and assignment.device in standbys:
                    fork.pass_on(listener)
                self._trainers = [*self._trainers, trainer]
            return {trainer.assignment.rank: trainer.child.pid for trainer in self._trainers}

    def stand_by(self, epoch: int, order: StandbyOrder | None) -> None:
        with self._lock:
            self._admit(epoch)
            self._standbys.follow(order)
            self._keep_standbys()

    def open_standby_rendezvous(self, epoch: int) -> Address:
        with self._lock:
            self._admit(epoch)
            return self._standbys.open_rendezvous(self._settings.host)

    def signal(self, epoch: int, signal: Signal | ProfileOrder) -> None:
        self._admit(epoch)
        for trainer in self._trainers:
            trainer.tell(signal)

    def offer(self, epoch: int, change: RunChange) -> None:
        """Hands the change to the trainers once this node has its data. They train on meanwhile."""
        self._admit(epoch)
        threading.Thread(target=self._prepare_change, args=[change], name="change", daemon=True).start()

    def stacks(self, epoch: int) -> dict[int, str]:
        self._admit(epoch)
        trainers = self._trainers
        for trainer in trainers:
            trainer.request_stack()
        deadline = time.monotonic() + _STACK_DEADLINE_SECONDS
        while time.monotonic() < deadline and not all("<module>" in trainer.stack() for trainer in trainers):
            time.sleep(0.01)
        return {trainer.assignment.rank: trainer.stack() for trainer in trainers}

    def halt(self, epoch: int, cursor: int) -> tuple[AgentReport, Inventory]:
        """Ends the generation. The report has everything that its trainers said."""
        with self._lock:
            self._admit(epoch)
            self._end_trainers()
            self._gpus.flush()  # so that an Xid comes with the crash that it caused
            self._rendezvous = socket.create_server((self._settings.host, 0), backlog=socket.SOMAXCONN)
            rendezvous = Address(self._settings.host, self._rendezvous.getsockname()[1])
            slots = self._pool.retained()
            own, copies = (tuple(slot.shard for slot in slots if slot.is_copy is wanted) for wanted in (False, True))
            free_bytes = linux.available_memory_bytes() + self._pool.size_bytes + self._frozen.size_bytes
            inventory = Inventory(own, copies, self._transfers.address, rendezvous, free_bytes, self._standbys.test())
            return self._report(*self._outbox.peek(cursor)), inventory

    def save(self, epoch: int, checkpoint: CheckpointId, shards: Sequence[ShardId]) -> None:
        """Writes shards that this node holds, its own or a peer's, as its part of a checkpoint."""
        self._admit(epoch)
        for shard in shards:
            if slot := self._pool.lease(shard):
                self._writer.enqueue(checkpoint, shard.rank, slot, [shard.rank for shard in shards])
            else:
                self._outbox.put(CheckpointFailure(checkpoint, "the snapshot is no longer in memory", shard.snapshot))

    def measure_links(self, epoch: int, peers: Mapping[str, Address]) -> dict[str, float]:
        self._admit(epoch)
        return measure_links(peers, self._settings.secret)

    def open_rendezvous(self, epoch: int) -> Address:
        self._admit(epoch)
        return self._new_probes().open_rendezvous()

    def all_reduce(
        self, epoch: int, all_reduce: AllReduce, assignments: Sequence[RankAssignment]
    ) -> dict[str, AllReduceSpeed | Failure]:
        """Tests the path that the job's collectives take, which TCP may not. Follows a `halt`."""
        self._admit(epoch)
        return (self._probes or self._new_probes()).all_reduce(all_reduce, assignments)

    def end_probes(self, epoch: int) -> None:
        with self._lock:
            self._admit(epoch)
            self._end_probes()

    def drill(self, kind: Drill, pid: int) -> bool:
        """From the service, behind the controller's back. False if that trainer has ended."""
        trainer = next((trainer for trainer in self._trainers if trainer.child.pid == pid), None)
        if trainer and kind is Drill.NODE_LOSS:
            # After the answer. Its trainers and snapshots go with it; other jobs on the node are spared.
            threading.Timer(0.2, os.kill, [os.getpid(), signals.SIGKILL]).start()
        elif trainer:
            trainer.drill(kind)
        return trainer is not None

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._end_trainers()
            self._standbys.close()
            self._parent.close()
            self._gpus.close()

    def _admit(self, epoch: int) -> None:
        if epoch < self._epoch:
            raise SupersededError
        self._epoch, self._heard_at = epoch, time.monotonic()

    def _report(self, cursor: int, messages: tuple[Message, ...]) -> AgentReport:
        progress = tuple(
            trainer.progress(self._gpus.loads.get(trainer.assignment.device)) for trainer in self._trainers
        )
        is_ready = self._prepared and self._parent.ready
        problem = next(filter(None, [self._problem, *(trainer.node_problem for trainer in self._trainers)]), None)
        problem = problem and self._redactor.text(problem)
        standbys = self._standbys.status()
        standbys = replace(standbys, problem=standbys.problem and self._redactor.text(standbys.problem))
        return AgentReport(cursor, messages, progress, is_ready, problem, self._transfers.address, PROTOCOL, standbys)

    def _keep_standbys(self) -> None:
        if self._parent.ready and isinstance(config := self._settings.config, RunConfig):
            with contextlib.suppress(OSError):  # such as no memory to fork, which is no fault of the job
                self._standbys.keep_up(self._parent, config)

    def _wait_for_memory(self, deadline: float) -> None:
        """Standbys share the GPUs. If they might be what holds the memory, they go before the agent gives up."""
        if standby_bytes := self._standbys.memory_bytes:
            most = {gpu: used + standby_bytes + _STANDBY_SLACK_BYTES for gpu, used in self._idle_gpu_bytes.items()}
            with contextlib.suppress(TimeoutError):
                return wait_for_memory(most, time.monotonic() + _STANDBY_PATIENCE_SECONDS)
            self._standbys.close()
        return wait_for_memory(self._idle_gpu_bytes, deadline)

    def _new_probes(self) -> Probes:
        self._probes = Probes(self._settings.host, self._parent)
        return self._probes

    def _end_probes(self) -> None:
        probes, self._probes = self._probes, None
        if probes:
            probes.end_probes()
            self._wait_for_memory(time.monotonic() + _EXIT_DEADLINE_SECONDS)

    def _end_trainers(self) -> None:
        self._end_probes()  # of a controller that was lost during its tests
        trainers, self._trainers = self._trainers, []
        for trainer in trainers:
            trainer.kill()
        deadline = time.monotonic() + _EXIT_DEADLINE_SECONDS
        for trainer in trainers:
            if not trainer.wait(deadline - time.monotonic()):
                raise TimeoutError(f"the trainer on {trainer.assignment.device} does not end, even by SIGKILL")
        if trainers:
            self._wait_for_memory(deadline)
        for finished in (self._desk, self._rendezvous):
            if finished:
                finished.close()
        self._desk = self._rendezvous = None

    def _start_parent(self) -> WarmParent:
        settings = self._settings
        of_job = with_own_logins(settings.environment | settings.secrets, settings.withheld_logins)
        if isinstance(settings.config, CodeConfig):
            environment = code_environment(of_job, settings.ray_address if settings.config.ray_train else None)
            return WarmParent("everstep.workers.own_code.launcher", environment, self._outbox.wake)
        environment = engine_environment(of_job, settings.config, settings.compiles)
        return WarmParent(settings.trainer_module, environment, self._outbox.wake)

    def _replace_parent(self) -> None:
        self._failed_warm_ups = self._failed_warm_ups + 1 if self._parent.import_error else 0
        if self._failed_warm_ups < _WARM_UP_ATTEMPTS:
            self._parent = self._start_parent()
        else:
            self._problem = f"the trainer cannot be imported: {self._parent.import_error}"

    def _prepare(self) -> None:
        settings = self._settings
        while not (self._prepared or self._problem or self._closed.is_set()):
            try:
                with using_token(token_of(settings.environment | settings.secrets, settings.withheld_logins)):
                    prepare_node(settings.config)
                self._prepared = True
            except Exception as error:
                if is_outage(error):
                    self._closed.wait(_OUTAGE_SECONDS)
                else:
                    self._problem = str(error) if isinstance(error, EverstepError) else traceback.format_exc()
        self._outbox.wake()

    def _prepare_change(self, change: RunChange) -> None:
        settings = self._settings
        assert isinstance(settings.config, RunConfig)
        try:
            if change.config.data.sources != settings.config.data.sources:
                with using_token(token_of(settings.environment | settings.secrets, settings.withheld_logins)):
                    prepare_data(change.config)
                self._settings = replace(settings, config=change.config)
        except Exception:  # the job then stops for the change, and the node's next agent says what is wrong
            change = replace(change, first_step=0)
        for trainer in (trainer for trainer in self._trainers if trainer.launch.generation == change.generation):
            trainer.send(change)

    def _keep_watch(self) -> None:
        while not self._closed.wait(0.5):
            with self._lock:
                if self._parent.ended and not (self._closed.is_set() or self._problem):
                    self._replace_parent()
                if self._trainers and time.monotonic() - self._heard_at > self._settings.lease_seconds:
                    self._give_up_lease()
                self._keep_standbys()

    def _give_up_lease(self) -> None:
        """Without a controller, steps would be made that nobody logs or commits."""
        last = self._trainers[0].progress()
        self._end_trainers()
        self._standbys.close()
        summary = f"its agent heard nothing from the controller for {self._settings.lease_seconds:g} s"
        self._outbox.put(
            TrainerError(last.generation, last.rank, time.time(), last.step, ErrorKind.COMMUNICATION, summary)
        )


class AgentActor(Agent):
    """With a process to itself, it takes SIGTERM as notice for its node, as each of its trainers does."""

    def __init__(self, settings: AgentSettings) -> None:
        linux.raise_open_files_limit()
        super().__init__(settings)
        signals.signal(signals.SIGTERM, self._pass_on)

    def _pass_on(self, *_: object) -> None:
        for trainer in self._trainers:
            trainer.give_notice()
