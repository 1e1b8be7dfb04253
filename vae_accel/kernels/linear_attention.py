"""ReLU linear attention. Each head is a run of channels: its queries, its keys, its values."""

from dataclasses import dataclass
from typing import override

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from einops import rearrange
from torch import Tensor

from vae_accel.graph.program import full_precision
from vae_accel.kernels.base import Gpu, Launcher, Operator
from vae_accel.kernels.launch import launch
from vae_accel.kernels.tiles import activate

HEAD_SIZES = (16, 32, 64)
_PIXELS = 64
_SPLITS = 8


@dataclass(frozen=True, eq=False, repr=False)
class LinearAttention(Operator):
    head: int
    eps: float

    @override
    def __call__(self, x: Tensor) -> Tensor:
        q, k, v = rearrange(full_precision(x), "n (g i d) h w -> i n g d (h w)", i=3, d=self.head)
        mixed = F.pad(v, (0, 0, 0, 1), value=1.0) @ k.relu().mT @ q.relu()
        y: Tensor = mixed[:, :, :-1] / (mixed[:, :, -1:] + self.eps)
        return y.reshape(len(x), -1, *x.shape[2:])

    @override
    def flops(self, out: Tensor) -> int:
        return 4 * out.numel() * self.head

    @override
    def prepare(self, config: None, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        head, eps, pixels = self.head, self.eps, x.shape[2] * x.shape[3]
        heads = out.shape[1] // head
        share = _PIXELS * triton.cdiv(pixels, _SPLITS * _PIXELS)
        splits = triton.cdiv(pixels, share)
        # TF32 has fp16's precision with fp32's range, which the sums need.
        sizes = (pixels, share, heads, head, _PIXELS, "ieee" if x.element_size() > 2 else "tf32")

        def run(out: Tensor, x: Tensor) -> None:
            sums = x.new_empty(len(x), heads, splits, head + 1, head, dtype=torch.float32)
            launch(_summarise, (splits, heads, len(x)), x, sums, *sizes)
            launch(_attend, (splits, heads, len(x)), x, sums, out, eps, *sizes)

        return run


@triton.jit(do_not_specialize=["pixels", "share"])
def _summarise(
    source: tl.tensor,
    sums: tl.tensor,
    pixels: tl.tensor,
    share: tl.tensor,
    heads: tl.constexpr,
    head: tl.constexpr,
    rows: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """`keys.T @ values` over a share of the pixels, and below it the keys' sum."""
    split, own, frame = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    lane = tl.arange(0, head)[None, :]
    product, total = tl.zeros((head, head), tl.float32), tl.zeros((rows, head), tl.float32)
    for start in range(split * share, (split + 1) * share, rows):
        pixel = start + tl.arange(0, rows)[:, None]
        place = source + ((frame * pixels + pixel) * heads + own) * (3 * head) + lane
        keys = activate(tl.load(place + head, pixel < pixels, 0.0).to(tl.float32), "relu")
        values = tl.load(place + 2 * head, pixel < pixels, 0.0).to(tl.float32)
        product = tl.dot(keys.T, values, product, input_precision=precision)
        total += keys
    sums += ((frame * heads + own) * tl.num_programs(0) + split) * ((head + 1) * head) + lane
    tl.store(sums + tl.arange(0, head)[:, None] * head, product)
    tl.store(sums + head * head, tl.sum(total, 0, keep_dims=True))


@triton.jit(do_not_specialize=["pixels", "share"])
def _attend(
    source: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    pixels: tl.tensor,
    share: tl.tensor,
    heads: tl.constexpr,
    head: tl.constexpr,
    rows: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    split, own, frame = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    lane = tl.arange(0, head)[None, :]
    product, total = tl.zeros((head, head), tl.float32), tl.zeros((1, head), tl.float32)
    for other in range(tl.num_programs(0)):
        part = (
            sums + ((frame * heads + own) * tl.num_programs(0) + other) * ((head + 1) * head) + lane
        )
        product += tl.load(part + tl.arange(0, head)[:, None] * head)
        total += tl.load(part + head * head)
    for start in range(split * share, (split + 1) * share, rows):
        pixel = start + tl.arange(0, rows)[:, None]
        place = ((frame * pixels + pixel) * heads + own) * head
        queries = activate(
            tl.load(source + 3 * place + lane, pixel < pixels, 0.0).to(tl.float32), "relu"
        )
        mixed = tl.dot(queries, product, input_precision=precision)
        y = mixed / (tl.sum(queries * total, 1, keep_dims=True) + eps)
        tl.store(out + place + lane, y, pixel < pixels)
