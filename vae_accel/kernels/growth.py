"""Upsampling in time, by a 1x1 convolution whose channels are those of several new frames."""

from dataclasses import dataclass
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor

from vae_accel.kernels.base import Gpu, Launcher, Operator, as_rows, like


@dataclass(frozen=True, eq=False, repr=False)
class Growth(Operator):
    """`weight` is `[factor * outputs, inputs, time]`. A second input has the frames before `x`."""

    weight: Tensor
    bias: Tensor | None
    factor: int

    @property
    def past(self) -> int:
        """How many earlier frames each one sees."""
        return self.weight.shape[2] - 1

    @override
    def __call__(self, x: Tensor, *history: Tensor) -> Tensor:
        clip = torch.cat([*history, x]).transpose(0, 1)
        y = F.conv3d(clip, self.weight.to(x)[..., None, None], like(self.bias, x))
        return y.transpose(0, 1).reshape(len(x) * self.factor, -1, *x.shape[2:])

    @override
    def flops(self, out: Tensor) -> int:
        return 2 * out.numel() * self.weight[0].numel()

    @override
    def prepare(self, config: None, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        factor, pixels = self.factor, x.shape[2] * x.shape[3]
        weights = self.weight.unflatten(0, (factor, -1)).movedim(3, 0).to(x.dtype).contiguous().mT
        bias = None if self.bias is None else self.bias.to(x.dtype).view(factor, 1, -1)

        def run(out: Tensor, x: Tensor, *history: Tensor) -> None:
            frames = [frame for part in (*history, x) for frame in as_rows(part).split(pixels)]
            for t, grown in enumerate(as_rows(out).view(len(x), factor, pixels, -1)):
                if bias is not None:
                    grown.copy_(bias)
                for k, weight in enumerate(weights):
                    kept = int(k > 0 or bias is not None)
                    grown.baddbmm_(frames[t + k].expand(factor, -1, -1), weight, beta=kept)

        return run
