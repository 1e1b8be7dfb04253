"""Fast, verified VAE decoding in one line."""

from importlib import import_module
from typing import TYPE_CHECKING

from vae_accel.errors import BackendError, InputError

if TYPE_CHECKING:
    from vae_accel.integrations.diffusers import accelerate
    from vae_accel.integrations.distributed import distribute
    from vae_accel.models.owl import get_cod_yt_v2_decoder, get_decoder_only
    from vae_accel.models.taehv import load_taehv
    from vae_accel.runtime.audio import make_batched_audio_decode_fn
    from vae_accel.runtime.decode import make_batched_decode_fn
    from vae_accel.runtime.delivery import Delivery
    from vae_accel.runtime.export import export_bundle, export_onnx
    from vae_accel.runtime.loaded import load_engine

__all__ = [
    "BackendError",
    "Delivery",
    "InputError",
    "accelerate",
    "distribute",
    "export_bundle",
    "export_onnx",
    "get_cod_yt_v2_decoder",
    "get_decoder_only",
    "load_engine",
    "load_taehv",
    "make_batched_audio_decode_fn",
    "make_batched_decode_fn",
]

# Loaded on first use, so that `vae-accel --help` does not wait for PyTorch.
_HOMES = {
    "Delivery": "runtime.delivery",
    "accelerate": "integrations.diffusers",
    "distribute": "integrations.distributed",
    "export_bundle": "runtime.export",
    "export_onnx": "runtime.export",
    "get_cod_yt_v2_decoder": "models.owl",
    "get_decoder_only": "models.owl",
    "load_engine": "runtime.loaded",
    "load_taehv": "models.taehv",
    "make_batched_audio_decode_fn": "runtime.audio",
    "make_batched_decode_fn": "runtime.decode",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
