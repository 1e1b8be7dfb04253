"""How each family's diffusers pipeline converts its latents before `vae.decode`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vae_accel.errors import InputError
from vae_accel.models.diffusers import family_of, is_autoencoder
from vae_accel.models.video_vaes import LTX, QWEN, WAN

_SDXL_CHANNEL_COUNT = 4


@dataclass(frozen=True)
class LatentTransform:
    """`latents * scale + shift`. Each has one value, or one for each channel."""

    scale: tuple[float, ...] = (1.0,)
    shift: tuple[float, ...] = (0.0,)

    @property
    def is_identity(self) -> bool:
        return self == LatentTransform()

    def apply(self, latents: Tensor) -> Tensor:
        """Transform `[B,T,C,h,w]` latents on the CPU."""
        if self.is_identity:
            return latents
        channel_count = latents.shape[2]
        if not {len(self.scale), len(self.shift)} <= {1, channel_count}:
            raise InputError(
                f"expected {channel_count} values in the VAE's latents_std and latents_mean,"
                f" got {len(self.scale)} and {len(self.shift)}"
            )
        scale, shift = (torch.tensor(values).view(-1, 1, 1) for values in (self.scale, self.shift))
        return torch.addcmul(shift, latents, scale)


def get_denormalization(model: Any) -> LatentTransform:
    """Return the transform from a pipeline's latents to those that `model` decodes."""
    if not is_autoencoder(model):
        return LatentTransform()
    family, config = family_of(model), model.config
    scaling_factor = config.get("scaling_factor") or 1
    mean, std = config.get("latents_mean"), config.get("latents_std")
    if family == LTX:
        return _make_transform(
            model.latents_std.tolist(), model.latents_mean.tolist(), scaling_factor
        )
    if family in (WAN, QWEN):
        return _make_transform(std, mean)
    if family == "AutoencoderKL" and mean is not None and std is not None:
        # Two pipelines read these. SDXL's (Playground) also divides, and GLM-Image's does not.
        is_sdxl = config.latent_channels == _SDXL_CHANNEL_COUNT
        return _make_transform(std, mean, scaling_factor if is_sdxl else 1)
    if family in ("AutoencoderKL", "AutoencoderTiny"):
        return _make_transform([1], [config.get("shift_factor") or 0], scaling_factor)
    # CogVideoX decodes without its config's shift, statistics and invert_scale_latents.
    return _make_transform([1], [0], scaling_factor)


def _make_transform(std: list[float], mean: list[float], divisor: float = 1) -> LatentTransform:
    scale, shift = tuple(value / divisor for value in std), tuple(map(float, mean))
    is_identity = set(scale) == {1} and not any(shift)
    return LatentTransform() if is_identity else LatentTransform(scale, shift)
