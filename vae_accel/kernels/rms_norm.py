"""RMSNorm across each pixel's channels, then a residual and an activation."""

from dataclasses import dataclass
from typing import override

import triton
import triton.language as tl
from torch import Tensor

from vae_accel.graph.program import full_precision
from vae_accel.kernels.base import Gpu, Launcher, Operator, activated, as_float, with_copy
from vae_accel.kernels.launch import launch
from vae_accel.kernels.tiles import activate, narrow

MAX_CHANNELS = 8192
_TILE = 4096


@dataclass(frozen=True, eq=False, repr=False)
class RmsNorm(Operator):
    weight: Tensor
    bias: Tensor
    eps: float
    residual: bool = False
    activation: str | None = None
    copy_gain: Tensor | None = None

    @override
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        y = full_precision(x)
        y = y * (y.square().mean(1, keepdim=True) + self.eps).rsqrt()
        y = y * self.weight.to(y)[:, None, None] + self.bias.to(y)[:, None, None]
        y = activated(y if residual is None else y + residual, self.activation)
        return with_copy(y, self.copy_gain)

    @property
    @override
    def overwritten_input(self) -> int:
        return 0

    @override
    def prepare(self, config: None, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        weight, bias, channels = self.weight.float(), self.bias.float(), x.shape[1]
        block = triton.next_power_of_2(channels)
        rows = max(1, _TILE * gpu.tile_scale // block)
        settings = (self.eps, channels, rows, block, self.activation)
        gain = as_float(self.copy_gain)

        def run(
            out: Tensor, x: Tensor, residual: Tensor | None = None, copy: Tensor | None = None
        ) -> None:
            pixels = x.numel() // channels
            launch(
                _rms_norm,
                (triton.cdiv(pixels, rows),),
                *(x, weight, bias, residual, out, copy, gain, pixels, *settings),
            )

        return run


@triton.jit(do_not_specialize=["pixels"])
def _rms_norm(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    copy: tl.tensor,
    copy_gain: tl.tensor,
    pixels: tl.tensor,
    eps: tl.tensor,
    channels: tl.constexpr,
    rows: tl.constexpr,
    block: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    channel = tl.arange(0, block)[None, :]
    place, inside = pixel * channels + channel, (pixel < pixels) & (channel < channels)
    y = tl.load(source + place, inside, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / channels + eps)
    y = y * tl.load(weight + channel, channel < channels) + tl.load(
        bias + channel, channel < channels
    )
    if residual is not None:
        y += tl.load(residual + place, inside).to(tl.float32)
    y = activate(y, activation)
    tl.store(out + place, y, inside)
    if copy is not None:
        tl.store(copy + place, narrow(y * tl.load(copy_gain), tl.float8e4nv), inside)
