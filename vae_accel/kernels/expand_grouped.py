"""A 1x1 expansion and its grouped 3x3 in one Hopper kernel: the wide tensor is never written.

A warp owns one group. Its 16 expanded channels of 64 pixels come from `wgmma`, are transposed by
`movmatrix`, and enter the 3x3's `mma` without leaving registers. Two warpgroups share the input
rows, which a third partition fetches. They run out of step, so that one multiplies while the
other converts.
"""

from dataclasses import dataclass
from typing import cast, override

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vae_accel.kernels.base import FP8, Gpu, Launcher, Operator, fp8_weights
from vae_accel.kernels.compat import tma_load
from vae_accel.kernels.grouped import GroupedConv, pack_groups
from vae_accel.kernels.launch import launch
from vae_accel.kernels.pointwise import Pointwise

_STRIP = 64  # columns, of which the outer two only feed their neighbours
_PROGRAM_CHANNELS = 128
_REGISTER_BYTES = 512  # of one channel's weights fit in registers, and as many in shared memory

_SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))
_PIXELS = gl.constexpr(gl.DotOperandLayout(0, _SUMS.value, 2))
_TAPS = gl.constexpr(gl.DotOperandLayout(1, _SUMS.value, 2))
_LINES = gl.constexpr(gl.BlockedLayout([1, 1, 8], [4, 4, 2], [1, 4, 1], [2, 0, 1]))
_STORED = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 0, 1], [0, 0, 2], [0, 8, 0]],
        [[0, 0, 4], [0, 0, 8], [0, 1, 0], [0, 2, 0], [0, 4, 0]],
        [[1, 0, 0], [2, 0, 0]],
        [],
        [4, 16, 16],
    )
)


@dataclass(frozen=True)
class Stores:
    """Straight from registers, or regrouped through shared memory into whole cache lines."""

    lines: bool


@dataclass(frozen=True, eq=False, repr=False)
class ExpandGrouped(Operator):
    expand: Pointwise
    grouped: GroupedConv

    @override
    def __call__(self, x: Tensor) -> Tensor:
        return self.grouped(cast(Tensor, self.expand(x)))

    def fits(self, gpu: Gpu, x: Tensor) -> bool:
        row_bytes = x.shape[1] * x.element_size()
        return (
            gpu.capability == 90
            and x.dtype in (torch.float16, FP8)
            and row_bytes % 16 == 0
            and row_bytes <= 2 * _REGISTER_BYTES
            and x.shape[3] >= _STRIP
            and self.grouped.weight.shape[1] == 16
            and None not in (self.grouped.slope_before, self.grouped.slope_after)
        )

    @override
    def weights(self) -> list[Tensor]:
        return self.expand.weights() + self.grouped.weights()

    @override
    def flops(self, out: Tensor) -> int:
        return self.expand.flops(out) + self.grouped.flops(out)

    @override
    def configs(self, gpu: Gpu, out: Tensor, x: Tensor) -> list[Stores]:
        return [Stores(lines=False), Stores(lines=True)]

    @override
    def prepare(self, config: Stores, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        inputs, height, width = x.shape[1:]
        channels, size = out.shape[1], x.element_size()
        depth = min(max(128, triton.next_power_of_2(inputs * size)), _REGISTER_BYTES) // size
        parts, chunks = triton.cdiv(inputs, depth), triton.cdiv(channels, _PROGRAM_CHANNELS)
        spare = chunks * _PROGRAM_CHANNELS - channels

        expand = F.pad(self.expand.weight, (0, parts * depth - inputs, 0, spare))
        affine = torch.zeros(len(expand), 2, device=expand.device)
        expand, affine[:, 0] = fp8_weights(expand) if x.dtype == FP8 else (expand.half(), 1)
        if self.expand.bias is not None:
            affine[:channels, 1] = self.expand.bias
        # In this order of output channels, a thread's results are four adjacent ones.
        order = [o // 2 % 4 * 4 + o // 8 * 2 + o % 2 for o in range(16)]
        taps, _ = pack_groups(F.pad(self.grouped.weight, (0, 0, 0, 0, 0, 0, 0, spare)))
        taps = taps[..., order].half().contiguous()
        bias = F.pad(self.grouped.bias, (0, spare)).view(-1, 16)[:, order].float().contiguous()

        before, after = self.grouped.slope_before, self.grouped.slope_after
        strips = triton.cdiv(width - 2, _STRIP - 2)
        layout = gl.NVMMASharedLayout(128, 8 * size, rank=3)

        def run(out: Tensor, x: Tensor) -> None:
            total = len(x) * strips * (height + 1)
            share = triton.cdiv(total, max(1, gpu.multiprocessors // chunks))
            # Tile column 8t + q is pixel 8q + t, so that a thread holds a run of adjacent pixels.
            shape = [len(x) * height * width - 56, 8, inputs]
            rows = TensorDescriptor(x, shape, [inputs, 8 * inputs, 1], [8, 8, depth], layout)
            launch(
                _expand_grouped,
                (chunks, triton.cdiv(total, share)),
                *(rows, expand, affine, taps, bias, out, height, width, strips, share, total),
                channels=channels,
                parts=parts,
                before=before,
                after=after,
                lines=config.lines,
                num_warps=4,
            )

        return run


@gluon.jit
def _locate(step: gl.tensor, height: gl.tensor, width: gl.tensor, strips: gl.tensor) -> gl.tuple:
    """Strips are walked one after another, each ending in a row of padding.

    Returns the step's row, its strip's left column, and the index of the strip's first pixel.
    """
    strip = step // (height + 1)
    left = gl.minimum(strip % strips * 62, width - 64)
    return step % (height + 1), left, strip // strips * height * width + left


@gluon.jit
def _span(share: gl.tensor, total: gl.tensor) -> gl.tuple:
    """The steps that this program reads: its share, and one more at either end."""
    start = gl.program_id(1) * share
    return gl.maximum(start - 1, 0), gl.minimum(start + share + 1, total)


@gluon.jit
def _fetch(rows: gl.base_value, ring: gl.tuple, geometry: gl.tuple, parts: gl.constexpr) -> None:
    buffers, filled, emptied = ring
    height, width, strips, share, total = geometry
    stages: gl.constexpr = buffers.shape[0]
    first, last = _span(share, total)
    for step in range(first, last):
        row, _, corner = _locate(step, height, width, strips)
        pixel = corner + gl.minimum(row, height - 1) * width
        for part in gl.static_range(parts):
            turn = (step - first) * parts + part
            slot = turn % stages
            mbarrier.wait(emptied.index(slot), (turn // stages & 1) ^ 1)
            mbarrier.expect(filled.index(slot), rows.block_type.nbytes)
            tma_load(
                rows, [pixel, 0, part * buffers.shape[3]], filled.index(slot), buffers.index(slot)
            )


@gluon.jit
def _axes(layout: gl.constexpr) -> gl.tuple:
    group = gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None, None]
    row = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :, None]
    column = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]
    return group, row, column


@gluon.jit
def _activate(x: gl.tensor, slope: gl.constexpr) -> gl.tensor:
    """Round to fp16 and apply LeakyReLU, two values an instruction."""
    code: gl.constexpr = """{.reg .b32 h, s; cvt.rn.f16x2.f32 h, $2, $1; cvt.rn.f16x2.f32 s, $4, $3;
        mul.f16x2 s, h, s; max.f16x2 $0, h, s;}"""
    slopes = gl.full(x.shape, slope, gl.float32, x.type.layout)
    return gl.inline_asm_elementwise(code, "=r,f,f,f,f", [x, slopes], gl.float16, True, 2)


@gluon.jit
def _to_fp8(x: gl.tensor) -> gl.tensor:
    """As `tiles.narrow`, which compiles to twice the instructions here. 0x5890 is 146."""
    code: gl.constexpr = """{.reg .b32 k, z, a, b; .reg .b16 l, h;
        mov.b32 k, 0x58905890; mov.b32 z, 0;
        mul.f16x2 a, $1, k; fma.rn.f16x2 a, a, z, $1; cvt.rn.satfinite.e4m3x2.f16x2 l, a;
        mul.f16x2 b, $2, k; fma.rn.f16x2 b, b, z, $2; cvt.rn.satfinite.e4m3x2.f16x2 h, b;
        mov.b32 $0, {l, h};}"""
    return gl.inline_asm_elementwise(code, "=r,r,r", [x], gl.float8e4nv, True, 4)


@gluon.jit
def _columns(expanded: gl.tensor) -> gl.tuple:
    """`[channel, pixel]` as six `[group, lane, channel]`: each lane's four pixels, and neighbours.

    Lane `8h + q` holds pixels `8q + 4h` to `8q + 4h + 3`. Beyond the strip there are zeros.
    """
    transpose: gl.constexpr = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    tiles = gl.inline_asm_elementwise(transpose, "=r,r", [expanded], gl.float16, False, 2)
    tiles = tiles.reshape([4, 2, 8, 2, 2, 2, 8]).permute([0, 3, 2, 1, 6, 4, 5])
    even, odd = gl.split(tiles.reshape([4, 16, 16, 2, 2]))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    first = gl.convert_layout(first, _PIXELS, assert_trivial=True)
    second = gl.convert_layout(second, _PIXELS, assert_trivial=True)
    third = gl.convert_layout(third, _PIXELS, assert_trivial=True)
    fourth = gl.convert_layout(fourth, _PIXELS, assert_trivial=True)
    # Adding zero copies a register once. The assembler would repeat a plain move at every use.
    from_left: gl.constexpr = """{.reg .pred p; .reg .b32 z; mov.b32 z, 0;
        shfl.sync.up.b32 $0|p, $3, 4, 0, -1; @!p mov.b32 $0, 0; add.f16x2 $1, $2, z;}"""
    from_right: gl.constexpr = """{.reg .pred p; .reg .b32 z; mov.b32 z, 0;
        shfl.sync.down.b32 $1|p, $2, 4, 31, -1; @!p mov.b32 $1, 0; add.f16x2 $0, $3, z;}"""
    left = gl.inline_asm_elementwise(from_left, "=&r,=&r,r,r", [fourth], gl.float16, False, 4)
    right = gl.inline_asm_elementwise(from_right, "=&r,=&r,r,r", [first], gl.float16, False, 4)
    return left, first, second, third, fourth, right


@gluon.jit
def _expand(ring: gl.tuple, index: gl.tensor, weights: gl.tuple, layout: gl.constexpr) -> gl.tensor:
    buffers, filled, emptied = ring
    stages: gl.constexpr = buffers.shape[0]
    product = gl.zeros([64, 64], gl.float32, layout)
    for part in gl.static_range(len(weights)):
        turn = index * len(weights) + part
        mbarrier.wait(filled.index(turn % stages), turn // stages & 1)
        pixels = buffers.index(turn % stages).reshape([64, buffers.shape[3]]).permute([1, 0])
        product = warpgroup_mma(weights[part], pixels, product, use_acc=part > 0, is_async=True)
    product = warpgroup_mma_wait(0, [product])
    for part in gl.static_range(len(weights)):
        mbarrier.arrive(emptied.index((index * len(weights) + part) % stages))
    return product


@gluon.jit
def _convolve(
    ring: gl.tuple,
    deep: gl.shared_memory_descriptor,
    pointers: gl.tuple,
    geometry: gl.tuple,
    half: gl.constexpr,
    channels: gl.constexpr,
    parts: gl.constexpr,
    before: gl.constexpr,
    after: gl.constexpr,
    lines: gl.constexpr,
) -> None:
    buffers = ring[0]
    expand, affine, tap_weights, biases, out = pointers
    height, width, strips, share, total = geometry
    depth: gl.constexpr = buffers.shape[3]
    packing: gl.constexpr = 32 // buffers.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 8 * packing])
    operand: gl.constexpr = gl.DotOperandLayout(0, layout, packing)
    channel = gl.program_id(0) * 128 + half * 64

    expand += (channel + gl.arange(0, 64, gl.SliceLayout(1, operand)))[:, None] * (parts * depth)
    expand += gl.arange(0, depth, gl.SliceLayout(0, operand))[None, :]
    if parts > 1:
        deep.index(half).store(gl.load(expand + depth))
        fence_async_shared()
        weights = (gl.load(expand), deep.index(half))
    else:
        weights = (gl.load(expand),)
    affine += 2 * (channel + gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None])
    scale, shift = gl.load(affine), gl.load(affine + 1)
    group, inner, outer = _axes(_TAPS)
    tap_weights += (channel // 16 + group) * (9 * 256) + inner * 16 + outer
    taps = ()
    for tap in gl.static_range(9):
        taps += (gl.load(tap_weights + tap * 256),)
    group, lane, outer = _axes(_SUMS)
    # Loaded once for every register, or the assembler would copy it anew before each product.
    bias = gl.load(biases + channel + group * 16 + outer + 0 * lane, volatile=True)
    stored: gl.constexpr = _LINES if lines else _STORED
    group, lane, outer = _axes(stored)
    column = lane % 8 * 8 + lane // 8 * 4
    out += column * channels + channel + group * 16 + outer
    if channels % 128:  # spare groups are computed and never stored
        column = gl.where(channel + group * 16 < channels, column, 64)

    above, level = (bias, bias, bias, bias), (bias, bias, bias, bias)
    first, last = _span(share, total)
    row, left, corner = _locate(first, height, width, strips)
    for index in range(last - first):
        product = _expand(ring, index, weights, layout)
        keep = (row < height).to(gl.float32)
        expanded = _activate(product * (scale * keep) + shift * keep, before)
        inputs = _columns(expanded)

        ready = (row > 0) & (first + index > gl.program_id(1) * share)
        lowest = gl.where(left == 0, 0, 1)
        highest = gl.where(ready, gl.where(left == width - 64, 63, 62), -1)
        target = out + (corner + (row - 1) * width).to(gl.int64) * channels
        next_above, next_level = (), ()
        for j in gl.static_range(4):
            done, middle, new = above[j], level[j], bias
            for dx in gl.static_range(3):
                done = mma_v2(inputs[j + dx], taps[6 + dx], done)
                middle = mma_v2(inputs[j + dx], taps[3 + dx], middle)
                new = mma_v2(inputs[j + dx], taps[dx], new)
            y = _activate(done, after)
            y = y.reshape([4, 16, 2, 4, 2]).permute([0, 1, 3, 2, 4]).reshape([4, 16, 16])
            y = gl.convert_layout(y, stored)
            if out.dtype.element_ty == gl.float8e4nv:
                y = _to_fp8(y)
            gl.store(target + j * channels, y, (column + j >= lowest) & (column + j <= highest))
            next_above += (middle,)
            next_level += (new,)
        above, level = next_above, next_level

        row += 1
        if row > height:
            row, left, corner = _locate(first + index + 1, height, width, strips)


@gluon.jit(do_not_specialize=["height", "width", "strips", "share", "total"])
def _expand_grouped(
    rows: gl.base_value,
    expand: gl.tensor,
    affine: gl.tensor,
    taps: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    height: gl.tensor,
    width: gl.tensor,
    strips: gl.tensor,
    share: gl.tensor,
    total: gl.tensor,
    channels: gl.constexpr,
    parts: gl.constexpr,
    before: gl.constexpr,
    after: gl.constexpr,
    lines: gl.constexpr,
) -> None:
    depth: gl.constexpr = rows.block_type.shape[2]
    stages: gl.constexpr = 4
    buffers = gl.allocate_shared_memory(rows.dtype, [stages, 8, 8, depth], rows.layout)
    swizzle: gl.constexpr = gl.NVMMASharedLayout(128, rows.dtype.primitive_bitwidth, rank=2)
    deep = gl.allocate_shared_memory(rows.dtype, [2, 64, depth if parts > 1 else 128], swizzle)
    filled = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(stages):
        mbarrier.init(filled.index(slot), 1)
        mbarrier.init(emptied.index(slot), 2)
    ring = (buffers, filled, emptied)
    pointers = (expand, affine, taps, bias, out)
    geometry = (height, width, strips, share, total)
    gl.warp_specialize(
        [
            (_convolve, (ring, deep, pointers, geometry, 0, channels, parts, before, after, lines)),
            (_convolve, (ring, deep, pointers, geometry, 1, channels, parts, before, after, lines)),
            (_fetch, (rows, ring, geometry, parts)),
        ],
        [4, 1],
        [240, 24],
    )
