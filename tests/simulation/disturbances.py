"""The faults and the users' operations that a schedule draws from. Each picks its victim when it comes."""

import dataclasses
import math
import signal

from everstep.service.domain.events import Cause
from everstep.service.domain.job_state import DesiredState, Operation, OperationKind
from everstep.service.scheduler.restrictions import Bar, Restriction
from everstep.workers.contract.gpu_reports import GpuReport, GpuSignal
from everstep.workers.contract.reports import ErrorKind, Phase
from everstep.workers.state.checkpoint_files import CheckpointFiles
from tests.simulation.service import SILENCE_SECONDS
from tests.simulation.trainers import Defect

FAULTS, OPERATIONS = [], []
BAD_DEVICES, LOOKALIKES = [], []  # these recur for many generations, so a schedule has at most one
LONGEST_SECONDS = 40  # after which any disturbance is over
_RECURRENCES = 8


def fault(action):
    FAULTS.append(action)
    return action


def operation(action):
    OPERATIONS.append(action)
    return action


def bad_devices(action):
    BAD_DEVICES.append(action)
    return action


def lookalike(action):
    LOOKALIKES.append(action)
    return action


def _any_rank(world, job, *causes, is_unhealthy=False):
    """Returns a running rank, its agent and its device, and lets the controller blame them for those causes."""
    rank = world.chance.choice(sorted(job.trainers.places))
    agent, device = job.trainers.places[rank]
    world.note(f"    it strikes rank {rank}, on {device} of {agent.machine.id}")
    world.invariants.allow_blame(agent.machine.id, device, *causes)
    if is_unhealthy:
        world.invariants.unhealthy.add((agent.machine.id, device))
    return rank, agent, device


def _any_machine(world, job, *causes):
    alive = [machine for machine in world.machines.values() if not machine.is_dead]
    machine = world.chance.choice([one for one in alive if one.id in job.agents] or alive)
    world.note(f"    it strikes {machine.id}")
    world.invariants.allow_blame(machine.id, None, *causes)
    return machine


def _has_stepped(job):
    """Before a first step is known, a hang gets 30 minutes, which would only make the schedule slow."""
    return job.trainers and job.trainers.step > job.trainers.launch.resume_step


def _until(world, *seconds):
    return world.clock.now + world.chance.choice(seconds) * world.chance.uniform(0.5, 1)


# Ranks


@fault
def kill_rank(world, job):
    if job.trainers:
        job.trainers.crash(_any_rank(world, job, Cause.CRASH)[0], signal.SIGKILL)


@fault
def hang_rank(world, job):
    if _has_stepped(job):
        job.interruptions += 1
        rank, agent, device = _any_rank(world, job, Cause.HANG)
        job.trainers.hang([rank], is_stopped=(is_stopped := world.chance.random() < 0.5))
        if not is_stopped:
            world.invariants.unhealthy.add((agent.machine.id, device))


@fault
def run_out_of_memory(world, job):
    if job.trainers:
        rank = _any_rank(world, job, Cause.OUT_OF_MEMORY)[0]
        if world.chance.random() < 0.5:
            job.trainers.crash(rank, signal.SIGKILL, out_of_memory=True)
        else:
            job.trainers.raise_on(rank, ErrorKind.OUT_OF_MEMORY)


@fault
def raise_exception(world, job):
    if job.trainers:
        job.trainers.raise_on(_any_rank(world, job, Cause.USER_ERROR)[0], ErrorKind.EXCEPTION)


@fault
def flip_bit(world, job):
    if _has_stepped(job):
        job.trainers.raise_on(_any_rank(world, job, Cause.CORRUPTION, is_unhealthy=True)[0], ErrorKind.CORRUPTION)


@fault
def compute_nan_once(world, job):
    if _has_stepped(job):
        rank = _any_rank(world, job, Cause.NON_FINITE, is_unhealthy=True)[0]
        job.trainers.raise_on_all(ErrorKind.PASSING_NON_FINITE, suspects=(rank,))


@fault
def poison_batch(world, job):
    job.bad_batches.add(job.status.step + world.chance.randint(2, 5))


# Devices


def _give_defect(world, job, defect, cause):
    if job.trainers:
        _, agent, device = _any_rank(world, job, cause, is_unhealthy=defect is not Defect.SLOW)
        agent.machine.defects[device] = defect
        world.clock.after(LONGEST_SECONDS, agent.machine.defects.pop, device, None)


@fault
def segfault_again_and_again(world, job):
    _give_defect(world, job, Defect.SEGFAULTS, Cause.CRASH)


@fault
def miscalculate(world, job):
    _give_defect(world, job, Defect.MISCALCULATES, Cause.CORRUPTION)


@fault
def fail_known_answer_test(world, job):
    _give_defect(world, job, Defect.FAILS_ITS_TEST, Cause.DEVICE)
    kill_rank(world, job)


@fault
def slow_device_down(world, job):
    _give_defect(world, job, Defect.SLOW, Cause.STRAGGLER)


@fault
def report_xid(world, job):
    """Xid 79 condemns the GPU. Xid 31 is the program's own."""
    if job.trainers:
        is_hardware = world.chance.random() < 0.7
        causes = (Cause.CRASH, Cause.DEVICE) if is_hardware else (Cause.CRASH,)
        rank, agent, device = _any_rank(world, job, *causes, is_unhealthy=is_hardware)
        report = GpuReport(agent.machine.id, device, world.clock.now, GpuSignal.XID, 79 if is_hardware else 31)
        agent.later(world.chance.choice((0, 0.01)), agent.say, report)
        job.trainers.crash(rank, signal.SIGKILL)


# Devices that keep failing, and what looks like them


def segfault(job, rank):
    job.trainers.crash(rank, signal.SIGSEGV)


def hang(job, rank, is_stopped=False):
    job.interruptions += 1
    job.trainers.hang([rank], is_stopped)


def kill_or_stop(job, rank):
    hang(job, rank, is_stopped=True) if job.trainers.number % 2 else job.trainers.crash(rank, signal.SIGKILL)


def recur(world, job, harm, choose_rank, times=math.inf, step=1):
    """Harms a rank after `step`, and after each later one. `choose_rank` gets each device's rank, and may give None."""
    trainers = job.trainers
    if trainers and trainers.phase is Phase.COMPUTING and trainers.step >= max(step, trainers.launch.resume_step + 1):
        devices = {rank: (agent.machine.id, device) for rank, (agent, device) in sorted(trainers.places.items())}
        if (rank := choose_rank({device: rank for rank, device in devices.items()})) is not None:
            world.note(f"* {harm.__name__} on rank {rank}, which is {devices[rank]}")
            world.invariants.allow_blame(*devices[rank], Cause.CRASH, Cause.HANG)
            harm(job, rank)
            times, step = times - 1, trainers.step + 1
    if times:
        world.clock.after(world.setup.step_seconds / 2, recur, world, job, harm, choose_rank, times, step)


def break_devices(world, job, count, harm):
    """The first devices that it finds training fail in turn, until each has been quarantined and repaired."""
    broken, failing = [], world.invariants.failing

    def next_in_turn(ranks):
        if not broken:
            broken.extend(world.chance.sample(list(ranks), min(count, len(ranks))))
            failing.update(broken)
            world.invariants.unhealthy.update(broken)
        if device := next((device for device in broken if device in ranks and device in failing), None):
            broken.append(broken.pop(broken.index(device)))
        return ranks.get(device)

    recur(world, job, harm, next_in_turn)


@bad_devices
def hang_again_and_again(world, job):
    break_devices(world, job, 1, hang)


@bad_devices
def break_two_devices(world, job):
    break_devices(world, job, 2, world.chance.choice((segfault, hang)))


@lookalike
def bug_follows_rank(world, job):
    end = world.chance.choice((min, max))
    recur(world, job, world.chance.choice((segfault, segfault, hang)), lambda ranks: end(ranks.values()), _RECURRENCES)


@lookalike
def bug_wanders(world, job):
    harm = world.chance.choice((segfault, segfault, hang))
    recur(world, job, harm, lambda ranks: world.chance.choice([*ranks.values()]), _RECURRENCES)


@lookalike
def signal_one_device_again_and_again(world, job):
    recur(world, job, kill_or_stop, lambda ranks: ranks[min(ranks)], _RECURRENCES)


# Nodes


@fault
def lose_node(world, job):
    _power_off(world, _any_machine(world, job, Cause.NODE_LOST))


def _power_off(world, machine):
    world.invariants.allow_blame(machine.id, None, Cause.NETWORK)  # a link test may find it before its silence does
    machine.is_frozen, machine.thaw = True, lambda: None
    world.clock.at(_until(world, 0, 2, 15), world.remove_node, machine)
    world.clock.at(_until(world, 1, 15), world.add_node)


@fault
def kill_agent(world, job):
    if agent := job.agents.get(_any_machine(world, job, Cause.NODE_LOST).id):
        agent.kill()


@fault
def freeze_node(world, job):
    machine = _any_machine(world, job, Cause.NODE_LOST)
    machine.is_frozen = True
    world.clock.at(_until(world, 3, 12, 20), lambda: machine.thaw())


@fault
def cut_node_off(world, job):
    machine = _any_machine(world, job, Cause.NETWORK)
    world.invariants.unhealthy.add((machine.id, ""))
    machine.is_cut_off = True
    world.clock.at(_until(world, 2, 15), setattr, machine, "is_cut_off", False)
    if _has_stepped(job) and len(job.trainers.ranks_of) > 1 and world.chance.random() < 0.3:
        job.interruptions += 1
        job.trainers.hang([])  # the collectives never end


@fault
def preempt_node(world, job):
    machine = _any_machine(world, job, Cause.PREEMPTED, Cause.NODE_LOST)
    if (agent := job.agents.get(machine.id)) and agent.trainers and world.chance.random() < 0.5:
        agent.trainers.give_notice(agent)
    else:
        world.service.restrictions.append(Restriction(Bar.PREEMPTED, machine.id))
    world.clock.at(_until(world, 1, 8), _power_off, world, machine)


@fault
def damage_snapshot(world, job):
    machine = _any_machine(world, job)
    if (agent := job.agents.get(machine.id)) and agent.own:
        agent.own[max(agent.own)].is_damaged = True
        world.invariants.unhealthy.add((machine.id, ""))
        for device in machine.node.devices:
            world.invariants.allow_blame(machine.id, device, Cause.CORRUPTION)
        kill_rank(world, job)


# Messages


@fault
def lose_messages(world, job):
    _any_machine(world, job, Cause.NODE_LOST).lossy_until = _until(world, 2)


@fault
def delay_messages(world, job):
    """A round trip of under 8 s must not cost the node."""
    seconds = world.chance.choice((0.5, 3, 10))
    machine = _any_machine(world, job, *[Cause.NODE_LOST] * (seconds > 3))
    machine.late_until, machine.late_seconds = _until(world, 5, 15), seconds


@fault
def repeat_messages(world, job):
    for machine in world.machines.values():
        machine.repeating_until = _until(world, 0, LONGEST_SECONDS)


# The control plane


@fault
def kill_controller(world, job):
    if job.process:
        job.process.kill()


@fault
def freeze_controller(world, job):
    """One that the service replaces cannot be killed, and wakes beside its successor."""
    if job.process:
        job.process.is_frozen, world.service.can_kill_controllers = True, False
        world.clock.after(world.chance.choice((2, SILENCE_SECONDS + world.chance.uniform(0, 8))), job.process.thaw)


@fault
def stop_service(world, job):
    world.service.down_until = _until(world, 3, 15)


# Storage


@fault
def take_storage_down(world, job):
    world.store.down_until = _until(world, 0.1, 3, 12)


@fault
def fill_storage(world, job):
    world.store.full_until = _until(world, 0.1, 3, 12)


@fault
def slow_storage_down(world, job):
    world.store.slow_until = _until(world, 5, 15)


@fault
def lose_storage_answers(world, job):
    world.store.forgetful_until = _until(world, 0.1, 5)


@fault
def damage_checkpoint(world, job):
    if checkpoint := world.invariants.newest_checkpoint(job):
        world.invariants.damaged(job, checkpoint)
        key = str(CheckpointFiles(job.output, checkpoint).manifest).replace("manifest.json", "shard00000.safetensors")
        if world.chance.random() < 0.5:
            world.store.rotten.add(key)
        else:
            world.store.objects.pop(key, None)


# Users


@operation
def suspend(world, job):
    job.desired = world.chance.choice((DesiredState.SUSPEND, DesiredState.PAUSE))
    world.clock.at(_until(world, 1, 8), world.service.resume, job)


@fault  # as it gives up the steps since the last checkpoint
def cancel_and_submit_again(world, job):
    job.desired = DesiredState.CANCEL
    world.clock.at(_until(world, 4), world.service.resume, job)


@fault  # likewise
def roll_back(world, job):
    if world.chance.random() < 0.5:
        job.rollback = True
    else:
        job.operations += (Operation(f"operation {world.new_number()}", OperationKind.ROLLBACK, "ada"),)


@operation
def resize(world, job):
    size = world.chance.randint(1, world.setup.nodes * world.setup.devices_a_node)
    job.demand = dataclasses.replace(job.demand, min_devices=world.chance.choice((1, size)), max_devices=size)


@operation
def ask_for_checkpoint_profile_or_update(world, job):
    kind = world.chance.choice((OperationKind.CHECKPOINT, OperationKind.PROFILE, *[OperationKind.UPDATE] * 2))
    job.operations += (Operation(f"operation {world.new_number()}", kind, "ada", steps=1),)


@operation
def drain_node(world, job):
    world.service.restrictions.append(Restriction(Bar.DRAINING, _any_machine(world, job).id))


@operation
def add_node(world, job):
    world.add_node()


@operation
def submit_other_job(world, job):
    size = world.chance.randint(1, world.setup.nodes * world.setup.devices_a_node)
    world.submit(
        f"other-{world.new_number()}", 4, priority=world.chance.choice((0, 1)), min_devices=size, max_devices=size
    )
