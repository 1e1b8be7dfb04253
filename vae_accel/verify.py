"""Comparing a build's frames with the original decoder's, run in fp32."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from vae_accel.errors import InputError, RangeError, VerificationError
from vae_accel.settings import QUANTIZED

FRAME_RANGE = (-1.0, 1.0)
_PATCH = 16
_FP32_LIMIT = 1e-4
# Times the error of the original in bf16, over the frame and over its worst patch.
_ALLOWANCE = {"fp16": (1.25, 1.25), "bf16": (2.0, 4.0)}
_QUANTIZED_PATCH_DB = 12.0


@dataclass(frozen=True)
class Distance:
    """Of the worst frame: relative L2 error, the same for the worst patch, and both in dB."""

    error: float
    patch_error: float
    psnr: float
    patch_psnr: float


def distance(frames: Tensor, reference: Tensor) -> Distance:
    pairs = zip(_iterate_frames(frames), _iterate_frames(reference), strict=True)
    errors = torch.stack([_compute_frame_errors(*pair) for pair in pairs])
    error, patch_error, frame_rms, patch_rms = errors.amax(0).tolist()
    return Distance(error, patch_error, _decibels(frame_rms), _decibels(patch_rms))


def _iterate_frames(frames: Tensor) -> Iterator[Tensor]:
    """Yield `[C,H,W]` views, so that temporaries have the size of one frame."""
    return (frames[index] for index in product(*map(range, frames.shape[:-3])))


def _compute_frame_errors(frame: Tensor, reference: Tensor) -> Tensor:
    """The relative errors of the frame and of its worst patch, then the absolute ones."""
    if reference.device.type == "mps":  # it has no float64, and no pooling into unequal patches
        reference = reference.cpu()
    difference = frame.to(reference.device).to(torch.float64, copy=True).sub_(reference)
    squares = difference.square_().mean(0, keepdim=True)
    rows, columns = (math.ceil(side / _PATCH) for side in squares.shape[1:])
    patches = F.adaptive_avg_pool2d(squares, (rows, columns))
    absolute = torch.stack([squares.mean(), patches.amax()]).sqrt()
    reference_rms = difference.copy_(reference).square_().mean().sqrt().clamp_min(1e-6)
    return torch.cat([absolute / reference_rms, absolute])


def _is_finite(frames: Tensor) -> bool:
    return all(frame.isfinite().all() for frame in _iterate_frames(frames))


def _decibels(error: float) -> float:
    return 20 * math.log10((FRAME_RANGE[1] - FRAME_RANGE[0]) / max(error, 1e-12))


@dataclass(frozen=True)
class Limits:
    """The most relative error, or the least PSNR, over a frame and over its worst patch."""

    frame: float
    patch: float
    in_decibels: bool = False

    def check(self, frames: Tensor, expected: Tensor, precision: str) -> Distance:
        """Return how far `frames` are off, or raise if it is too far."""
        if frames.shape != expected.shape:
            raise VerificationError(
                f"it gave frames of {list(frames.shape)}, expected {list(expected.shape)}"
            )
        if not _is_finite(frames):
            raise RangeError(f"it gave values that are not finite in {precision}")
        found = distance(frames, expected)
        if self.in_decibels:
            if not (found.psnr >= self.frame and found.patch_psnr >= self.patch):
                raise RangeError(
                    f"its PSNR in {precision} is {found.psnr:.1f} dB ({found.patch_psnr:.1f} on the"
                    f" worst patch), and the floor is {self.frame:g} ({self.patch:g})"
                )
        elif not (found.error <= self.frame and found.patch_error <= self.patch):
            raise VerificationError(
                f"its error is {found.error:.1e} ({found.patch_error:.1e} on the worst patch), and"
                f" the limit in {precision} is {self.frame:.1e} ({self.patch:.1e})"
            )
        return found


class Reference:
    """Latents with the frames that the original makes of them."""

    def __init__(self, latents: Tensor, original: Callable[[Tensor, torch.dtype], Tensor]) -> None:
        self.latents, self._original = latents, original
        self.frames = original(latents, torch.float32)

    @cached_property
    def _bf16(self) -> Distance:
        """Where the original cannot run in bf16, rounding its frames gives a stricter measure."""
        with suppress(InputError):
            if _is_finite(frames := self._original(self.latents, torch.bfloat16)):
                return distance(frames, self.frames)
        return distance(self.frames.bfloat16(), self.frames)

    def limits(self, precision: str, min_psnr: float) -> Limits:
        if precision in QUANTIZED:
            return Limits(min_psnr, min_psnr - _QUANTIZED_PATCH_DB, in_decibels=True)
        if precision not in _ALLOWANCE:
            return Limits(_FP32_LIMIT, _FP32_LIMIT)
        on_frame, on_patch = _ALLOWANCE[precision]
        return Limits(
            max(_FP32_LIMIT, on_frame * self._bf16.error),
            max(_FP32_LIMIT, on_patch * self._bf16.patch_error),
        )
