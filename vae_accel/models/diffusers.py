"""diffusers' VAEs as decoders. Recognising one does not import diffusers."""

from operator import gt
from pathlib import Path
from typing import Any, override

from torch import Tensor, nn

from vae_accel.errors import CaptureError, InputError, summarize
from vae_accel.models.adapter import Adapter, get_frames
from vae_accel.models.video_vaes import CAUSAL, TILING_REASON, WHY_NO_STREAM, WanDecoder, WholeClips

IMAGE_FAMILIES = ("AutoencoderKL", "AutoencoderDC", "AutoencoderTiny")
FAMILIES = (*IMAGE_FAMILIES, *CAUSAL, *WHY_NO_STREAM)


def _diffusers_classes(model: object) -> list[str]:
    return [c.__name__ for c in type(model).__mro__ if c.__module__.startswith("diffusers.")]


def is_autoencoder(model: object) -> bool:
    return (
        isinstance(model, nn.Module)
        and hasattr(model, "decode")
        and bool(_diffusers_classes(model))
    )


def family_of(vae: object) -> str | None:
    return next(iter(_diffusers_classes(vae)), None)


def why_unsupported(vae: object) -> str | None:
    if family_of(vae) in FAMILIES:
        return None
    return f"expected one of {', '.join(FAMILIES)}, got {type(vae).__name__}"


def decoder_of(vae: nn.Module, is_patched: bool = False) -> nn.Module:
    """With `is_patched`, the entry point is the class's `decode`, which our patch has replaced."""
    if reason := why_unsupported(vae):
        raise InputError(reason)
    if (family := family_of(vae)) in CAUSAL:
        return WanDecoder(vae, family, is_patched)
    return WholeClips(vae, family, is_patched) if family in WHY_NO_STREAM else VaeDecoder(vae)


class OwnForward(Adapter):
    """A module's `forward` as its class defines it, which our patch has replaced."""

    is_patched = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    @override
    def forward(self, z: Tensor) -> Tensor:
        frames = type(self.module).forward(self.module, z)
        if not isinstance(frames, Tensor):
            raise CaptureError(f"the decoder returns a {type(frames).__name__}")
        return frames


class VaeDecoder(Adapter):
    """An image VAE's `decode`."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae, self.latent_shape = vae, (vae.config.latent_channels, 0, 0)

    @override
    def forward(self, z: Tensor) -> Tensor:
        return get_frames(self.vae.decode(z), z)

    @override
    def get_bypass_reason(self, latent_size: tuple[int, ...] | None) -> str | None:
        vae = self.vae
        if not vae.use_tiling or latent_size is None:
            return None
        # AutoencoderTiny tiles at any size.
        side = (
            0 if family_of(vae) == "AutoencoderTiny" else vars(vae).get("tile_latent_min_size", 0)
        )
        tile_size = [vars(vae).get(f"tile_latent_min_{axis}", side) for axis in ("height", "width")]
        return TILING_REASON if any(map(gt, latent_size, tile_size)) else None


def load_vae(name: str) -> nn.Module:
    """From a Hugging Face name or a folder, of the VAE itself or of a whole pipeline."""
    try:
        import diffusers
    except ImportError as error:
        raise InputError(f"loading {name} needs diffusers: install the diffusers extra") from error
    failures = []
    for subfolder in (None, "vae"):
        try:
            config = diffusers.AutoencoderKL.load_config(name, subfolder=subfolder)
            family = config.get("_class_name")
            if family not in FAMILIES:
                raise InputError(f"expected one of {', '.join(FAMILIES)}, got {family}")
            vae: nn.Module = getattr(diffusers, family).from_pretrained(name, subfolder=subfolder)
        except (OSError, ValueError, RuntimeError) as error:
            failures.append(error)
        else:
            return vae.eval()
    cause = failures[(Path(name) / "vae").is_dir() or isinstance(failures[1], InputError)]
    raise InputError(f"cannot load a VAE from {name}: {summarize(cause)}") from cause
