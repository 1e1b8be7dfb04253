"""diffusers' video VAEs as decoders of clips."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, override

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from vae_accel.models.adapter import Adapter, get_frames
from vae_accel.models.clips import CausalDecoder, ClipDecoder
from vae_accel.models.hooks import find_overridden_method

WAN, QWEN = "AutoencoderKLWan", "AutoencoderKLQwenImage"
LTX, SVD = "AutoencoderKLLTXVideo", "AutoencoderKLTemporalDecoder"
CAUSAL = (WAN, QWEN)
WHY_NO_STREAM = {
    "AutoencoderKLHunyuanVideo": "HunyuanVideo's GroupNorm spans the clip",
    LTX: "LTX's frames depend on later latents, or on where the clip is cut",
    "AutoencoderKLCogVideoX": "CogVideoX's GroupNorm spans chunks that the clip's length decides",
    SVD: "SVD's temporal layers look both ways",
}
TILING_REASON = "tiling is on, which only accelerate() speeds up"
_HISTORY = 2
_MIN_DIFFUSERS_VERSION = [0, 35]


class VideoAdapter(Adapter, ClipDecoder):
    def __init__(self, vae: Any, family: str, is_patched: bool) -> None:
        super().__init__()
        self.vae, self.family, self.is_patched = vae, family, is_patched

    @override
    def call_original(self, clips: Tensor) -> Tensor:
        vae = self.vae
        return self._call_decode(
            partial(type(vae).decode, vae) if self.is_patched else vae.decode, clips
        )

    def get_override_reason(self, *other_names: str) -> str | None:
        """Set if `decode`, or a method in `other_names`, is not diffusers' own."""
        name = find_overridden_method(self.vae, ["decode"], "diffusers", class_only=self.is_patched)
        name = name or find_overridden_method(self.vae, other_names, "diffusers")
        return name and f"the VAE's {name} method is not diffusers' own"

    def _call_decode(self, decode: Callable[..., object], clips: Tensor) -> Tensor:
        if self.family == SVD:
            latents = clips.flatten(0, 1)
            frames = get_frames(decode(latents, clips.shape[1]), latents)
            return torch.unflatten(frames, 0, clips.shape[:2])
        # LTX's pipeline decodes at timestep 0 by default.
        needs_timestep = self.vae.config.get("timestep_conditioning")
        timestep = [clips.new_zeros(clips.shape[0])] if needs_timestep else []
        return get_frames(decode(clips.transpose(1, 2), *timestep), clips).transpose(1, 2)


class WholeClips(VideoAdapter):
    """With diffusers' own chunking and tiling."""

    def __init__(self, vae: Any, family: str, is_patched: bool = False) -> None:
        super().__init__(vae, family, is_patched)
        self.why_no_stream = WHY_NO_STREAM[family]
        self.latent_shape = (vae.config.latent_channels, 0, 0)

    @override
    def forward(self, clips: Tensor) -> Tensor:
        return self.call_original(clips)


class WanDecoder(VideoAdapter, CausalDecoder):
    """Wan or QwenImage without tiling. The state is each temporal convolution's last two inputs.

    A `bare` one is the inner decoder alone, which is what diffusers runs on each tile.
    """

    scratch_attributes = frozenset(
        {f"_{half}{name}" for half in ("", "enc_") for name in ("conv_num", "conv_idx", "feat_map")}
        | {
            f"tile_sample_{kind}_{axis}"
            for kind in ("min", "stride")
            for axis in ("height", "width")
        }
        | {"use_tiling", "use_slicing", "decode"}
    )

    def __init__(self, vae: Any, family: str, is_patched: bool = False, bare: bool = False) -> None:
        super().__init__(vae, family, is_patched)
        self.bare, self.latent_shape = bare, (vae.config.z_dim, 0, 0)

    @override
    def get_bypass_reason(self, latent_size: tuple[int, ...] | None) -> str | None:
        """`step` is equivalent to diffusers' own methods only, and only without tiling."""
        if reason := self.get_override_reason():
            return reason
        is_tiled = not self.bare and latent_size is not None and self.is_tiled(*latent_size)
        return TILING_REASON if is_tiled else None

    @override
    def get_override_reason(self, *other_names: str) -> str | None:
        version = sys.modules["diffusers"].__version__
        if [*map(int, version.split(".")[:2])] < _MIN_DIFFUSERS_VERSION:
            return f"expected diffusers 0.35 or later, got {version}"
        return super().get_override_reason("_decode", "clear_cache", *other_names)

    def is_tiled(self, height: int, width: int) -> bool:
        vae = self.vae
        ratio = vae.spatial_compression_ratio
        return bool(vae.use_tiling) and (
            height > vae.tile_sample_min_height // ratio
            or width > vae.tile_sample_min_width // ratio
        )

    @override
    def forward(self, clips: Tensor) -> Tensor:
        if not self.bare:
            untiled = copy.copy(self.vae)
            untiled.use_tiling = False
            return self._call_decode(partial(type(untiled).decode, untiled), clips)
        cache = self._blank_cache()
        parts = [self._inner(z, cache, i == 0) for i, z in enumerate(clips.unbind(1))]
        return rearrange(
            [frame for part in parts for frame in part.unbind(2)], "t n ... -> n t ..."
        )

    @override
    def step(self, latent: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        cache = [*state] or self._blank_cache()
        if not self.bare:
            latent = self.vae.post_quant_conv(latent.unsqueeze(2)).squeeze(2)
        frames = self._inner(latent, cache, not state).transpose(1, 2)
        if not self.bare:
            if (patch := self.vae.config.get("patch_size") or 1) > 1:
                frames = rearrange(frames, "n t (c x y) h w -> n t c (h y) (w x)", x=patch, y=patch)
            frames = frames.clamp(-1, 1)
        return (frames, *(cache if state else _filled(cache)))

    @override
    def kept(self, index: int, length: int | None) -> int:
        return 1 << sum(self.vae.temperal_upsample) if index else 1

    def _inner(self, latent: Tensor, cache: list[Any], is_first: bool) -> Tensor:
        options = {"first_chunk": is_first} if self.family == WAN else {}
        frames: Tensor = self.vae.decoder(
            latent.unsqueeze(2), feat_cache=cache, feat_idx=[0], **options
        )
        return frames

    def _blank_cache(self) -> list[Any]:
        return [None] * self.vae._cached_conv_counts["decoder"]


def _filled(cache: list[Any]) -> list[Tensor]:
    """The first latent leaves one frame of history, or a marker where it skips a convolution."""
    state: list[Tensor] = []
    for entry in cache:
        if isinstance(entry, Tensor):
            state.append(F.pad(entry, (0, 0, 0, 0, _HISTORY - entry.shape[2], 0)))
        elif entry is not None:  # an upsampler, as wide as the block before it
            state.append(state[-1].new_zeros(state[-1].shape))
    return state
