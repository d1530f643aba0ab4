import collections
import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.workers.contract.layout import Layout
from everstep.workers.contract.schedules import (
    Action,
    Work,
    bubble_ratio,
    extra_cost,
    program_of,
    splits_backward,
    stage_layers,
)
from tests.support.specs import architecture

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "dualpipe"]


@given(st.sampled_from(SCHEDULES), st.integers(1, 6), st.integers(1, 20), st.booleans())
def test_program_does_all_work_once_in_order_even_if_every_transfer_blocks(schedule, ranks, count, is_training):
    layout = Layout(pp=ranks, schedule=schedule)
    queues = [collections.deque(program_of(layout, rank, count, is_training)) for rank in range(ranks)]
    has, done = [set() for _ in queues], collections.defaultdict(list)
    while any(queues):
        left = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            if queue and isinstance(action := queue[0], Action):
                before = {Work.BACKWARD: Work.FORWARD, Work.WEIGHTS: Work.BACKWARD}.get(action.work)
                needs = {action.source(layout.stages), before and Action(before, action.stage, action.micro_batch)}
                assert needs - {None} <= has[rank]
                has[rank].add(queue.popleft())
                done[action.work, action.stage].append(action.micro_batch)
            elif queue and (sent := queue[0]).sender == rank and next(iter(queues[sent.receiver]), None) == sent:
                assert sent.result_of in has[rank]
                has[sent.receiver].add(queues[sent.receiver].popleft().result_of)
                queue.popleft()
        assert sum(map(len, queues)) < left, "a deadlock"
    works = list(Work)[: 1 + is_training + (is_training and splits_backward(layout))]
    assert done == {(work, stage): list(range(count)) for work in works for stage in range(layout.stages)}


@pytest.mark.parametrize(("ranks", "count"), [(2, 8), (4, 8), (8, 32)])
def test_bubbles_are_those_of_the_papers(ranks, count):
    shares = {name: bubble_ratio(Layout(pp=ranks, schedule=name), count) * count / (ranks - 1) for name in SCHEDULES}
    assert shares.pop("dualpipe") <= 1 / 3 + 1e-9
    assert shares == pytest.approx({"gpipe": 1, "1f1b": 1, "interleaved": 1 / 2, "zero_bubble": 1 / 3})


@functools.cache
def of_size(layers, vocab_size):
    return architecture(num_hidden_layers=layers, vocab_size=vocab_size)


@given(st.sampled_from([1, 2, 3, 5, 8, 13, 40]), st.integers(1, 8), st.sampled_from([256, 331, 5000]))
def test_stages_have_every_layer_and_none_could_pass_one_on_with_gain(layers, stages, vocab_size):
    shape, stages = of_size(layers, vocab_size), min(stages, layers)
    spans = stage_layers(shape, stages)
    assert [layer for span in spans for layer in span] == list(range(layers))
    costs = [len(span) + extra_cost(shape, stages, stage) for stage, span in enumerate(spans)]
    assert all(len(span) == 1 or cost <= min(costs) + 1 + 1e-9 for span, cost in zip(spans, costs, strict=True))
