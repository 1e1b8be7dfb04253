"""Wan 2.2's shortcut: repeated channels, shuffled into new frames and pixels, in one pass."""

from dataclasses import dataclass
from typing import override

import triton
import triton.language as tl
from einops import rearrange
from torch import Tensor

from vae_accel.kernels.base import Gpu, Launcher, Operator
from vae_accel.kernels.launch import launch

_TILE = 2048
_CHANNELS = 256


@dataclass(frozen=True, eq=False, repr=False)
class Duplicate(Operator):
    """Each frame becomes `time` frames, and each pixel `space` by `space` pixels."""

    repeats: int
    time: int
    space: int

    @override
    def __call__(self, x: Tensor) -> Tensor:
        sizes = {"a": self.time, "i": self.space, "j": self.space}
        wide = x.repeat_interleave(self.repeats, 1)
        return rearrange(wide, "t (c a i j) h w -> (t a) c (h i) (w j)", **sizes)

    @override
    def prepare(self, config: None, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        channels, height, width = out.shape[1:]
        block = min(triton.next_power_of_2(channels), _CHANNELS)
        rows = _TILE * gpu.tile_scale // block
        tiles = triton.cdiv(height * width, rows) * triton.cdiv(channels, block)
        sizes = (height * width, width, channels, self.repeats, self.time, self.space, rows, block)
        return lambda out, x: launch(_duplicate, (tiles, len(out)), x, out, *sizes)


@triton.jit(do_not_specialize=["pixels", "width"])
def _duplicate(
    source: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    channels: tl.constexpr,
    repeats: tl.constexpr,
    time: tl.constexpr,
    space: tl.constexpr,
    rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (channels + block - 1) // block
    phases: tl.constexpr = time * space * space
    pixel = tl.program_id(0) // blocks * rows + tl.arange(0, rows)[:, None]
    channel = tl.program_id(0) % blocks * block + tl.arange(0, block)[None, :]
    frame, row, column = tl.program_id(1), pixel // width, pixel % width
    phase = (frame % time * space + row % space) * space + column % space
    parent = (frame // time).to(tl.int64) * (pixels // (space * space))
    parent += row // space * (width // space) + column // space
    source += parent * (channels * phases // repeats) + (channel * phases + phase) // repeats
    inside = (pixel < pixels) & (channel < channels)
    out += (frame.to(tl.int64) * pixels + pixel) * channels + channel
    tl.store(out, tl.load(source, inside), inside)
