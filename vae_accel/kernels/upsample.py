"""Bicubic upsampling by two."""

from dataclasses import dataclass
from typing import override

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from vae_accel.kernels.base import Gpu, Launcher, Operator, as_float, with_copy
from vae_accel.kernels.launch import launch
from vae_accel.kernels.tiles import narrow

_TILE = 1024
_ROWS = 8


@dataclass(frozen=True, eq=False, repr=False)
class Upsample(Operator):
    copy_gain: Tensor | None = None

    @override
    def __call__(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        # PyTorch's kernel is very slow on channels-last tensors.
        y = F.interpolate(x.contiguous(), scale_factor=2, mode="bicubic")
        return with_copy(y, self.copy_gain)

    @override
    def prepare(self, config: None, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        frames, channels, height, width = x.shape
        tile = _TILE * min(gpu.tile_scale, triton.next_power_of_2(width * channels // _TILE + 1))
        strips = triton.cdiv((width + 1) * channels, tile)
        rows = gpu.tile_scale * max(
            1, min(_ROWS, frames * strips * height // (8 * gpu.multiprocessors))
        )
        gain, sizes = as_float(self.copy_gain), (height, width, channels, rows, tile)

        def run(out: Tensor, x: Tensor, copy: Tensor | None = None) -> None:
            grid = (strips, triton.cdiv(height + 1, rows), len(x))
            launch(_upsample, grid, x, out, copy, gain, *sizes)

        return run


@triton.jit
def _clamp(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(index, 0), size - 1)


@triton.jit
def _cubic(far: tl.tensor, near: tl.tensor, nearest: tl.tensor, behind: tl.tensor) -> tl.tensor:
    """Bicubic interpolation a quarter of the way from `nearest` to `near`."""
    return far * (-9 / 256) + behind * (-27 / 256) + near * (67 / 256) + nearest * (225 / 256)


@triton.jit
def _widen_row(
    source: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.constexpr,
) -> tl.tuple:
    """Output columns 2c+1 and 2c+2 of one input row."""
    source += _clamp(row, height).to(tl.int64) * width * channels
    a = tl.load(source + _clamp(column - 1, width) * channels).to(tl.float32)
    b = tl.load(source + _clamp(column, width) * channels).to(tl.float32)
    c = tl.load(source + _clamp(column + 1, width) * channels).to(tl.float32)
    d = tl.load(source + _clamp(column + 2, width) * channels).to(tl.float32)
    return _cubic(d, c, b, a), _cubic(a, b, c, d)


@triton.jit(do_not_specialize=["height", "width", "rows"])
def _upsample(
    source: tl.tensor,
    out: tl.tensor,
    copy: tl.tensor,
    gain: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.constexpr,
    rows: tl.tensor,
    tile: tl.constexpr,
) -> None:
    # Output pixels (2r+1..2r+2, 2c+1..2c+2) share one 4x4 window, which slides down the rows.
    index = tl.program_id(0) * tile + tl.arange(0, tile)
    column, channel = index // channels - 1, index % channels
    frame = tl.program_id(2).to(tl.int64) * height * width * channels
    source += frame + channel
    corner = 4 * frame + (2 * column + 1) * channels + channel
    inside = ((column >= 0) & (column < width), column < width - 1)

    first = tl.program_id(1) * rows - 1
    a = _widen_row(source, first - 1, column, height, width, channels)
    b = _widen_row(source, first, column, height, width, channels)
    c = _widen_row(source, first + 1, column, height, width, channels)
    for row in range(first, tl.minimum(first + rows, height)):
        d = _widen_row(source, row + 2, column, height, width, channels)
        pitch = 2 * width.to(tl.int64) * channels
        for i in tl.static_range(2):
            if (2 * row + 1 + i >= 0) & (2 * row + 1 + i < 2 * height):
                for j in tl.static_range(2):
                    y = _cubic(a[j], b[j], c[j], d[j]) if i else _cubic(d[j], c[j], b[j], a[j])
                    place = corner + (2 * row + 1 + i) * pitch + j * channels
                    tl.store(out + place, y, inside[j])
                    if copy is not None:
                        tl.store(copy + place, narrow(y * tl.load(gain), tl.float8e4nv), inside[j])
        a, b, c = b, c, d
