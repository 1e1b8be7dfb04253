"""TAEHV, the tiny causal decoder of several video models' latents. Frames are in [0, 1]."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import override

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vae_accel.errors import InputError
from vae_accel.models.checkpoint import Weights, load_weights, read_decoder_weights
from vae_accel.models.clips import CausalDecoder
from vae_accel.models.hooks import find_overridden_method
from vae_accel.settings import PathLike, check_size, choice

_DROPPED_LATENT_COUNT = 3


@dataclass(frozen=True)
class Variant:
    channels: int
    patch: int
    strides: tuple[int, ...] = (1, 2, 2)
    is_super: bool = False
    trim_every: int | None = None
    """Leading frames are dropped again after this many latents."""
    trims_odd_clips_only: bool = False


VARIANTS = {
    **dict.fromkeys(("taehv", "taew2_1", "taeos1_3"), Variant(16, 1)),
    "taecvx": Variant(16, 1, trims_odd_clips_only=True),
    "taehv1_5": Variant(32, 2),
    "taehv1_5_super": Variant(32, 2, is_super=True),
    "taew2_2": Variant(48, 2),
    "taew2_2_super": Variant(48, 2, is_super=True),
    **dict.fromkeys(("taeltx_2", "taeltx2_3"), Variant(128, 4, (2, 2, 2))),
    "taeh3": Variant(24, 2, trim_every=5),
}


def load_taehv(
    path: PathLike,
    variant: str | None = None,
    *,
    priming: bool = False,
    output_size: tuple[int, int] | None = None,
) -> "Taehv":
    """Load a TAEHV checkpoint's decoder, on the CPU in fp32.

    Args:
        path: A `.pth` or `.safetensors` file.
        variant: By default found from the weights' shapes and, for `taecvx`, the file's name.
        priming: Feed the first latent three more times, so that every latent gives all its frames.
        output_size: The default for the decode function's `output_size`.
    """
    file, name = Path(path).expanduser(), choice("variant", variant, VARIANTS)
    check_size("output_size", output_size)
    weights = read_decoder_weights(file)
    with torch.device("meta"):
        decoder = Taehv(VARIANTS[name or _recognise(weights, file)], priming, output_size)
    for index, layer in enumerate(decoder.layers):
        if isinstance(layer, TimeGrowth) and (key := f"{index}.conv.weight") in weights:
            weights[key] = weights[key][-layer.conv.out_channels :]
    load_weights(decoder.layers, weights, file)
    return decoder.eval()


def _recognise(weights: Weights, file: Path) -> str:
    is_super = "0.weight" in weights
    first = weights.get("0.weight" if is_super else "1.weight", torch.empty(0))
    names = [
        name
        for name, variant in VARIANTS.items()
        if (variant.is_super, (variant.channels,)) == (is_super, first.shape[1:2])
    ]
    if not names:
        raise InputError(
            f"expected the weights of one of {', '.join(VARIANTS)} in {file},"
            f" got a first layer of {list(first.shape)}"
        )
    return next((name for name in names if name in file.stem.lower()), names[0])


def _conv(inputs: int, outputs: int, size: int, bias: bool = True, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias, groups=groups)


class MemoryBlock(nn.Module):
    """Sees each frame beside the one before it."""

    def __init__(self, width: int, is_super: bool) -> None:
        super().__init__()
        both, self.is_super = 2 * width, is_super
        if is_super:
            mixing = [_conv(both, both, 7, False, both), _conv(both, 2 * both, 1)]
            self.conv = nn.Sequential(*mixing, nn.ReLU(), _conv(2 * both, width, 1, False))
        else:
            layers = [_conv(both, width, 3), nn.ReLU(), _conv(width, width, 3), nn.ReLU()]
            self.conv = nn.Sequential(*layers, _conv(width, width, 3))

    @override
    def forward(self, x: Tensor, previous: Tensor) -> Tensor:
        earlier = torch.cat([previous, x[:-1]]) if len(x) > 1 else previous
        y: Tensor = self.conv(torch.cat([x, earlier], 1)) + x
        return y if self.is_super else y.relu()


class TimeGrowth(nn.Module):
    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.conv, self.stride = _conv(width, stride * width, 1, False), stride

    @override
    def forward(self, x: Tensor) -> Tensor:
        # Regrouped with the channels last, so that they are copied only once in that layout.
        frames: Tensor = rearrange(self.conv(x), "t (s c) h w -> (t s) h w c", s=self.stride)
        return frames.permute(0, 3, 1, 2)


class Squash(nn.Module):
    @override
    def forward(self, z: Tensor) -> Tensor:
        return 3 * (z / 3).tanh()


def _layers(variant: Variant, width: int) -> Iterator[nn.Module]:
    """In the checkpoints' order. `width` is that of the last stage."""
    if variant.is_super:
        yield _conv(variant.channels, 8 * width, 1, False)
    else:
        yield from (Squash(), _conv(variant.channels, 4 * width, 3), nn.ReLU())
    for stage, stride in enumerate(variant.strides):
        n = (8 if variant.is_super else 4) * width >> stage
        yield from (MemoryBlock(n, variant.is_super) for _ in range(3))
        if variant.is_super:
            yield from (_conv(n, 2 * n, 3), nn.ReLU(), nn.PixelShuffle(2))
            yield TimeGrowth(n // 2, stride)
        else:
            yield from (nn.Upsample(scale_factor=2), TimeGrowth(n, stride))
            yield _conv(n, max(n // 2, width), 3, False)
    if not variant.is_super:
        yield nn.ReLU()
    yield _conv(width, 3 * variant.patch**2, 3)


class Taehv(CausalDecoder):
    frame_range = (0.0, 1.0)
    starts_blank = True

    def __init__(
        self,
        variant: Variant,
        priming: bool = False,
        output_size: tuple[int, int] | None = None,
        width: int = 64,
    ) -> None:
        super().__init__()
        self.variant, self.priming, self.output_size = variant, 3 * bool(priming), output_size
        self.latent_shape = (variant.channels, 0, 0)
        self.layers = nn.ModuleList(_layers(variant, width))

    @override
    def get_bypass_reason(self, latent_size: tuple[int, ...] | None) -> str | None:
        name = find_overridden_method(self, ["forward", "_decode"], "vae_accel")
        return name and f"the decoder's {name} method is overridden"

    @override
    def forward(self, clips: Tensor) -> Tensor:
        return torch.cat([self._decode(clip) for clip in clips])

    def _decode(self, clip: Tensor) -> Tensor:
        parts = []
        state: list[Tensor] = []
        for index, latent in enumerate([*[clip[0]] * self.priming, *clip], -self.priming):
            frames, *state = self.step(latent[None], *state)
            if index >= 0 and (count := self.kept(index, len(clip))):
                parts.append(frames[:, -count:])
        padding = frames.new_zeros(1, self.count_padding_frames(len(clip)), *frames.shape[2:])
        return torch.cat([*parts, padding], 1)

    @override
    def step(self, latent: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        x, layers = latent, list(self.layers)
        memories: list[Tensor] = []
        for i, layer in enumerate(self.layers):
            if isinstance(layer, nn.Upsample):  # it commutes with the growth, which then costs less
                layers[i : i + 2] = layers[i + 1], layer
        for layer in layers:
            if isinstance(layer, MemoryBlock):
                previous = state[len(memories)] if state else torch.zeros_like(x[:1])
                memories.append(x[-1:])
                x = layer(x, previous)
            else:
                x = layer(x)
        return (F.pixel_shuffle(x, self.variant.patch).clamp(0, 1)[None], *memories)

    @override
    def kept(self, index: int, length: int | None) -> int:
        variant = self.variant
        if length is not None and index >= self._round_length(length):
            return 0
        trims = index == 0 or bool(variant.trim_every and index % variant.trim_every == 0)
        if variant.trims_odd_clips_only:
            trims = trims and length is not None and length % 2 == 1
        return 1 if trims and not self.priming else torch.Size(variant.strides).numel()

    @override
    def count_padding_frames(self, length: int) -> int:
        return sum(self.kept(index, None) for index in range(length, self._round_length(length)))

    def _round_length(self, length: int) -> int:
        """The latent count whose frames a clip gives: for H3, 5k+2 for 5k+1 to 5k+5.

        H3's encoder drops the last three latents of a chunk, and its decoder the last 12 frames.
        """
        chunk_length = self.variant.trim_every
        if chunk_length is None or self.priming or not length:
            return length
        return length + -length % chunk_length - _DROPPED_LATENT_COUNT
