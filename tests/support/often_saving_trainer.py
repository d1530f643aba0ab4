"""A trainer whose reference pass saves after every batch."""

from everstep.workers.trainer import reference
from everstep.workers.trainer.forked import main, warm_up, works_in_fork

__all__ = ["main", "warm_up", "works_in_fork"]

reference.SAVE_EVERY_SECONDS = 0
