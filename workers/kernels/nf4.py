"""QLoRA's 4-bit NormalFloat (Dettmers et al., 2023). A block is a row of nine words: 64 codes, and an fp32 scale."""

import functools

import torch
from torch import Tensor

from everstep.workers.contract.architecture import NF4_BLOCK_BYTES, NF4_BLOCK_VALUES

BLOCK_WORDS = NF4_BLOCK_BYTES // 4
_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_BLOCKS_AT_ONCE = {"cpu": 1 << 12, "cuda": 1 << 18, "meta": 1 << 18}  # a CPU's stay in its cache


def quantise(values: Tensor) -> Tensor:
    """From a row of fp32 values for each block. Each gets the nearest level, times the block's largest size."""
    levels, scales = values.new_tensor(_LEVELS), values.abs().amax(dim=1, keepdim=True)
    shares = values / scales.clamp(min=torch.finfo(torch.float32).tiny)
    codes = torch.bucketize(shares, (levels[1:] + levels[:-1]) / 2, out_int32=True).to(torch.uint8)
    pairs = codes[:, ::2] * len(_LEVELS) + codes[:, 1::2]
    return torch.cat([pairs.view(torch.int32), scales.view(torch.int32)], dim=1)


def dequantise(blocks: Tensor, values: Tensor) -> None:
    """Fills `values`, which are flat."""
    at_once, table = _BLOCKS_AT_ONCE[blocks.device.type], _pairs_of_levels(blocks.device)
    for some, target in zip(blocks.split(at_once), values.view(-1, NF4_BLOCK_VALUES).split(at_once), strict=True):
        pairs = some.view(torch.uint8)[:, : NF4_BLOCK_VALUES // 2].int()
        levels = table.index_select(0, pairs.reshape(-1)).view(torch.float32).view_as(target)
        torch.mul(levels, some.view(torch.float32)[:, -1:], out=target)


@functools.cache
def _pairs_of_levels(device: torch.device) -> Tensor:
    """The two levels of each byte as one word, so that one look-up fetches both."""
    levels = torch.tensor(_LEVELS, dtype=torch.float32)
    return torch.cartesian_prod(levels, levels).view(torch.int64).view(-1).to(device, non_blocking=True)
