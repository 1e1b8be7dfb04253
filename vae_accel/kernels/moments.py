"""A frame's moments for GroupNorm: each channel's count, mean and squared deviation, by tile.

They are `[N,3C,tiles,1]` in fp32. Deviations from a tile's own mean do not cancel as squares would.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from einops import rearrange
from torch import Tensor

TILE_ROWS, TILE_COLUMNS = 8, 16
ROWS, COLUMNS = tl.constexpr(TILE_ROWS), tl.constexpr(TILE_COLUMNS)


def tile_count(height: int, width: int) -> int:
    return int(triton.cdiv(height, TILE_ROWS) * triton.cdiv(width, TILE_COLUMNS))


def moments_of(y: Tensor, step: int = 1) -> Tensor:
    """With a `step` of 2, each of the four sub-pixels has tiles of its own."""
    y = rearrange(y.float(), "n c (h a) (w b) -> n c (a b) h w", a=step, b=step)
    padding = (0, -y.shape[4] % TILE_COLUMNS, 0, -y.shape[3] % TILE_ROWS)
    tiles, inside = (
        rearrange(
            F.pad(x, padding), "n c s (i h) (j w) -> n c (i j s) (h w)", h=TILE_ROWS, w=TILE_COLUMNS
        )
        for x in (y, torch.ones_like(y))
    )
    count = inside.sum(3, keepdim=True)
    mean = tiles.sum(3, keepdim=True) / count
    return torch.cat([count, mean, ((tiles - mean) * inside).square().sum(3, keepdim=True)], 1)


@triton.jit
def locate_tile(tile: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Its top and left, and each pixel's row and column."""
    across = tl.cdiv(width, COLUMNS)
    top, left = tile // across * ROWS, tile % across * COLUMNS
    pixel = tl.arange(0, ROWS * COLUMNS)[None, :]
    return top, left, top + pixel // COLUMNS, left + pixel % COLUMNS


@triton.jit
def store_moments(
    slot: tl.tensor, y: tl.tensor, inside: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> None:
    """`y` is `[channels, pixels]`, and `inside` says which pixels are in the frame."""
    count = tl.sum(inside.to(tl.float32))
    mean = tl.sum(tl.where(inside, y, 0.0), 1, keep_dims=True) / count
    deviation = tl.where(inside, y - mean, 0.0)
    squares = tl.sum(deviation * deviation, 1, keep_dims=True)
    tl.store(slot + channel, count, channel < channels)
    tl.store(slot + channels + channel, mean, channel < channels)
    tl.store(slot + 2 * channels + channel, squares, channel < channels)
