"""Dense 3x3 convolution, with a nearest doubling before it and an epilogue after it.

In order: bias, residual, activation, then the moments that a GroupNorm will need.
"""

from dataclasses import dataclass
from typing import override

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vae_accel.graph.nearest import subpixel_weights
from vae_accel.graph.program import channels_last
from vae_accel.kernels.base import (
    FP8,
    Gpu,
    Launcher,
    Library,
    Operator,
    activated,
    as_float,
    fp8_weights,
    like,
    split_inputs,
)
from vae_accel.kernels.dense_hopper import Patches, convolve, patch_configs
from vae_accel.kernels.launch import launch
from vae_accel.kernels.moments import (
    COLUMNS,
    ROWS,
    TILE_COLUMNS,
    TILE_ROWS,
    locate_tile,
    moments_of,
    store_moments,
    tile_count,
)
from vae_accel.kernels.packing import packed_weights
from vae_accel.kernels.tiles import activate

MIN_OUTPUTS = 16
_DEPTH_BYTES = 128
_FINISH_CHANNELS = 64


@dataclass(frozen=True)
class Windows:
    """Our own kernel: a product for each tap, over a shifted window of the input."""

    channels: int
    warps: int
    stages: int


type Config = Library | Windows | Patches


@dataclass(frozen=True, eq=False, repr=False)
class Dense(Operator):
    """With an fp8 `x` the weights are rounded to fp8 too, with a scale for each output channel.

    A `shortcut` adds `x` with each channel repeated, pixel-shuffled to the doubled size.
    With a 3-D `weight` the frames are in order, and a second input has those before them.
    """

    weight: Tensor
    bias: Tensor | None = None
    doubles: bool = False
    shortcut: bool = False
    residual: bool = False
    activation: str | None = None
    moments: bool = False

    @override
    def __call__(self, x: Tensor, *others: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        weight, (history, residual) = self._phases(), split_inputs(others, self.past > 0)
        if x.dtype == FP8:
            rounded, scale = fp8_weights(weight.flatten(1))
            x, weight = x.float(), (rounded.float() * scale[:, None]).view_as(weight)
        y = _convolved(x, weight.to(x), like(history, x))
        if self.doubles:
            height, width = x.shape[2:]
            parts = [
                part[..., i // 2 : i // 2 + height, i % 2 : i % 2 + width]
                for i, part in enumerate(y.chunk(4, 1))
            ]
            y = F.pixel_shuffle(torch.stack(parts, 2).flatten(1, 2), 2)
        if (bias := like(self.bias, y)) is not None:
            y = y + bias[:, None, None]
        y = activated(y if residual is None else y + residual, self.activation)
        return (y, moments_of(y, 1 + self.doubles)) if self.moments else y

    @property
    def past(self) -> int:
        """How many earlier frames each one sees."""
        return self.weight.shape[2] - 1 if self.weight.ndim == 5 else 0

    def _phases(self) -> Tensor:
        if not self.doubles:
            return self.weight
        phases, (outputs, inputs) = subpixel_weights(self.weight), self.weight.shape[:2]
        if self.shortcut:
            row = torch.arange(4 * outputs, device=phases.device)
            phase, channel = row // outputs, row % outputs
            source = (4 * channel + phase) // (4 * outputs // inputs)
            phases[row, source, 1 - phase // 2, 1 - phase % 2] += 1
        return phases

    def fits_windows(self) -> bool:
        """Whether rows are the multiples of 16 bytes that descriptors need, in fp8 too."""
        return self.weight.shape[1] % 32 == 0 and len(self.weight) >= MIN_OUTPUTS

    @override
    def flops(self, out: Tensor) -> int:
        return 2 * out.numel() * self.weight.shape[1] * (4 if self.doubles else 9) * (1 + self.past)

    @override
    def configs(self, gpu: Gpu, out: Tensor, x: Tensor) -> list[Config]:
        library: list[Config] = [] if x.dtype == FP8 else [Library()]
        if not self.fits_windows() or x.element_size() > 2:
            return library
        patches = patch_configs(gpu, out, x, self.moments)
        # With these, cuDNN needs a copy of the result or the input, which would add to the peak.
        library = [*([] if patches and (self.doubles or self.past) else library), *patches]
        if len(self.weight) <= 64:
            return [*library, Windows(64, 4, 3)]
        if gpu.shared_memory < 200 * 1024:
            return [*library, Windows(128, 8, 3)]
        width = len(self.weight)
        others = [Windows(256, 8, 4)] * (width > 128) + [Windows(64, 4, 4)] * (width % 128 == 64)
        return [*library, Windows(128, 4, 3 if self.weight.shape[1] % 64 == 0 else 6), *others]

    @override
    def prepare(self, config: Config, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        channels, (inputs, height, width) = len(self.weight), x.shape[1:]
        weight, bias, scale, step = self._phases(), as_float(self.bias), None, 1 + self.doubles
        if isinstance(config, Patches) and config.pack > 1:
            weight = packed_weights(weight, config.pack)
            bias = None if bias is None else bias.repeat(config.pack)
        if isinstance(config, Library):
            weight = channels_last(weight.to(x.dtype))
        else:
            weight = weight.movedim(1, -1).flatten(1)
            weight, scale = fp8_weights(weight) if x.dtype == FP8 else (weight.to(x.dtype), None)
        depth = min(inputs & -inputs, _DEPTH_BYTES // x.element_size())
        activation, past = self.activation, self.past

        def in_patches(out: Tensor, x: Tensor, *others: Tensor, copy: Tensor | None = None) -> None:
            assert isinstance(config, Patches)
            history, residual = split_inputs(others, past > 0)
            convolve(
                config, gpu, (x, history, weight), (scale, bias), residual, out, copy, activation
            )

        if isinstance(config, Patches):
            return in_patches
        windows = config if isinstance(config, Windows) else Windows(_FINISH_CHANNELS, 4, 1)
        slots = tile_count(height, width) * step * step
        grid = (slots * triton.cdiv(channels, windows.channels),)

        def windows_of(frames: Tensor) -> TensorDescriptor:
            block = [1, TILE_ROWS, TILE_COLUMNS, depth]
            return TensorDescriptor.from_tensor(frames.permute(0, 2, 3, 1), block)

        def run(out: Tensor, x: Tensor, *others: Tensor, copy: Tensor | None = None) -> None:
            history, residual = split_inputs(others, past > 0)
            operands: list[TensorDescriptor | None] = [None] * 3
            convolved = None
            if isinstance(config, Windows):
                taps = TensorDescriptor.from_tensor(weight, [windows.channels, depth])
                operands = [windows_of(x), None if history is None else windows_of(history), taps]
            elif step == 2 or past:
                convolved = channels_last(_convolved(x, weight, history))
            else:
                convolved = _convolve(x, weight, out)
            unchanged = convolved is out and bias is None and residual is None and not activation
            if not unchanged or copy is not None:
                launch(
                    _dense,
                    (*grid, len(x)),
                    *(
                        *operands,
                        convolved,
                        scale,
                        bias,
                        residual,
                        None if unchanged else out,
                        copy,
                    ),
                    *(height, width, slots, inputs, channels),
                    step=step,
                    past=past,
                    block=windows.channels,
                    activation=activation,
                    num_warps=windows.warps,
                    num_stages=windows.stages,
                )

        return run


def _convolved(x: Tensor, weight: Tensor, history: Tensor | None) -> Tensor:
    if history is None:
        return F.conv2d(x, weight, padding=1)
    clip = torch.cat([history, x])[None].transpose(1, 2)
    return F.conv3d(clip, weight, padding=(0, 1, 1))[0].transpose(0, 1)


def _convolve(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    if not x.is_cuda or 1 in x.shape[1:]:  # where cuDNN might choose the other layout
        return out.copy_(F.conv2d(x, weight, padding=1))
    ones, search = [1, 1], torch.backends.cudnn.benchmark
    torch.ops.aten.cudnn_convolution.out(
        x, weight, ones, ones, ones, 1, search, False, False, out=out
    )
    return out


@triton.jit
def _accumulate(
    y: tl.tensor,
    source: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    frame: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    place: tl.tuple,
    inputs: tl.constexpr,
    size: tl.constexpr,
) -> tl.tensor:
    """The weight's temporal slices from `start` to `stop`, on the frames that far after `frame`."""
    depth: tl.constexpr = weight.block_shape[1]
    span: tl.constexpr = size * size * inputs
    first, top, left = place
    for offset in range(start * span, stop * span, depth):
        tap = offset % span // inputs
        corner = [frame + offset // span, top + tap // size, left + tap % size, offset % inputs]
        # As the left operand a window would go through registers, which Triton 3.6 overwrites
        # while Hopper's asynchronous products still read them.
        window = source.load(corner).reshape(ROWS * COLUMNS, depth)
        y = tl.dot(weight.load([first, offset]), window.T, y)
    return y


@triton.jit(do_not_specialize=["height", "width", "slots"])
def _dense(
    source: tl.tensor_descriptor,
    history: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    convolved: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    moments: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    slots: tl.tensor,
    inputs: tl.constexpr,
    channels: tl.constexpr,
    step: tl.constexpr,
    past: tl.constexpr,
    block: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    # After a doubling, sub-pixel (a, b) is a 2x2 convolution whose window starts at (a-1, b-1).
    blocks: tl.constexpr = (channels + block - 1) // block
    size: tl.constexpr = 4 - step
    slot, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * block
    frame, phase = tl.program_id(1), slot % (step * step)
    a, b = phase // 2, phase % 2
    top, left, row, column = locate_tile(slot // (step * step), width)
    channel = first + tl.arange(0, block)[:, None]
    in_frame = (row < height) & (column < width)
    inside = in_frame & (channel < channels)

    if convolved is None:
        y = tl.zeros((block, ROWS * COLUMNS), tl.float32)
        place, early = (phase * channels + first, top + a - 1, left + b - 1), 0
        if history is not None:
            early = tl.maximum(past - frame, 0)
            y = _accumulate(y, history, weight, frame, 0, early, place, inputs, size)
        y = _accumulate(y, source, weight, frame - past, early, past + 1, place, inputs, size)
    else:
        pixel = (
            (frame.to(tl.int64) * (height + step - 1) + row + a) * (width + step - 1) + column + b
        )
        y = tl.load(convolved + (pixel * step * step + phase) * channels + channel, inside)
        y = y.to(tl.float32)

    pixel = ((frame.to(tl.int64) * height + row) * step + a) * width * step + column * step + b
    if scale is not None:
        y *= tl.load(scale + phase * channels + channel, channel < channels)
    if bias is not None:
        y += tl.load(bias + channel, channel < channels)
    if residual is not None:
        y += tl.load(residual + pixel * channels + channel, inside).to(tl.float32)
    y = activate(y, activation)
    if out is not None:
        tl.store(out + pixel * channels + channel, y, inside)
    if moments is not None:
        moments += (frame.to(tl.int64) * slots + slot) * (3 * channels)
        store_moments(moments, y, in_frame, channel, channels)
