"""Handing frames to the caller in one pass, which sets an `alarm` if a value is not finite."""

import triton
import triton.language as tl
from torch import Tensor

from vae_accel.kernels.launch import launch

_TILE = 2048
_COLUMNS = 256


def copy_frames(out: Tensor, frames: Tensor, alarm: Tensor) -> None:
    """Both are contiguous."""
    launch(_copy, (triton.cdiv(out.numel(), _TILE),), frames, out, alarm, out.numel(), _TILE)


def present(
    out: Tensor,
    frames: Tensor,
    alarm: Tensor | None,
    low: float,
    high: float,
    patch: int | None = None,
) -> None:
    """`[N,C,h,w]` frames of any strides to dense `[N,H,W,C]` bytes, resized bilinearly.

    With a `patch`, they are first pixel-shuffled and clamped to their range.
    """
    launch(
        _present,
        (out.shape[1] * triton.cdiv(out.shape[2], _COLUMNS), len(out)),
        *(frames, out, alarm, low, 255 / (high - low), *frames.stride()),
        *((patch or 1) * side for side in frames.shape[2:]),
        *(*out.shape[1:], _COLUMNS, patch or 1, patch is not None),
        num_warps=2,
    )


@triton.jit
def _watch(alarm: tl.tensor, zeros: tl.tensor) -> None:
    """`zeros` are values times zero, and so NaN where those are not finite."""
    tl.store(alarm + tl.zeros(zeros.shape, tl.int32), 1, zeros != 0)


@triton.jit
def _copy(
    source: tl.tensor, out: tl.tensor, alarm: tl.tensor, size: tl.tensor, tile: tl.constexpr
) -> None:
    index = tl.program_id(0) * tile + tl.arange(0, tile)
    y = tl.load(source + index, index < size, 0.0).to(tl.float32)
    tl.store(out + index, y, index < size)
    _watch(alarm, y * 0.0)


@triton.jit
def _neighbours(index: tl.tensor, before: tl.constexpr, after: tl.constexpr) -> tl.tuple:
    position = tl.maximum((index + 0.5) * (before / after) - 0.5, 0.0)
    first = position.to(tl.int32)
    return first, tl.minimum(first + 1, before - 1), position - first


# One compilation serves every slice of the frames, however it is aligned.
@triton.jit(do_not_specialize=["frame_stride"], do_not_specialize_on_alignment=["source", "out"])
def _present(
    source: tl.tensor,
    out: tl.tensor,
    alarm: tl.tensor,
    low: tl.tensor,
    gain: tl.tensor,
    frame_stride: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    source_height: tl.constexpr,
    source_width: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    channels: tl.constexpr,
    tile: tl.constexpr,
    patch: tl.constexpr,
    clamps: tl.constexpr,
) -> None:
    across: tl.constexpr = (width + tile - 1) // tile
    frame, row = tl.program_id(1).to(tl.int64), tl.program_id(0) // across
    # Lanes past the end of a row repeat its last pixel, and so need no mask.
    column = tl.minimum(tl.program_id(0) % across * tile + tl.arange(0, tile), width - 1)
    rows = _neighbours(row, source_height, height)
    columns = _neighbours(column, source_width, width)
    source += frame * frame_stride
    out += ((frame * height + row) * width + column) * channels
    zeros = tl.zeros((tile,), tl.float32)
    for channel in tl.static_range(channels):
        y = tl.zeros((tile,), tl.float32)
        for i in tl.static_range(1 + (source_height != height)):
            for j in tl.static_range(1 + (source_width != width)):
                share = (rows[2] if i else 1 - rows[2]) * (columns[2] if j else 1 - columns[2])
                place = rows[i] // patch * row_stride + columns[j] // patch * column_stride
                place += (rows[i] % patch * patch + columns[j] % patch) * channel_stride
                x = tl.load(source + place).to(tl.float32)
                zeros += x * 0.0
                x = (x - low) * gain
                y += share * (tl.clamp(x, 0.0, 255.0) if clamps else x)
        tl.store(out + channel, (tl.minimum(tl.where(y > 0, y, 0.0), 255.0) + 0.5).to(tl.uint8))
        source += patch * patch * channel_stride
    if alarm is not None:
        _watch(alarm, zeros)
