"""The latent space and the axes of the files that ComfyUI's SaveLatent node writes."""

from collections.abc import Collection
from pathlib import Path

from torch import nn

from vae_accel.models.diffusers import family_of
from vae_accel.models.latent_space import LatentTransform
from vae_accel.models.taehv import Taehv
from vae_accel.models.video_vaes import LTX, SVD

SUFFIX, TENSOR_KEY, VERSION_KEY = ".latent", "latent_tensor", "latent_format_version_0"
# A file without VERSION_KEY is still multiplied by Stable Diffusion 1's scaling factor.
_UNVERSIONED_SCALING_FACTOR = 0.18215


def is_comfyui_file(path: Path, keys: Collection[str]) -> bool:
    return TENSOR_KEY in keys and (VERSION_KEY in keys or path.suffix.lower() == SUFFIX)


def is_preview_decoder(model: nn.Module) -> bool:
    """Whether `model` takes a pipeline's latents, and lacks the full VAE's normalization."""
    return isinstance(model, Taehv) or family_of(model) == "AutoencoderTiny"


def get_transform(
    keys: Collection[str], model: nn.Module, denormalization: LatentTransform
) -> LatentTransform:
    """Return the transform from a file with these keys to the latents that `model` decodes."""
    if VERSION_KEY in keys:
        # ComfyUI's LTX VAE applies the per-channel statistics itself, and diffusers' does not.
        return denormalization if family_of(model) == LTX else LatentTransform()
    if is_preview_decoder(model):
        return denormalization
    return LatentTransform((1 / _UNVERSIONED_SCALING_FACTOR,))


def list_layouts(model: nn.Module, is_video: bool) -> tuple[str, str]:
    """Return the layouts of five and of four axes. SVD's frames are on the batch axis."""
    return "BCTHW", "BCHW" if is_video and family_of(model) != SVD else "TCHW"
