"""From a head's channels-last result to frames: a pixel shuffle and a clamp in one pass."""

from dataclasses import dataclass
from typing import override

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from vae_accel.kernels.base import Gpu, Launcher, Operator
from vae_accel.kernels.launch import launch

MAX_CHANNELS = 4
_TILE = 512


@dataclass(frozen=True, eq=False, repr=False)
class Unpatch(Operator):
    """Writes `channels` of plain `[N,C,H,W]`, and ignores any spare ones of its input."""

    channels: int
    patch: int = 1
    bounds: tuple[float, float] | None = None

    @override
    def __call__(self, x: Tensor) -> Tensor:
        y = F.pixel_shuffle(x[:, : self.channels * self.patch**2], self.patch)
        return y if self.bounds is None else y.clamp(*self.bounds) + 0 * y

    @property
    @override
    def output_format(self) -> torch.memory_format:
        return torch.contiguous_format

    @override
    def prepare(self, config: None, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        tile, pixels = _TILE * gpu.tile_scale, out.shape[2] * out.shape[3]
        low, high = self.bounds or (None, None)
        sizes = (pixels, out.shape[3], x.shape[1], self.channels, self.patch, low, high, tile)
        return lambda out, x: launch(_unpatch, (triton.cdiv(pixels, tile), len(x)), x, out, *sizes)


@triton.jit
def _unpatch(
    source: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    inputs: tl.constexpr,
    channels: tl.constexpr,
    patch: tl.constexpr,
    low: tl.constexpr,
    high: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    frame, pixel = tl.program_id(1).to(tl.int64), tl.program_id(0) * tile + tl.arange(0, tile)
    row, column = pixel // width, pixel % width
    parent = frame * (pixels // (patch * patch)) + row // patch * (width // patch) + column // patch
    source += parent * inputs + (row % patch * patch + column % patch)
    for channel in tl.static_range(channels):
        y = tl.load(source + channel * patch * patch, pixel < pixels).to(tl.float32)
        if low is not None:
            y = tl.minimum(tl.maximum(y, low), high) + y * 0.0  # which keeps an overflow visible
        tl.store(out + (frame * channels + channel) * pixels + pixel, y, pixel < pixels)
