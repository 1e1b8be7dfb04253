"""Grouped 3x3 convolution, with a LeakyReLU on either side."""

from dataclasses import dataclass
from typing import override

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from vae_accel.graph.groups import merge_groups
from vae_accel.kernels.base import Gpu, Launcher, Operator, narrowed
from vae_accel.kernels.launch import launch
from vae_accel.kernels.tiles import leaky, narrow

MAX_GROUP = 32
_GROUPS = 4
_LANES = 16


@dataclass(frozen=True)
class Walk:
    """A program computes `group_count` groups over a strip that is `16 * columns` pixels wide."""

    columns: int
    stages: int
    programs_per_multiprocessor: int
    group_count: int = _GROUPS


def why_unsupported(weight: Tensor, groups: int) -> str | None:
    outputs, group = weight.shape[:2]
    if outputs != groups * group:
        return "its groups change width"
    if group > MAX_GROUP:
        return f"its groups hold {group} channels, and the kernel takes up to {MAX_GROUP}"
    return None


def pack_groups(weight: Tensor) -> tuple[Tensor, int]:
    """Weights as `[group, tap, in, out]`, padded to a matrix tile, and the channels in a group."""
    weight = merge_groups(weight, 16)
    group = weight.shape[1]
    packed = weight.view(-1, group, group, 9).permute(0, 3, 2, 1)
    padding = max(16, triton.next_power_of_2(group)) - group
    return F.pad(packed, (0, padding, 0, padding)).contiguous(), group


@dataclass(frozen=True, eq=False, repr=False)
class GroupedConv(Operator):
    weight: Tensor
    bias: Tensor
    slope_before: float | None = None
    slope_after: float | None = None
    fp8_output: bool = False

    @override
    def __call__(self, x: Tensor) -> Tensor:
        if self.slope_before is not None:
            x = F.leaky_relu(x, self.slope_before)
        groups = x.shape[1] // self.weight.shape[1]
        x = F.conv2d(x, self.weight.to(x), self.bias.to(x), padding=1, groups=groups)
        if self.slope_after is not None:
            x = F.leaky_relu(x, self.slope_after)
        return narrowed(x) if self.fp8_output else x

    @override
    def flops(self, out: Tensor) -> int:
        return 2 * out.numel() * self.weight[0].numel()

    @override
    def configs(self, gpu: Gpu, out: Tensor, x: Tensor) -> list[Walk]:
        if x.element_size() > 2 or self.weight.shape[1] > 16:
            # Shared memory holds nine filter matrices per group, and inputs as large as three more.
            matrix_bytes = x.element_size() * (16 if self.weight.shape[1] <= 16 else MAX_GROUP) ** 2
            fits = 12 * matrix_bytes * _GROUPS <= gpu.shared_memory
            group_count = _GROUPS if fits else 1
            return [Walk(1, stages=2, programs_per_multiprocessor=4, group_count=group_count)]
        # A deep pipeline matters most: it is what keeps enough loads in flight.
        columns, stages = (2, 5) if x.shape[3] > _LANES else (1, 8)
        return [Walk(columns, stages, programs) for programs in (2, 3, 8)]

    @override
    def prepare(self, config: Walk, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        frames, channels, height, width = out.shape
        weight, group = pack_groups(self.weight)
        weight = weight.to(x.dtype)
        bias, before, after = self.bias.float(), self.slope_before, self.slope_after
        lanes = _LANES * min(gpu.tile_scale, 8)
        strips = triton.cdiv(len(weight), config.group_count)
        strips *= triton.cdiv(width, lanes * config.columns)
        programs = gpu.multiprocessors * config.programs_per_multiprocessor
        rows = triton.cdiv(height, max(1, programs // (strips * frames)))

        def run(out: Tensor, x: Tensor) -> None:
            launch(
                _grouped,
                (strips, triton.cdiv(height, rows), len(x)),
                *(x, weight, bias, out, height, width, channels, rows),
                group=group,
                padded=weight.shape[-1],
                groups=config.group_count,
                lanes=lanes,
                columns=config.columns,
                slope_before=before,
                slope_after=after,
                stages=config.stages,
                num_warps=_GROUPS,
            )

        return run


@triton.jit(do_not_specialize=["height", "width", "rows"])
def _grouped(
    source: tl.tensor,
    weight: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    rows: tl.tensor,
    group: tl.constexpr,
    padded: tl.constexpr,
    groups: tl.constexpr,
    lanes: tl.constexpr,
    columns: tl.constexpr,
    slope_before: tl.constexpr,
    slope_after: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    # The warps divide the groups. Each input row is read once, into three rolling accumulators.
    # A lane owns adjacent columns, so that n outputs cost n + 2 loads.
    chunks = tl.cdiv(channels, groups * group)
    first_group = tl.program_id(0) % chunks * groups
    first_column = tl.program_id(0) // chunks * (lanes * columns)
    top = tl.program_id(1) * rows

    own_group = first_group + tl.arange(0, groups)[:, None, None]
    exists = own_group * group < channels
    inner = tl.arange(0, padded)
    matrix = inner[None, :, None] * padded + inner[None, None, :]
    taps = ()
    for tap in tl.static_range(9):
        taps += (tl.load(weight + (own_group * 9 + tap) * padded * padded + matrix, exists, 0.0),)
    bias = tl.load(biases + own_group * group + inner, exists & (inner < group), 0.0)
    bias = tl.broadcast_to(bias, (groups, lanes, padded))
    above = ()
    for _ in tl.static_range(columns):
        above += (bias,)
    level = above

    # Memory is addressed as [lane, channel], so that a warp moves whole cache lines.
    slot = tl.arange(0, groups * padded)[None, :]
    column = first_column + tl.arange(0, lanes)[:, None] * columns
    if group == padded:
        channel = first_group * group + slot
    else:
        channel = (first_group + slot // padded) * group + slot % padded
        channel = tl.where(slot % padded < group, channel, channels)
    room = tl.where(channel < channels, width - column, -1)
    pitch = width.to(tl.int64) * channels
    corner = tl.program_id(2) * pitch * height + column * channels + channel

    for row in tl.range(top - 1, tl.minimum(top + rows, height) + 1, num_stages=stages):
        reach = tl.where((row >= 0) & (row < height), room, -1)
        inputs = ()
        for j in tl.static_range(columns + 2):
            pointer = source + corner + row * pitch + (j - 1) * channels
            tile = tl.load(pointer, (column + j > 0) & (j <= reach), 0.0)
            inputs += (leaky(tile.reshape(lanes, groups, padded).permute(1, 0, 2), slope_before),)
        next_above, next_level = (), ()
        for j in tl.static_range(columns):
            done, middle, new = above[j], level[j], bias
            for dx in tl.static_range(3):
                done = tl.dot(inputs[j + dx], taps[6 + dx], done, input_precision="ieee")
                middle = tl.dot(inputs[j + dx], taps[3 + dx], middle, input_precision="ieee")
                new = tl.dot(inputs[j + dx], taps[dx], new, input_precision="ieee")
            y = leaky(done.to(weight.dtype.element_ty), slope_after)
            y = narrow(y.permute(1, 0, 2).reshape(lanes, groups * padded), out.dtype.element_ty)
            tl.store(
                out + corner + (row - 1) * pitch + j * channels, y, j < tl.where(row > top, room, 0)
            )
            next_above += (middle,)
            next_level += (new,)
        above, level = next_above, next_level
