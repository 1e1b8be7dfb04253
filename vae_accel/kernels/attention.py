"""One head of attention among a frame's pixels, whose keys are also its values."""

from dataclasses import dataclass
from typing import override

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from vae_accel.kernels.base import Gpu, Launcher, Library, Operator, as_rows

_MAX_SCORES = 1 << 25


@dataclass(frozen=True)
class Products:
    """A softmax between two products. PyTorch's fused kernels are slow on a VAE's wide heads."""


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Operator):
    """The queries are already scaled."""

    @override
    def __call__(self, queries: Tensor, keys: Tensor) -> Tensor:
        q, k = (x.flatten(2).mT[:, None] for x in (queries, keys))
        return F.scaled_dot_product_attention(q, k, k, scale=1.0).mT.reshape(queries.shape)

    @override
    def flops(self, out: Tensor) -> int:
        return 4 * out.numel() * out.shape[2] * out.shape[3]

    @override
    def scratch_elements(self, out: Tensor) -> int:
        """The scores of as many queries at a time as fit, in even shares."""
        frames, pixels = len(out), out.shape[2] * out.shape[3]
        shares = min(pixels, triton.cdiv(frames * pixels * pixels, _MAX_SCORES))
        return frames * pixels * int(triton.cdiv(pixels, shares))

    @override
    def configs(self, gpu: Gpu, out: Tensor, x: Tensor) -> list[Library | Products]:
        # bf16 is too coarse for scores, which the fused kernels never round.
        return [Library()] if x.dtype == torch.bfloat16 else [Products(), Library()]

    @override
    def prepare(self, config: Library | Products, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        pixels, room = x.shape[2] * x.shape[3], self.scratch_elements(out)

        def run(*tensors: Tensor, scratch: Tensor | None = None) -> None:
            out, q, k = (as_rows(x).unflatten(0, (-1, pixels)) for x in tensors)
            if isinstance(config, Library):
                q, k = q[:, None], k[:, None]
                out.copy_(F.scaled_dot_product_attention(q, k, k, scale=1.0)[:, 0])
                return
            scratch = q.new_empty(room) if scratch is None else scratch
            rows = room // (len(q) * pixels)
            for part, some in zip(out.split(rows, 1), q.split(rows, 1), strict=True):
                scores = scratch[: some.shape[:2].numel() * pixels].view(len(q), -1, pixels)
                torch.bmm(some, k.mT, out=scores)
                torch.bmm(torch.softmax(scores, 2, out=scores), k, out=part)

        return run
