"""The trainer with two traits of GPU nodes: a fork may be of no use, and a snapshot is copied later."""

from everstep.workers.trainer import loop
from everstep.workers.trainer.forked import main, warm_up
from everstep.workers.trainer.resilience.copiers import HostCopier

__all__ = ["main", "warm_up", "works_in_fork"]


class LateCopier:
    """Copies at the last moment that it may."""

    def __init__(self):
        print("late copier")

    def start(self, *copy):
        self._copy = copy
        return False

    def wait(self):
        HostCopier().start(*self._copy)


def works_in_fork():
    return False


loop.HostCopier = LateCopier
