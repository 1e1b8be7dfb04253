"""Scaling and rounding to fp8."""

from dataclasses import dataclass
from typing import override

import triton
import triton.language as tl
from torch import Tensor

from vae_accel.kernels.base import Gpu, Launcher, Operator, narrowed
from vae_accel.kernels.launch import launch
from vae_accel.kernels.tiles import narrow

_TILE = 2048


@dataclass(frozen=True, eq=False, repr=False)
class Quantize(Operator):
    gain: Tensor

    @override
    def __call__(self, x: Tensor) -> Tensor:
        return narrowed(x.float() * self.gain)

    @override
    def prepare(self, config: None, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        tile = _TILE * gpu.tile_scale
        gain = self.gain.float()

        def run(out: Tensor, x: Tensor) -> None:
            launch(_quantize, (triton.cdiv(x.numel(), tile),), x, gain, out, x.numel(), tile)

        return run


@triton.jit
def _quantize(
    source: tl.tensor, gain: tl.tensor, out: tl.tensor, size: tl.tensor, tile: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    scaled = tl.load(source + index, index < size).to(tl.float32) * tl.load(gain)
    tl.store(out + index, narrow(scaled, out.dtype.element_ty), index < size)
