"""Checkpoints of random weights, which need no trainer."""

import numpy as np

from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.pieces import Piece
from everstep.workers.storage.output import Output


def random_checkpoint(config, step, scale=1.0):
    """Gives its id and its weights."""
    draw, trained = (
        np.random.default_rng(step),
        (one for one in config.model.architecture.parameters() if one.is_trained),
    )
    weights = {one.name: scale * draw.standard_normal(one.shape, np.float32) for one in trained}

    class Source:
        def read(self, stored, part):
            return weights[part.name]

    files = CheckpointFiles(Output(config.output), CheckpointId(step, 0))
    pieces = [Piece.whole(name, values.shape) for name, values in weights.items()]
    files.commit([files.write_index(0, [files.write_shard(0, pieces, Source())])])
    return files.id, weights
