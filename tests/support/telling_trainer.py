"""The trainer, which prints the slow work that was left once its generation was launched, and its collectives."""

import errno
import os
import sys

from everstep.workers.parallel.groups import ProcessGroup
from everstep.workers.trainer import forked, loop, start
from everstep.workers.trainer.forked import main, warm_up, works_in_fork
from everstep.workers.trainer.resilience import restore

__all__ = ["main", "warm_up", "works_in_fork"]

work, train, report = [], forked._train, loop.Trainer._report
graphs_before, collectives = 0, []


def noting(name, function, notes=work):
    return lambda *arguments: notes.append(name) or function(*arguments)


def refuse_forks(event, _):
    if event == "os.fork" and os.path.exists(os.environ["NO_FORK_WHILE"]):
        raise OSError(errno.EAGAIN, "too many processes")


def compiled_graphs():
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0


def telling_train(*arguments):
    global graphs_before
    work.clear()
    graphs_before = compiled_graphs()
    train(*arguments)


def telling_report(trainer, step, *arguments):
    if step == trainer._launch.resume_step + 2:
        compiled = ["compile"] * (compiled_graphs() > graphs_before)
        print(f"generation {trainer._launch.generation} has had to:", *work, *compiled)
    print(f"step {step} has had {len(collectives)} collectives")
    collectives.clear()
    report(trainer, step, *arguments)


start.claim_device, start.join_mesh = noting("claim", start.claim_device), noting("connect", start.join_mesh)
restore.initial_weights = noting("read-model", restore.initial_weights)
ProcessGroup._start = noting("collective", ProcessGroup._start, collectives)
forked._train, loop.Trainer._report = telling_train, telling_report
if "NO_FORK_WHILE" in os.environ:
    sys.addaudithook(refuse_forks)
