"""Modules of our own that stand between the runtime and the caller's model."""

from collections.abc import Mapping
from typing import Any, override

from torch import Tensor, nn

from vae_accel.errors import InputError

_FRAME_KEYS = ("sample", "frames")


class Adapter(nn.Module):
    """`forward` is what is traced and verified. Its calls are invisible to global hooks."""

    is_patched = False
    """Whether it stands for a method that `accelerate` has replaced, which is then the fallback."""

    def __call__(self, *inputs: Tensor) -> Any:
        return self.forward(*inputs)

    def get_bypass_reason(self, latent_size: tuple[int, ...] | None) -> str | None:
        """Set while `forward` and `call_original` may differ. A stream has no `latent_size`."""
        return None

    def call_original(self, latents: Tensor) -> Any:
        """The caller's entry point, with its overrides and hooks."""
        return self(latents)


class FrameExtractor(Adapter):
    """For a module that may return other values with its frames."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    @override
    def forward(self, latents: Tensor) -> Tensor:
        return get_frames(self.module(latents), latents)


def get_frames(result: object, latents: Tensor) -> Tensor:
    """`result` itself, its `sample` or `frames`, its first item, or a dict's only such tensor."""
    if isinstance(result, Tensor):
        candidates = [result]
    elif isinstance(result, Mapping):
        candidates = [result[key] for key in _FRAME_KEYS if key in result][:1] or [*result.values()]
    else:
        candidates = [getattr(result, key) for key in _FRAME_KEYS if hasattr(result, key)][:1]
        if not candidates and isinstance(result, tuple | list):
            candidates = [*result[:1]]
    frames = [each for each in candidates if isinstance(each, Tensor) and each.ndim == latents.ndim]
    if len(frames) == 1:
        return frames[0]
    actual = [*result.shape] if isinstance(result, Tensor) else f"a {type(result).__name__}"
    raise InputError(
        f"expected the decoder to return frames of [{latents.shape[0]},C,H,W], got {actual}"
    )
