"""The hash of a model in a dataset's completion records.

Its values are a released format. The strings in this file are part of that format, and stay as
they are when a class, an attribute or a field is renamed.
"""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

from torch import nn

from vae_accel.cache import make_key
from vae_accel.models import dcae, taehv
from vae_accel.models.diffusers import family_of, is_autoencoder
from vae_accel.models.step import tensors_of
from vae_accel.tensors import digest

# A module's stored class name, and its stored settings by name.
type _Description = tuple[str, dict[str, str]]

_STORED_CLASS_NAMES: dict[type, str] = {
    dcae.DcaeDecoder: "DcaeDecoder",
    dcae.LandscapeHead: "LandscapeHead",
    dcae.LearnedShortcut: "LearnedShortcut",
    dcae.ResBlock: "ResBlock",
    dcae.SpreadStem: "SpreadStem",
    dcae.Stage: "Stage",
    dcae.TiledShortcut: "TiledShortcut",
    dcae.Upsample: "Upsample",
    taehv.MemoryBlock: "MemoryBlock",
    taehv.Squash: "Squash",
    taehv.Taehv: "Taehv",
    taehv.TimeGrowth: "TimeGrowth",
}
_STORED_CAUSAL_FAMILIES = ("AutoencoderKLWan", "AutoencoderKLQwenImage")
_STORED_FULL_CLIP_REASONS = {
    "AutoencoderKLHunyuanVideo": "HunyuanVideo's GroupNorm spans the clip",
    "AutoencoderKLLTXVideo": "LTX's frames depend on later latents, or on where the clip is cut",
    "AutoencoderKLCogVideoX": ("CogVideoX's GroupNorm spans chunks that the clip's length decides"),
    "AutoencoderKLTemporalDecoder": "SVD's temporal layers look both ways",
}


def hash_model(model: nn.Module) -> str:
    """Hash the layers, settings and weights of a decoder, or of a diffusers VAE with no adapter."""
    settings = [
        (path, class_name, name, value)
        for path, (class_name, values) in _describe_modules(model)
        for name, value in sorted(values.items())
    ]
    return make_key(settings, [*map(digest, tensors_of(model))])


def _describe_modules(model: nn.Module) -> Iterator[tuple[str, _Description]]:
    if is_vae := is_autoencoder(model):
        yield "", _describe_vae_root(model)
    for path, module in model.named_modules(prefix="vae" if is_vae else ""):
        if class_name := _STORED_CLASS_NAMES.get(type(module)):
            settings = {"training": repr(module.training), **_get_stored_settings(module)}
            yield path, (class_name, settings)
        else:
            yield path, (type(module).__name__, _get_public_settings(module))


def _describe_vae_root(vae: Any) -> _Description:
    """The format has a root module above a VAE, which follows from the family and the config."""
    family = family_of(vae)
    channel_count = vae.config["z_dim" if family in _STORED_CAUSAL_FAMILIES else "latent_channels"]
    settings = _format_values(latent_shape=(channel_count, 0, 0), training=True)
    if family in _STORED_CAUSAL_FAMILIES:
        return "WanDecoder", settings | _format_values(family=family, bare=False)
    if reason := _STORED_FULL_CLIP_REASONS.get(family or ""):
        return "WholeClips", settings | _format_values(family=family, why_no_stream=reason)
    return "VaeDecoder", settings


def _get_stored_settings(module: nn.Module) -> dict[str, str]:
    match module:
        case dcae.DcaeDecoder():
            return _format_values(latent_shape=module.latent_shape, version=module.version)
        case dcae.LandscapeHead():
            return _format_values(sizes=module.sizes)
        case dcae.SpreadStem() | dcae.TiledShortcut():
            return _format_values(copies=module.copies)
        case taehv.MemoryBlock():
            return _format_values(is_super=module.is_super)
        case taehv.TimeGrowth():
            return _format_values(stride=module.stride)
        case taehv.Taehv():
            return {"variant": _format_variant(module.variant)} | _format_values(
                latent_shape=module.latent_shape,
                output_size=module.output_size,
                priming=module.priming,
            )
    return {}


def _get_public_settings(module: nn.Module) -> dict[str, str]:
    """For a class of another package, whose settings cannot be listed here."""
    return {
        name: repr(value)
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (isinstance(value, int | float | str | tuple | list) or is_dataclass(value))
    }


def _format_values(**values: object) -> dict[str, str]:
    return {name: repr(value) for name, value in values.items() if value is not None}


def _format_variant(variant: taehv.Variant) -> str:
    return (
        f"Variant(channels={variant.channels}, patch={variant.patch}, strides={variant.strides},"
        f" is_super={variant.is_super}, trim_every={variant.trim_every},"
        f" trims_odd_clips_only={variant.trims_odd_clips_only})"
    )
