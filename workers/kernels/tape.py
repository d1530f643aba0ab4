"""Selective recomputation runs a block again, but takes the costly results from its first pass."""

import collections
from collections.abc import Callable

from torch import Tensor

from everstep.workers.kernels.torch_private import version_of


class Tape:
    def __init__(self, is_used: bool = False) -> None:
        self.is_used, self.is_replaying = is_used, False
        self._kept: collections.deque[list[tuple[Tensor, int]]] = collections.deque()

    def keep(self, compute: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        if not self.is_used:
            return compute()
        if not self.is_replaying:
            results = compute()
            self._kept.append([(result.detach(), version_of(result)) for result in results])
            return results
        kept = self._kept.popleft()
        if any(version_of(result) != version for result, version in kept):
            raise RuntimeError("it changes the result of a matrix product in place")
        return tuple(result for result, _ in kept)

    def keep_one(self, compute: Callable[[], Tensor]) -> Tensor:
        return self.keep(lambda: (compute(),))[0]
