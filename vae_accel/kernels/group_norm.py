"""GroupNorm and its activation, on channels-last tensors."""

from dataclasses import dataclass
from typing import override

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from vae_accel.kernels.base import Gpu, Launcher, Operator, activated, as_float, narrowed
from vae_accel.kernels.launch import launch
from vae_accel.kernels.moments import locate_tile, store_moments, tile_count
from vae_accel.kernels.tiles import activate, narrow

_TILE = 4096
_CHANNELS = 64


@dataclass(frozen=True, eq=False, repr=False)
class GroupNorm(Operator):
    """Normalises `x + offset`. A second input has the moments of `x`, which saves reading it."""

    weight: Tensor
    bias: Tensor
    groups: int
    eps: float
    offset: Tensor | None = None
    activation: str | None = None
    fp8_gain: Tensor | None = None

    @override
    def __call__(self, x: Tensor, moments: Tensor | None = None) -> Tensor:
        if self.offset is not None:
            x = x + self.offset.to(x)[:, None, None]
        y = F.group_norm(x, self.groups, self.weight.to(x), self.bias.to(x), self.eps)
        y = activated(y, self.activation)
        return y if self.fp8_gain is None else narrowed(y.float() * self.fp8_gain)

    @property
    @override
    def overwritten_input(self) -> int | None:
        return 0 if self.fp8_gain is None else None

    @override
    def prepare(self, config: None, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        _, channels, height, width = x.shape
        vectors = [as_float(vector) for vector in (self.weight, self.bias, self.offset)]
        groups, eps, activation, gain = (
            self.groups,
            self.eps,
            self.activation,
            as_float(self.fp8_gain),
        )
        lanes = triton.next_power_of_2(channels // groups)
        block = min(triton.next_power_of_2(channels), 2 * _CHANNELS)
        rows = _TILE * gpu.tile_scale // block

        def run(out: Tensor, x: Tensor, moments: Tensor | None = None) -> None:
            slots = tile_count(height, width) if moments is None else moments.shape[2]
            if moments is None:
                moments = x.new_empty(len(x), slots, 3 * channels, dtype=torch.float32)
                grid = (slots, triton.cdiv(channels, _CHANNELS), len(x))
                launch(_moments, grid, x, moments, height, width, channels, _CHANNELS)
            affine = x.new_empty(len(x), 2, channels, dtype=torch.float32)
            sizes = (channels, channels // groups, lanes, max(1, _TILE // lanes))
            launch(
                _combine,
                (groups, len(x)),
                moments,
                *vectors,
                affine,
                slots,
                eps,
                *sizes,
                num_warps=8,
            )
            grid = (triton.cdiv(height * width, rows) * triton.cdiv(channels, block), len(x))
            launch(
                _apply,
                grid,
                x,
                affine,
                gain,
                out,
                height * width,
                channels,
                rows,
                block,
                activation,
            )

        return run


@triton.jit(do_not_specialize=["height", "width"])
def _moments(
    source: tl.tensor,
    moments: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.constexpr,
    block: tl.constexpr,
) -> None:
    _, _, row, column = locate_tile(tl.program_id(0), width)
    channel, frame = tl.program_id(1) * block + tl.arange(0, block)[:, None], tl.program_id(2)
    in_frame = (row < height) & (column < width)
    pixel = (frame.to(tl.int64) * height + row) * width + column
    x = tl.load(source + pixel * channels + channel, in_frame & (channel < channels))
    moments += (frame.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * (3 * channels)
    store_moments(moments, x.to(tl.float32), in_frame, channel, channels)


@triton.jit(do_not_specialize=["slots"])
def _combine(
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    offset: tl.tensor,
    affine: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    channels: tl.constexpr,
    group: tl.constexpr,
    lanes: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """One group's statistics, as a scale and a shift for each of its channels."""
    lane = tl.arange(0, lanes)[None, :]
    channel, frame = tl.program_id(0) * group + lane, tl.program_id(1).to(tl.int64)
    moments += frame * slots * (3 * channels) + channel
    added = tl.zeros((1, lanes), tl.float32)
    if offset is not None:
        added = tl.load(offset + channel, lane < group, 0.0)
    # Sums are taken about the first tile's mean, which is near the frame's.
    origin = tl.sum(tl.load(moments + channels, lane < group, 0.0) + added) / group
    count = tl.zeros((rows, lanes), tl.float32)
    first, second = count, count
    for start in range(0, slots, rows):
        slot = start + tl.arange(0, rows)[:, None]
        place, inside = moments + slot * (3 * channels), (slot < slots) & (lane < group)
        n = tl.load(place, inside, 0.0)
        gap = tl.load(place + channels, inside, 0.0) + added - origin
        count += n
        first += n * gap
        second += n * gap * gap + tl.load(place + 2 * channels, inside, 0.0)
    total = tl.sum(count)
    mean = tl.sum(first) / total
    variance = tl.sum(second) / total - mean * mean
    scale = tl.load(weight + channel, lane < group) / tl.sqrt(tl.abs(variance) + eps)
    shift = tl.load(bias + channel, lane < group) + (added - origin - mean) * scale
    tl.store(affine + 2 * frame * channels + channel, scale, lane < group)
    tl.store(affine + (2 * frame + 1) * channels + channel, shift, lane < group)


@triton.jit(do_not_specialize=["pixels"])
def _apply(
    source: tl.tensor,
    affine: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    channels: tl.constexpr,
    rows: tl.constexpr,
    block: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (channels + block - 1) // block
    pixel = tl.program_id(0) // blocks * rows + tl.arange(0, rows)[:, None]
    channel = tl.program_id(0) % blocks * block + tl.arange(0, block)[None, :]
    frame = tl.program_id(1).to(tl.int64)
    place, inside = (
        (frame * pixels + pixel) * channels + channel,
        (pixel < pixels) & (channel < channels),
    )
    affine += 2 * frame * channels + channel
    y = tl.load(source + place, inside).to(tl.float32) * tl.load(affine, channel < channels)
    y = activate(y + tl.load(affine + channels, channel < channels), activation)
    if gain is not None:
        y *= tl.load(gain)
    tl.store(out + place, narrow(y, out.dtype.element_ty), inside)
