"""Pipeline parallelism: each stage has a run of layers, and micro-batches flow through them."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from everstep.workers.contract.schedules import Action, Transfer, Work, program_of
from everstep.workers.parallel.groups import Pending
from everstep.workers.parallel.mesh import Mesh

Rows = TypeVar("Rows", contravariant=True)

_SENDS_UNDER_WAY = 4  # each keeps its tensor


class Stage(Protocol[Rows]):
    def forward(self, rows: Rows, hidden: Tensor | None) -> Tensor | None: ...

    def backward(self, rows: Rows, gradient: Tensor | None) -> Tensor | None: ...

    def weights(self, rows: Rows) -> None:
        """What `backward` has deferred."""


def run_pipeline(
    stages: Mapping[int, Stage[Rows]],
    micro_batches: Sequence[Rows],
    mesh: Mesh,
    new_hidden: Callable[[Rows], Tensor],
    is_training: bool,
) -> None:
    """Also for a pipeline of one stage."""
    results: dict[Action, Pending] = {}
    sends: collections.deque[Pending] = collections.deque()
    for entry in program_of(mesh.layout, mesh.at.pp, len(micro_batches), is_training):
        if isinstance(entry, Transfer) and entry.sender == mesh.at.pp:
            sends.append(mesh.pp.start_sending(results.pop(entry.result_of)().contiguous(), entry.receiver))
            if len(sends) > _SENDS_UNDER_WAY:
                sends.popleft()()
        elif isinstance(entry, Transfer):
            buffer = new_hidden(micro_batches[entry.result_of.micro_batch])
            results[entry.result_of] = mesh.pp.start_receiving(buffer, entry.sender)
        elif entry.work is Work.WEIGHTS:
            stages[entry.stage].weights(micro_batches[entry.micro_batch])
        else:
            source, stage = entry.source(mesh.layout.stages), stages[entry.stage]
            run = stage.forward if entry.work is Work.FORWARD else stage.backward
            if (result := run(micro_batches[entry.micro_batch], results.pop(source)() if source else None)) is not None:
                results[entry] = result.detach
        mesh.progress.tick()
    for send in sends:
        send()
