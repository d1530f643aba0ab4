"""Sets torch.compile up, and knows when it is about to take long."""

import os
from collections.abc import Hashable, Sequence

import torch

from everstep.workers.kernels.torch_private import set_recompile_limit
from everstep.workers.storage.files import cache_folder
from everstep.workers.trainer.micro_batches import MicroBatch


class Compiler:
    def __init__(self) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "compiled")  # which the next generation finds
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool's processes would outlive a killed trainer
        set_recompile_limit(256)  # beyond it, a block would quietly run uncompiled
        self._known: set[Hashable] = set()

    def meets_new_case(self, micro_batches: Sequence[MicroBatch], is_training: bool) -> bool:
        mode, known = (is_training, torch.are_deterministic_algorithms_enabled()), len(self._known)
        self._known |= {(*mode, rows.sequences.are_whole_rows) for rows in micro_batches}
        return len(self._known) > known
