"""Which layers each stage of a pipeline has, and the order in which each rank computes, sends and receives."""

import collections
import functools
import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.layout import Layout, ceil_div, even_share

_EMBEDDING_SHARE = 1 / 8  # of the head's cost: a lookup multiplies nothing, but has as much to update


def extra_cost(shape: Architecture, stages: int, stage: int) -> float:
    """That of the stage's embedding and head, in blocks."""
    head = shape.vocab_size * shape.hidden_size / shape.active_block_parameter_count
    return head * ((stage == stages - 1) + _EMBEDDING_SHARE * (stage == 0))


@functools.lru_cache(1024)
def stage_layers(shape: Architecture, stages: int) -> tuple[range, ...]:
    """Each stage has a layer, and each further one goes to the stage that costs least so far."""
    counts = [1] * stages
    cheapest = sorted((1 + extra_cost(shape, stages, stage), stage) for stage in range(stages))
    for _ in range(shape.layers - stages):
        cost, stage = cheapest[0]
        counts[stage] += 1
        heapq.heapreplace(cheapest, (cost + 1, stage))
    return tuple(itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=0))))


SPLITTING_SCHEDULES = ("zero_bubble", "dualpipe")  # which put the weights' gradients off


class Work(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    WEIGHTS = auto()  # the part of a backward pass that no other stage waits for


@dataclass(frozen=True)
class Action:
    work: Work
    stage: int
    micro_batch: int

    def source(self, stages: int) -> "Action | None":
        """The other stage's action whose result this one takes."""
        stage = self.stage + (-1 if self.work is Work.FORWARD else 1)
        is_there = self.work is not Work.WEIGHTS and 0 <= stage < stages
        return Action(self.work, stage, self.micro_batch) if is_there else None


@dataclass(frozen=True)
class Transfer:
    result_of: Action
    sender: int
    receiver: int


def splits_backward(layout: Layout) -> bool:
    return layout.pp > 1 and layout.schedule in SPLITTING_SCHEDULES


def actions_of(layout: Layout, pp_rank: int, micro_batches: int, is_training: bool = True) -> list[Action]:
    stages = layout.stages_of(pp_rank)
    if layout.pp == 1:
        actions = _one_forward_one_backward(stages, micro_batches, 0)
    elif layout.schedule == "dualpipe":
        actions = _dualpipe(stages, layout.pp, max(micro_batches, 2 * layout.pp))
    elif layout.schedule == "interleaved":
        actions = _interleaved(stages, layout.pp, micro_batches)
    else:
        ahead = micro_batches if layout.schedule == "gpipe" else layout.pp - 1 - pp_rank
        actions = _one_forward_one_backward(stages, micro_batches, ahead)
        if layout.schedule == "zero_bubble":
            actions = _with_late_weights(actions, pp_rank)
    wanted = (action for action in actions if action.micro_batch < micro_batches)
    return [action for action in wanted if is_training or action.work is Work.FORWARD]


@functools.lru_cache(16)
def program_of(layout: Layout, pp_rank: int, micro_batches: int, is_training: bool) -> list[Action | Transfer]:
    """All ranks post transfers in the order of one timetable, so none can deadlock, even if each blocks."""
    times = _timetable(layout, micro_batches, is_training)
    ranks = {stage: rank for rank in range(layout.pp) for stage in layout.stages_of(rank)}
    entries: list[tuple[int, int, Action | Transfer]] = []
    for action, (start, _) in times.items():
        if ranks[action.stage] == pp_rank:
            entries.append((start, layout.stages, action))
        if source := action.source(layout.stages):
            ends = ranks[source.stage], ranks[action.stage]
            if pp_rank in ends and ends[0] != ends[1]:
                entries.append((times[source][1], source.stage, Transfer(source, *ends)))
    return [entry for _, _, entry in sorted(entries, key=lambda entry: entry[:2])]


def bubble_ratio(layout: Layout, micro_batches: int) -> float:
    """Idle time over busy time, with equal stages, and a backward pass of twice the forward one."""
    end = max(end for _, end in _timetable(layout, micro_batches, True).values())
    return end / (3 * micro_batches * layout.stages // layout.pp) - 1


def _timetable(layout: Layout, micro_batches: int, is_training: bool) -> dict[Action, tuple[int, int]]:
    queues = [collections.deque(actions_of(layout, rank, micro_batches, is_training)) for rank in range(layout.pp)]
    clocks, times = [0] * layout.pp, dict[Action, tuple[int, int]]()
    backward_time = 1 if splits_backward(layout) else 2
    while any(queues):
        known = len(times)
        for rank, queue in enumerate(queues):
            while queue and ((source := queue[0].source(layout.stages)) is None or source in times):
                action, start = queue.popleft(), max(clocks[rank], times[source][1] if source else 0)
                clocks[rank] = start + (backward_time if action.work is Work.BACKWARD else 1)
                times[action] = start, clocks[rank]
        if len(times) == known:
            raise RuntimeError(f"{layout.schedule} deadlocks on {layout.pp} ranks and {micro_batches} micro-batches")
    return times


def _alternating(forwards: list[Action], backwards: list[Action], ahead: int) -> Iterator[Action]:
    yield from forwards[:ahead]
    for number, backward in enumerate(backwards):
        yield from forwards[ahead + number : ahead + number + 1]
        yield backward


def _one_forward_one_backward(stages: tuple[int, ...], micro_batches: int, ahead: int) -> Iterator[Action]:
    forwards, backwards = (
        [Action(work, stages[0], number) for number in range(micro_batches)] for work in (Work.FORWARD, Work.BACKWARD)
    )
    return _alternating(forwards, backwards, ahead)


def _with_late_weights(actions: Iterator[Action], lag: int) -> Iterator[Action]:
    """ZB-H1 of Qi et al.: later ranks keep more of them, for the wait at the end."""
    owed: collections.deque[Action] = collections.deque()
    for action in actions:
        yield action
        if action.work is Work.BACKWARD:
            owed.append(Action(Work.WEIGHTS, action.stage, action.micro_batch))
            if len(owed) > lag:
                yield owed.popleft()
    yield from owed


def _interleaved(stages: tuple[int, ...], ranks: int, micro_batches: int) -> Iterator[Action]:
    """Micro-batches go through a rank's stages in rounds, each of which fills the pipeline."""
    rounds = max(1, micro_batches // ranks)
    forwards, backwards = (
        [
            Action(work, stage, number)
            for turn in range(rounds)
            for stage in order
            for number in even_share(micro_batches, rounds, turn)
        ]
        for work, order in ((Work.FORWARD, stages), (Work.BACKWARD, stages[::-1]))
    )
    return _alternating(forwards, backwards, ceil_div(micro_batches, rounds) + 2 * (ranks - 1 - stages[0]))


def _dualpipe(stages: tuple[int, ...], ranks: int, micro_batches: int) -> Iterator[Action]:
    """DualPipeV. Capitals are the rank's stage on the way out, and small letters that on the way back.

    F is a forward pass, B a whole backward pass, D one that puts its weights off, and W makes up for one of those.
    """
    inner, outer = stages[0] + 1, ranks - 1 - stages[0]
    draining = "bB" * inner
    letters = "FF" * outer + "Ff" * inner + "dWf" * outer + "FbfB" * (micro_batches - 2 * ranks + inner) + "bfB" * outer
    letters += draining[:inner] + draining[inner:].replace("b", "d").replace("B", "D") + "WD" * outer + "W" * inner
    counts: collections.Counter[tuple[Work, int]] = collections.Counter()
    owed: collections.deque[Action] = collections.deque()
    for letter in letters:
        if letter != "W":
            key = Work.FORWARD if letter in "Ff" else Work.BACKWARD, stages[letter.islower()]
            yield Action(*key, counts[key])
            if key[0] is Work.BACKWARD:
                owed.append(Action(Work.WEIGHTS, key[1], counts[key]))
            counts[key] += 1
        if letter in "WBb":
            yield owed.popleft()
