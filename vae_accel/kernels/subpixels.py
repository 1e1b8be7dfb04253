"""Channel order for pixel shuffles: with each sub-pixel's channels together, reads are dense."""

from dataclasses import dataclass
from typing import override

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from vae_accel.kernels.base import Gpu, Launcher, Operator
from vae_accel.kernels.launch import launch

_TILE = 1024


def sort_subpixels(x: Tensor, axis: int = 1) -> Tensor:
    """Move channel `4c + s` to `s * C/4 + c`."""
    return torch.unflatten(x, axis, (-1, 4)).transpose(axis, axis + 1).flatten(axis, axis + 1)


def shuffle_sorted(x: Tensor) -> Tensor:
    """The pixel shuffle of the tensor that `x` was sorted from."""
    return F.pixel_shuffle(x.unflatten(1, (4, -1)).transpose(1, 2).flatten(1, 2), 2)


@dataclass(frozen=True, eq=False, repr=False)
class SortSubpixels(Operator):
    @override
    def __call__(self, x: Tensor) -> Tensor:
        return sort_subpixels(x)

    @override
    def prepare(self, config: None, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        tile = _TILE * gpu.tile_scale

        def run(out: Tensor, x: Tensor) -> None:
            quads = x.numel() // 4
            launch(_sort, (triton.cdiv(quads, tile),), x, out, quads, x.shape[1] // 4, tile)

        return run


@triton.jit
def _sort(
    source: tl.tensor, out: tl.tensor, quads: tl.tensor, quarter: tl.constexpr, tile: tl.constexpr
) -> None:
    quad = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)[:, None]
    subpixel = tl.arange(0, 4)[None, :]
    index = tl.program_id(0).to(tl.int64) * (4 * tile) + tl.arange(0, 4 * tile)
    values = tl.load(source + index, index // 4 < quads).reshape(tile, 4)
    tl.store(
        out + (quad // quarter * 4 + subpixel) * quarter + quad % quarter, values, quad < quads
    )
