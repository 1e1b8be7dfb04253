"""The owl DCAE decoder, versions 1 and 2. Attribute names are those of its checkpoints."""

from itertools import pairwise
from typing import override

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from vae_accel.errors import InputError
from vae_accel.models.dcae_config import DcaeConfig

_V2_FRAME_SIZES = [(9 * n, 16 * n) for n in (5, 10, 20, 40, 80, 120, 240)]


def _conv(inputs: int, outputs: int, size: int, bias: bool = True, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias, groups=groups)
    return weight_norm(conv)  # type: ignore[no-any-return]


class ResBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = _conv(width, 2 * width, 1)
        self.conv2 = _conv(2 * width, 2 * width, 3, groups=width // 8)
        self.conv3 = _conv(2 * width, width, 1, bias=False)

    @override
    def forward(self, x: Tensor) -> Tensor:
        wide = F.leaky_relu(self.conv2(F.leaky_relu(self.conv1(x))))
        return x + self.conv3(wide)  # type: ignore[no-any-return]


class Upsample(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.proj = nn.Identity() if inputs == outputs else _conv(inputs, outputs, 1, bias=False)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(self.proj(x), scale_factor=2, mode="bicubic")


class Stage(nn.Module):
    def __init__(self, up: nn.Module, width: int, depth: int) -> None:
        super().__init__()
        self.up = up
        self.blocks = nn.Sequential(*(ResBlock(width) for _ in range(depth)))

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(self.up(x))  # type: ignore[no-any-return]


class TiledShortcut(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        if inputs not in (outputs, 2 * outputs) or inputs % 4:
            raise InputError(
                "a version 1 stage must keep or halve a width that 4 divides,"
                f" got {inputs} to {outputs}"
            )
        self.copies = 4 * outputs // inputs

    @override
    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(x, 2).repeat(1, self.copies, 1, 1)


class LearnedShortcut(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.proj = _conv(inputs, 4 * outputs, 3)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(self.proj(x), 2)


class SpreadStem(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.proj, self.copies = _conv(inputs, outputs, 3), outputs // inputs

    @override
    def forward(self, z: Tensor) -> Tensor:
        spread = z.repeat_interleave(self.copies, dim=1)
        return self.proj(z) + spread * self.copies**-0.5  # type: ignore[no-any-return]


class LandscapeHead(nn.Module):
    """Resizes to whichever of `sizes` is closest in area."""

    def __init__(self, proj: nn.Module, sizes: list[tuple[int, int]]) -> None:
        super().__init__()
        self.proj, self.sizes = proj, sizes

    @override
    def forward(self, x: Tensor) -> Tensor:
        area = x.shape[2] * x.shape[3]
        size = min(self.sizes, key=lambda size: abs(size[0] * size[1] - area))
        return F.interpolate(self.proj(x), size, mode="bicubic")


class DcaeDecoder(nn.Module):
    """`[N,L,h,w]` latents to `[N,C,H,W]` frames, nominally in [-1, 1]."""

    def __init__(self, config: DcaeConfig, version: int) -> None:
        super().__init__()
        widths, latent = config.widths, config.latent_channels
        self.version = version
        self.latent_shape = (latent, config.latent_size or 0, config.latent_size or 0)

        if version == 1:
            if config.skip_residuals:
                raise InputError("skip_residuals needs version 2 weights, got version 1")
            self.conv_in = _conv(latent, widths[0], 1)
        elif config.skip_residuals:
            self.conv_in = _conv(latent, widths[0], 3)
        else:
            self.conv_in = SpreadStem(latent, widths[0])
        self.middle_block = (
            Stage(nn.Identity(), widths[0], config.depths[-1]) if config.use_middle_block else None
        )
        self.blocks = nn.ModuleList(
            Stage(Upsample(inputs, outputs), outputs, depth)
            for (inputs, outputs), depth in zip(pairwise(widths), config.depths, strict=True)
        )
        shortcut = TiledShortcut if version == 1 else LearnedShortcut
        self.residuals = nn.ModuleList(
            [] if config.skip_residuals else [shortcut(*pair) for pair in pairwise(widths)]
        )

        head = _conv(widths[-1], config.channels, 3, bias=version == 2)
        height, width = config.sample_size
        if version == 1 and abs(width / height - 16 / 9) < 0.01:
            head = LandscapeHead(head, [config.sample_size])
        elif version == 2 and height < width:
            head = LandscapeHead(head, _V2_FRAME_SIZES.copy())
        self.conv_out = head

    @override
    def forward(self, z: Tensor) -> Tensor:
        x = self.conv_in(z)
        if self.version == 1:
            x = x + z.repeat(1, x.shape[1] // z.shape[1], 1, 1)
        if self.middle_block is not None:
            x = self.middle_block(x) if self.version == 1 else self.middle_block(x) + x
        for i, stage in enumerate(self.blocks):
            x = stage(x) + self.residuals[i](x) if self.residuals else stage(x)
        return self.conv_out(F.silu(x))  # type: ignore[no-any-return]
