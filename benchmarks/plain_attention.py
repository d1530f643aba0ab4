"""Attention as it is defined, with a dense mask and in fp64, for checks of the kernels."""

import torch
from torch import Tensor

from everstep.workers.kernels.attention import Scoring


def seen_pairs(position_ids, window: int | None) -> Tensor:
    """For all tokens of some rows, end to end."""
    starts = torch.as_tensor(position_ids == 0)
    starts[:, 0] = True
    sequences = starts.flatten().cumsum(0)
    return (sequences[:, None] == sequences).tril().triu(1 - (window or len(sequences)))


def plain_attention(
    queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, position_ids, scoring: Scoring
):
    keys, values = (
        side.double().repeat_interleave(queries.shape[1] // side.shape[1], dim=1) for side in (keys, values)
    )
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * scoring.scale
    scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap if scoring.soft_cap else scores
    scores = scores.masked_fill(~seen_pairs(position_ids, scoring.window).to(scores.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(queries), 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1)[..., : len(keys)], values)
