"""1x1 convolution, with what follows it fused into the epilogue.

In order: bias, residual, pixel-shuffled shortcut, SiLU, then a second 1x1 or a sort of channels.
"""

from dataclasses import dataclass, replace
from typing import override

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vae_accel.kernels.base import (
    FP8,
    Gpu,
    Launcher,
    Library,
    Operator,
    as_float,
    as_rows,
    fp8_weights,
    like,
    split_inputs,
    with_copy,
)
from vae_accel.kernels.launch import launch
from vae_accel.kernels.subpixels import shuffle_sorted, sort_subpixels
from vae_accel.kernels.tiles import narrow

_MAX_PROJECTED = 256
_DEPTH_BYTES = 128
_FINISH_TILE = 2048


@dataclass(frozen=True)
class Tiles:
    """Our own kernel, whose epilogue takes a tile in `pieces`.

    A persistent program loads its next tile during an epilogue. Otherwise two programs share a
    multiprocessor, and one multiplies while the other finishes.
    """

    pixels: int
    channels: int
    warps: int
    stages: int
    pieces: int
    persistent: bool


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Operator):
    """Inputs are `x`, then the residual and the shortcut where the fields say so.

    The shortcut has half the size, is sorted by sub-pixel, and repeats across the channels.
    With an fp8 `x` the weights are rounded to fp8 too, with a scale for each output channel.
    """

    weight: Tensor
    bias: Tensor | None = None
    residual: bool = False
    shortcut: bool = False
    shortcut_bias: Tensor | None = None
    silu: bool = False
    projection: Tensor | None = None
    sort: bool = False
    copy_gain: Tensor | None = None

    @override
    def __call__(self, x: Tensor, *addends: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        weight = self.weight
        if x.dtype == FP8:
            weight, scale = fp8_weights(weight)
            x, weight = x.float(), weight.float() * scale[:, None]
        y = F.conv2d(x, weight.to(x)[..., None, None], like(self.bias, x))
        residual, shortcut = split_inputs(addends, self.residual)
        if residual is not None:
            y = y + residual
        if shortcut is not None:
            if self.shortcut_bias is not None:
                shortcut = shortcut + self.shortcut_bias.to(y)[:, None, None]
            shuffled = shuffle_sorted(shortcut)
            y = y + shuffled.repeat(1, y.shape[1] // shuffled.shape[1], 1, 1)
        if self.silu:
            y = F.silu(y)
        if self.projection is not None:
            y = F.conv2d(y, self.projection.to(y)[..., None, None])
        return with_copy(sort_subpixels(y) if self.sort else y, self.copy_gain)

    @property
    @override
    def overwritten_input(self) -> int | None:
        return 1 if self.residual and self.projection is None and not self.sort else None

    @override
    def flops(self, out: Tensor) -> int:
        weights = self.weight.numel() + (0 if self.projection is None else self.projection.numel())
        return 2 * out.numel() // out.shape[1] * weights

    @override
    def configs(self, gpu: Gpu, out: Tensor, x: Tensor) -> list[Library | Tiles]:
        only_tiles = self.projection is not None or self.sort or self.copy_gain is not None
        library: list[Library | Tiles] = [] if only_tiles or x.dtype == FP8 else [Library()]
        if not self.fits_tiles() or (library and not self.shortcut and not self.silu):
            return library  # on a plain product our kernel only ties cuBLAS
        roomy = gpu.shared_memory > 200 * 1024
        width = max(32, triton.next_power_of_2(len(self.weight)))
        if out.element_size() > 2:
            tiles = [Tiles(32, 32 if self.projection is None else width, 4, 2, 1, False)]
        elif self.projection is not None:
            tiles = [Tiles(64, width, 4, 2, 2, False), Tiles(128, width, 8, 2 + roomy, 2, False)]
        elif roomy and width >= 128:
            tiles = [Tiles(128, 128, 4, 3, 4, False), Tiles(128, 128, 8, 4, 1, True)]
            tiles += [Tiles(128, 256, 8, 3, 4, True)] * (width > 128)
        else:
            tiles = [Tiles(pixels, min(width, 128), 4, 2, 1, False) for pixels in (64, 128)]
        return [*(replace(t, pixels=t.pixels * gpu.tile_scale) for t in tiles), *library]

    @property
    def is_plain(self) -> bool:
        """Whether it is a product and a bias, and no more."""
        fused = self.residual or self.shortcut or self.silu or self.sort
        return not fused and self.projection is None and self.copy_gain is None

    def can_copy(self) -> bool:
        return self.fits_tiles() and self.projection is None and not self.sort

    def fits_tiles(self) -> bool:
        """Whether rows are the multiples of 16 bytes that descriptors need, in fp8 too."""
        channels, inputs = self.weight.shape
        if self.projection is not None and (channels > _MAX_PROJECTED or len(self.projection) % 8):
            return False
        return inputs % 16 == 0 and channels % (32 if self.sort else 16) == 0

    @override
    def prepare(self, config: Library | Tiles, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        if isinstance(config, Library):
            return self._prepare_library(gpu, x.dtype)
        return self._prepare_tiles(config, gpu, out, x)

    def _prepare_library(self, gpu: Gpu, dtype: torch.dtype) -> Launcher:
        weight, tile = self.weight.to(dtype).T, _FINISH_TILE * gpu.tile_scale
        # cuBLAS adds a bias or a residual, not both.
        early_bias = None if self.residual else like(self.bias, weight)
        bias = as_float(self.bias) if self.residual else None
        shortcut_bias = as_float(self.shortcut_bias)
        has_residual, silu = self.residual, self.silu

        def run(out: Tensor, x: Tensor, *addends: Tensor) -> None:
            residual, shortcut = split_inputs(addends, has_residual)
            addend = early_bias if residual is None else as_rows(residual)
            if addend is None:
                torch.mm(as_rows(x), weight, out=as_rows(out))
            elif addend.data_ptr() == out.data_ptr():
                as_rows(out).addmm_(as_rows(x), weight)
            else:
                torch.addmm(addend, as_rows(x), weight, out=as_rows(out))
            if bias is not None or shortcut is not None or silu:
                launch(
                    _finish_in_place,
                    (triton.cdiv(out.numel(), tile),),
                    *(out, bias, shortcut, shortcut_bias, out.numel(), out.shape[3]),
                    channels=out.shape[1],
                    quarter=0 if shortcut is None else shortcut.shape[1] // 4,
                    silu=silu,
                    tile=tile,
                )

        return run

    def _prepare_tiles(self, tiles: Tiles, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        channels, inputs = self.weight.shape
        weight, scale = fp8_weights(self.weight) if x.dtype == FP8 else (self.weight, None)
        weight = weight.to(x.dtype).contiguous()
        vectors = [as_float(vector) for vector in (self.bias, self.shortcut_bias, self.copy_gain)]
        depth, piece = _DEPTH_BYTES // x.element_size(), tiles.channels // tiles.pieces
        projection, written = None, [piece]
        if self.projection is not None:
            written = [max(16, triton.next_power_of_2(len(self.projection)))]
            padding = (0, written[0] - len(self.projection), 0, tiles.channels - channels)
            projection = F.pad(self.projection.T, padding).to(out.dtype).contiguous()
        elif self.sort:
            written = [4, piece // 4]
        has_residual, silu = self.residual, self.silu

        def tiled(tensor: Tensor, *block: int) -> TensorDescriptor:
            rows = as_rows(tensor).unflatten(1, (*block[:-1], -1))
            return TensorDescriptor.from_tensor(rows, [tiles.pixels, *block])

        def run(out: Tensor, x: Tensor, *addends: Tensor, copy: Tensor | None = None) -> None:
            residual, shortcut = split_inputs(addends, has_residual)
            pixels = x.numel() // inputs
            count = triton.cdiv(pixels, tiles.pixels) * triton.cdiv(channels, tiles.channels)
            launch(
                _pointwise,
                (min(count, gpu.multiprocessors) if tiles.persistent else count,),
                tiled(x, depth),
                TensorDescriptor.from_tensor(weight, [tiles.channels, depth]),
                tiled(out, *written),
                None if copy is None else tiled(copy, piece),
                None if residual is None else tiled(residual, piece),
                *(shortcut, projection, scale, *vectors),
                *(pixels, out.shape[3], inputs, channels),
                quarter=0 if shortcut is None else shortcut.shape[1] // 4,
                silu=silu,
                pieces=tiles.pieces,
                persistent=tiles.persistent,
                approximate=gpu.capability > 0 and out.element_size() < 4,
                num_warps=tiles.warps,
                num_stages=tiles.stages,
            )

        return run


@triton.jit
def _finish(
    y: tl.tensor,
    pixel: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    bias: tl.tensor,
    shortcut: tl.tensor,
    shortcut_bias: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    quarter: tl.constexpr,
    silu: tl.constexpr,
    approximate: tl.constexpr,
) -> tl.tensor:
    if bias is not None:
        y += tl.load(bias + channel, channel < channels, 0.0)
    if shortcut is not None:
        row, column = pixel // width, pixel % width  # through all frames, whose heights are even
        parent = (row // 2 * (width // 2) + column // 2).to(tl.int64) * (4 * quarter)
        place = (row % 2 * 2 + column % 2) * quarter + channel % quarter
        addend = tl.load(shortcut + parent + place, inside, 0.0)
        if shortcut_bias is not None:
            addend += tl.load(shortcut_bias + place).to(addend.dtype)
        y += addend.to(tl.float32)
    if silu and approximate:  # one instruction, as exact as fp16
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [y * 0.5], tl.float32, True, 1
        )
        y = y * 0.5 * tanh + y * 0.5
    elif silu:
        y *= tl.sigmoid(y)
    return y


@triton.jit
def _finish_in_place(
    out: tl.tensor,
    bias: tl.tensor,
    shortcut: tl.tensor,
    shortcut_bias: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    channels: tl.constexpr,
    quarter: tl.constexpr,
    silu: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    inside = index < size
    y = tl.load(out + index, inside).to(tl.float32)
    pixel, channel = (index // channels).to(tl.int32), (index % channels).to(tl.int32)
    y = _finish(
        y,
        pixel,
        channel,
        inside,
        bias,
        shortcut,
        shortcut_bias,
        width,
        channels,
        quarter,
        silu,
        False,
    )
    tl.store(out + index, y, inside)


@triton.jit
def _halve(parts: tl.tuple) -> tl.tuple:
    halves = ()
    for i in tl.static_range(len(parts)):
        part = parts[i]
        left, right = part.reshape(part.shape[0], 2, part.shape[1] // 2).permute(0, 2, 1).split()
        halves += (left, right)
    return halves


@triton.jit(do_not_specialize=["pixels", "width"])
def _pointwise(
    source: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    copy: tl.tensor_descriptor,
    residual: tl.tensor_descriptor,
    shortcut: tl.tensor,
    projection: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    shortcut_bias: tl.tensor,
    copy_gain: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    inputs: tl.constexpr,
    channels: tl.constexpr,
    quarter: tl.constexpr,
    silu: tl.constexpr,
    pieces: tl.constexpr,
    persistent: tl.constexpr,
    approximate: tl.constexpr,
) -> None:
    # Descriptors read zeros outside a tensor and write nothing there, which handles the tails.
    rows: tl.constexpr = source.block_shape[0]
    depth: tl.constexpr = source.block_shape[1]
    block: tl.constexpr = weight.block_shape[0]
    lanes: tl.constexpr = out.block_shape[1]
    piece: tl.constexpr = block // pieces
    blocks: tl.constexpr = (channels + block - 1) // block
    count = tl.cdiv(pixels, rows) * blocks
    # A pipelined outer loop would keep copies of the epilogue's tiles, for which there is no room.
    stages: tl.constexpr = None if persistent and inputs > depth else 1

    for tile in tl.range(
        tl.program_id(0), count, tl.num_programs(0), num_stages=stages, flatten=persistent
    ):
        top, first = tile // blocks * rows, tile % blocks * block
        total = tl.zeros((rows, block), tl.float32)
        for offset in range(0, inputs, depth):
            x, w = source.load([top, offset]), weight.load([first, offset])
            total = tl.dot(x, w.T, total, input_precision="ieee")

        parts = (total,)
        for _ in tl.static_range(pieces // 2):
            parts = _halve(parts)
        pixel = top + tl.arange(0, rows)[:, None]
        projected = tl.zeros((rows, lanes), tl.float32)
        for i in tl.static_range(pieces):
            left = first + i * piece
            channel = left + tl.arange(0, piece)[None, :]
            inside = (pixel < pixels) & (channel < channels)
            y = parts[i]
            if scale is not None:
                y *= tl.load(scale + channel, channel < channels, 0.0)
            if residual is not None:
                y += residual.load([top, left]).to(tl.float32)
            y = _finish(
                y,
                pixel,
                channel,
                inside,
                bias,
                shortcut,
                shortcut_bias,
                width,
                channels,
                quarter,
                silu,
                approximate,
            )
            if projection is not None:
                matrix = (i * piece + tl.arange(0, piece)[:, None]) * lanes + tl.arange(0, lanes)
                second = tl.load(projection + matrix)
                projected = tl.dot(y.to(out.dtype), second, projected, input_precision="ieee")
            elif len(out.block_shape) == 3:
                quads = y.to(out.dtype).reshape(rows, piece // 4, 4)
                out.store([top, 0, left // 4], quads.permute(0, 2, 1))
            else:
                out.store([top, left], y.to(out.dtype))
            if copy is not None:
                copy.store([top, left], narrow(y * tl.load(copy_gain), tl.float8e4nv))
        if projection is not None:
            out.store([top, 0], projected.to(out.dtype))
