"""Device functions that several kernels share."""

import torch
import triton
import triton.language as tl

from vae_accel.kernels.base import FP8_MAX

# Times these, exactly what fp8 cannot hold overflows; infinity times zero is then NaN.
_HALF_OVERFLOW = tl.constexpr(torch.finfo(torch.float16).max // FP8_MAX)
_FLOAT_OVERFLOW = tl.constexpr(torch.finfo(torch.float32).max / FP8_MAX)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Cast for storing. The fp8 cast saturates, so what does not fit is made NaN first."""
    if dtype == tl.float8e4nv:
        x += x * (_HALF_OVERFLOW if x.dtype == tl.float16 else _FLOAT_OVERFLOW) * 0.0
    return x.to(dtype)


@triton.jit
def activate(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """As `base.activated`."""
    if activation == "relu":
        x = tl.maximum(x, 0.0) + x * 0.0
    elif activation == "silu":
        x *= tl.sigmoid(x)
    return x


@triton.jit
def leaky(x: tl.tensor, slope: tl.constexpr) -> tl.tensor:
    """LeakyReLU for slopes in (0, 1], which keeps NaNs and infinities."""
    if slope is not None:
        x = tl.maximum(x, x * slope).to(x.dtype)
    return x
