"""Checking what callers pass in."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from vae_accel.errors import BackendError, InputError, summarize
from vae_accel.models.clips import ClipDecoder
from vae_accel.models.cloning import unwrap_compiled
from vae_accel.models.dcae import DcaeDecoder
from vae_accel.models.diffusers import VaeDecoder, decoder_of, is_autoencoder
from vae_accel.shapes import Shape

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CALIBRATION_FRAMES = 16
MAX_FRAME_ELEMENTS, MAX_ELEMENTS = 1 << 28, 1 << 34


def pick_device(name: str | torch.device | None = None) -> torch.device:
    wanted = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=wanted).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {name!r}: {summarize(error)}") from error


def check_decoder(decoder: object) -> None:
    if not isinstance(decoder, nn.Module):
        raise InputError(f"expected the decoder to be an nn.Module, got {type(decoder).__name__}")


def as_decoder(model: nn.Module) -> nn.Module:
    """The part of a model that decodes. A whole autoencoder's own `forward` would encode first."""
    check_decoder(model)
    inner = unwrap_compiled(model)
    if is_autoencoder(inner):
        return decoder_of(inner)
    has_wrapper_hooks = model._forward_pre_hooks or model._forward_hooks
    return model if has_wrapper_hooks and not isinstance(inner, ClipDecoder) else inner


def check_latents(latents: object, axes: str, channels: int | None = None) -> None:
    if not isinstance(latents, Tensor):
        kind = type(latents).__name__
        raise InputError(f"expected latents as a tensor of {_layout(axes)}, got {kind}")
    shape = [*latents.shape]  # quicker to slice
    if len(shape) != len(axes) or not all(shape[2:]):
        raise InputError(f"expected latents of {_layout(axes)}, got {shape}")
    if latents.dtype not in _FLOATS:
        raise InputError(f"expected latents in fp16, bf16, fp32 or fp64, got {latents.dtype}")
    if latents.layout != torch.strided or latents.is_meta:
        raise InputError(
            f"expected dense latents with values, got {latents.layout} on {latents.device}"
        )
    _check_size(shape)
    if channels not in (None, shape[2]):
        raise InputError(
            f"expected latents of {_layout(axes)} with {channels} channels, got {shape}"
        )


def _layout(axes: str) -> str:
    return f"[{','.join(axes)}]"


def detached(latents: Tensor) -> Tensor:
    """Keeps autograd out of a build's buffers, more quickly than `no_grad`."""
    return latents.detach() if latents.requires_grad else latents


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode autograd or a tracer must see each operator."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def _check_size(shape: Sequence[int]) -> None:
    if math.prod(shape[-3:]) > MAX_FRAME_ELEMENTS or math.prod(shape) > MAX_ELEMENTS:
        raise InputError(
            f"expected latents of at most {MAX_FRAME_ELEMENTS:,} values a frame and"
            f" {MAX_ELEMENTS:,} in all, got {list(shape)}"
        )


def example_shape(decoder: nn.Module, example: Tensor | Sequence[int] | None) -> Shape | None:
    """`(C, h, w)` from the example or from our loader, which gives 0 for an unknown side."""
    known = (
        decoder.latent_shape
        if isinstance(decoder, DcaeDecoder | VaeDecoder | ClipDecoder)
        else None
    )
    if example is None:
        return known
    shape = example.shape if isinstance(example, Tensor) else example
    if not (
        isinstance(shape, Sequence)
        and 3 <= len(shape) <= 5
        and all(isinstance(size, int) and size > 0 for size in shape[-3:])
    ):
        raise InputError(
            f"expected example to be latents or a shape ending in C,h,w, got {shape!r}"
        )
    _check_size(shape)
    if known is not None and shape[-3] != known[0]:
        raise InputError(f"expected an example with {known[0]} channels, got {list(shape)}")
    return tuple(shape[-3:])


def calibration_latents(example: Tensor | Sequence[int] | None) -> Tensor | None:
    """The strongest of the example's frames, and others spread evenly down to the weakest."""
    if not isinstance(example, Tensor) or not example.numel():
        return None
    frames = example.detach().reshape(-1, *example.shape[-3:]).float()
    if not frames.isfinite().all() or not frames.any():
        raise InputError("expected real latents to calibrate on, got zeros, NaNs or infinities")
    ranked = frames.flatten(1).norm(dim=1).argsort(descending=True)
    return frames[ranked[:: -(-len(ranked) // _CALIBRATION_FRAMES)]].cpu()


def check_frames(results: object, latents: Tensor) -> Tensor:
    """The one tensor of frames that a decoder must return."""
    match results:
        case [Tensor() as frames]:
            if frames.ndim == latents.ndim and frames.size(0) == latents.size(0):
                return frames
            got = str(list(frames.shape))
        case _:
            got = "something other than one tensor"
    raise InputError(f"expected the decoder to return frames of [{len(latents)},C,H,W], got {got}")


@contextmanager
def blaming_latents(shape: Shape) -> Iterator[None]:
    """Around the original decoder, which raises whatever its layers do at a wrong shape."""
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError, InputError, BackendError):
        raise
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"the decoder rejects latents of {list(shape)}: {summarize(error)}"
        ) from error
