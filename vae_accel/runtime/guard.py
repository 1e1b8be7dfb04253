"""Checks that run on the device with a call, and are read once at its end."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.linalg import vector_norm

from vae_accel.backends.lanes import lease_stream
from vae_accel.errors import RangeError
from vae_accel.timing import synchronize
from vae_accel.torch_state import is_nvidia, on_device


class DecoderChanged(Exception):
    """The frames came from weights that the decoder no longer has."""


@dataclass(frozen=True)
class Calibrated:
    """The latents for which a quantized build keeps its PSNR floor."""

    strength: float
    """The largest root mean square of a frame's latent."""
    peak: float | None = None
    """Set where larger values would be clipped unseen."""

    @classmethod
    def of(cls, samples: Tensor, spare_db: float, peak: float | None) -> "Calibrated":
        """Errors grow with the signal, so decibels above the floor allow stronger latents."""
        return cls(_norms(samples).max().item() / _root(samples) * 10 ** (spare_db / 20), peak)


class Guard:
    """A context around one call at a time. Leaving it waits, and raises if a check failed.

    Kernels set `overflowed` and `changed`, which lie in host memory and so need no copy.
    """

    def __init__(self, precision: str, device: torch.device) -> None:
        self.device, self._overflow = device, f"a value overflowed {precision}"
        self._limits: list[tuple[Tensor, float, Callable[[float], Exception]]] = []
        alarms = torch.zeros(2, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._alarms, self.overflowed, self.changed = alarms.numpy(), alarms[:1], alarms[1:]
        self._side_stream: torch.cuda.Stream | None = None
        self._start = torch.Event(device) if is_nvidia(device) else None
        self._deferred_check: Callable[[Guard], None] | None = None

    def __enter__(self) -> "Guard":
        if self._start is not None:
            self._start.record(torch.accelerator.current_stream(self.device.index))
        return self

    def defer_check(self, check: Callable[["Guard"], None]) -> None:
        """Until the first step is launched, whose small first layers leave most of the GPU idle."""
        self._deferred_check = check

    def launch_deferred_check(self) -> None:
        check, self._deferred_check = self._deferred_check, None
        if check is not None:
            check(self)

    def fork_stream(self) -> torch.cuda.Stream:
        """A side stream, which follows the work that the caller queued before this call."""
        if self._side_stream is None:
            with on_device(self.device):
                self._side_stream = lease_stream(self)
        assert self._start is not None
        self._start.wait(self._side_stream)
        return self._side_stream

    def __exit__(self, failure: object, *_: object) -> None:
        limits, self._limits = self._limits, []
        if self._side_stream is not None:
            self._side_stream.synchronize()
        synchronize(self.device)  # after a failure too, or a kernel could still set an alarm
        overflowed, changed = self._alarms.tolist()
        if overflowed or changed:
            self._alarms.fill(0)
        if failure is not None:
            return
        if changed:
            raise DecoderChanged
        for values, most, error in reversed(limits):
            for value in values.tolist():
                if not abs(value) <= most:
                    raise error(value)
        if overflowed:
            raise RangeError(self._overflow)

    def limit(self, values: Tensor, most: float, error: Callable[[float], Exception]) -> None:
        """Of the limits that are broken, the last one raises its error."""
        # Leaving the guard waits for its own GPU's copies alone.
        values = values.flatten().to(
            "cpu", non_blocking=values.is_cuda and values.device == self.device
        )
        self._limits.append((values, most, error))

    def see_frames(self, frames: Tensor) -> None:
        total = frames.sum(dtype=torch.float32)
        self.limit(total, sys.float_info.max, lambda _: RangeError(self._overflow))

    def see_latents(self, latents: Tensor, calibrated: Calibrated | None) -> None:
        if calibrated is None:
            return

        def limit(name: str, values: Tensor, most: float, unit: float = 1) -> None:
            text = f"latents with a {name} of {{:.3g}} are past the calibrated {most:.3g}"
            self.limit(values, most * unit, lambda found: RangeError(text.format(found / unit)))

        limit("root mean square", _norms(latents), calibrated.strength, _root(latents))
        if calibrated.peak is not None:
            limit("peak", peak(latents), calibrated.peak)


def peak(latents: Tensor) -> Tensor:
    """The largest magnitude, or NaN if there is one."""
    return vector_norm(latents, math.inf)  # type: ignore[no-any-return]


def _norms(latents: Tensor) -> Tensor:
    """Of each frame's latent, in one kernel."""
    wide = torch.promote_types(latents.dtype, torch.float32)
    return vector_norm(latents, dim=(-3, -2, -1), dtype=wide)  # type: ignore[no-any-return]


def _root(latents: Tensor) -> float:
    """A frame's norm over its root mean square."""
    return math.sqrt(latents.shape[-3:].numel())


@cache
def runs_kernels(device: torch.device) -> bool:
    """Triton may be missing, or lack a C compiler."""
    if not is_nvidia(device):
        return False
    try:
        from vae_accel.kernels.present import copy_frames

        frames = torch.zeros(16, dtype=torch.half, device=device)
        with torch.cuda.device(device):
            copy_frames(frames.bfloat16(), frames, frames.int())
    except Exception:
        return False
    return True
