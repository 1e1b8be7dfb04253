"""A 3x3 convolution with few outputs, as one product for all nine taps and a shifted sum."""

from dataclasses import dataclass
from itertools import product
from typing import override

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from vae_accel.kernels.base import Gpu, Launcher, Operator
from vae_accel.kernels.launch import launch

MAX_OUTPUTS = 4
TAP_CHANNELS = 40  # nine taps of four outputs, padded to a multiple of 16 bytes
_TILE = 256


def tap_weights(weight: Tensor) -> Tensor:
    """The 1x1 weights whose output `4t + o` is tap `t`'s share of output `o`."""
    outputs, inputs = weight.shape[:2]
    taps = weight.new_zeros(TAP_CHANNELS // MAX_OUTPUTS, MAX_OUTPUTS, inputs)
    taps[:9, :outputs] = weight.flatten(2).permute(2, 0, 1)
    return taps.flatten(0, 1)


@dataclass(frozen=True, eq=False, repr=False)
class SumTaps(Operator):
    """Writes plain `[N,C,H,W]`, the layout of frames."""

    bias: Tensor

    @override
    def __call__(self, taps: Tensor) -> Tensor:
        height, width = taps.shape[2:]
        padded = F.pad(taps, (1, 1, 1, 1)).unflatten(1, (-1, MAX_OUTPUTS))
        total = self.bias.to(taps)[:, None, None]
        for y, x in product(range(3), repeat=2):
            total = total + padded[:, 3 * y + x, : len(self.bias), y : y + height, x : x + width]
        return total

    @property
    @override
    def output_format(self) -> torch.memory_format:
        return torch.contiguous_format

    @override
    def prepare(self, config: None, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        tile = _TILE * gpu.tile_scale
        outputs, height, width = out.shape[1:]
        bias, tiles = self.bias.float(), triton.cdiv(height * width, tile)
        sizes = (height, width, outputs, MAX_OUTPUTS, TAP_CHANNELS, tile)
        return lambda out, x: launch(_sum_taps, (tiles, len(x)), x, bias, out, *sizes)


@triton.jit
def _sum_taps(
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    outputs: tl.constexpr,
    lanes: tl.constexpr,
    channels: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    pixel = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    lane = tl.arange(0, lanes)[None, :]
    frame = tl.program_id(1).to(tl.int64)
    taps += (frame * height * width + pixel) * channels + lane
    total = tl.zeros((tile, lanes), tl.float32) + tl.load(bias + lane, lane < outputs, 0.0)
    for tap in tl.static_range(9):
        y, x = pixel // width + (tap // 3 - 1), pixel % width + (tap % 3 - 1)
        shift = (tap // 3 - 1) * width + (tap % 3 - 1)
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        total += tl.load(taps + shift * channels + tap * lanes, inside, 0.0).to(tl.float32)
    target = out + (frame * outputs + lane) * height * width + pixel
    tl.store(target, total, (lane < outputs) & (pixel < height * width))
