"""A depthwise 3x3 whose second half of channels gates its first: `a * silu(b)`."""

from dataclasses import dataclass
from typing import override

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from vae_accel.kernels.base import Gpu, Launcher, Operator
from vae_accel.kernels.launch import launch
from vae_accel.kernels.tiles import activate

_PIXELS, _CHANNELS = 32, 64


@dataclass(frozen=True, eq=False, repr=False)
class GatedDepthwise(Operator):
    weight: Tensor
    bias: Tensor

    @override
    def __call__(self, x: Tensor) -> Tensor:
        both = F.conv2d(x, self.weight.to(x), self.bias.to(x), padding=1, groups=x.shape[1])
        passed, gate = both.chunk(2, 1)
        return passed * F.silu(gate)

    @override
    def prepare(self, config: None, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        _, channels, height, width = out.shape
        taps, bias = self.weight.flatten(1).T.float().contiguous(), self.bias.float()
        rows = _PIXELS * gpu.tile_scale
        grid = (triton.cdiv(height * width, rows), triton.cdiv(channels, _CHANNELS))
        sizes = (height, width, channels, rows, _CHANNELS)
        return lambda out, x: launch(_gated, (*grid, len(x)), x, taps, bias, out, *sizes)


@triton.jit(do_not_specialize=["height", "width"])
def _gated(
    source: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.constexpr,
    rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    pixel = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    channel = tl.program_id(1) * block + tl.arange(0, block)[None, :]
    place, exists = tl.program_id(2).to(tl.int64) * height * width + pixel, channel < channels
    halves = ()
    for half in tl.static_range(2):
        own = half * channels + channel
        total = tl.zeros((rows, block), tl.float32) + tl.load(bias + own, exists)
        for tap in tl.static_range(9):
            y, x = pixel // width + (tap // 3 - 1), pixel % width + (tap % 3 - 1)
            inside = (y >= 0) & (y < height) & (x >= 0) & (x < width) & exists
            near = place + (tap // 3 - 1) * width + (tap % 3 - 1)
            values = tl.load(source + near * (2 * channels) + own, inside, 0.0)
            total += values.to(tl.float32) * tl.load(taps + tap * 2 * channels + own, exists)
        halves += (total,)
    passed, gate = halves  # type: ignore[misc]
    gated = passed * activate(gate, "silu")
    tl.store(out + place * channels + channel, gated, (pixel < height * width) & exists)
