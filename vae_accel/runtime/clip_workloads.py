"""Workloads whose samples are clips, which go through a back end one at a time."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, override

import torch
from torch import Tensor, nn

from vae_accel.backends.eager import eager_runner
from vae_accel.backends.protocol import Job, Runner, Timing
from vae_accel.cache import make_key
from vae_accel.graph.program import value
from vae_accel.models.clips import CausalDecoder, ClipDecoder, Stepping
from vae_accel.models.cloning import clone_module
from vae_accel.models.step import Step
from vae_accel.runtime.output import Output
from vae_accel.runtime.recurrence import Continuation
from vae_accel.runtime.workload import Workload
from vae_accel.settings import Settings
from vae_accel.shapes import Shape
from vae_accel.verify import FRAME_RANGE

# Two frames of history have both been used by the third latent.
_CHECKED_LATENTS = 3
# Quantization errors build up in the state for longer.
_QUANTIZED_LATENTS = 12


def workload_for(decoder: nn.Module, shape: Shape, *others: Any) -> Workload:
    if isinstance(decoder, CausalDecoder) and len(shape) == 3:
        return CausalWorkload(decoder, shape, *others)
    if isinstance(decoder, ClipDecoder):
        return ClipWorkload(decoder, shape, *others)
    return Workload(decoder, shape, *others)


class ClipWorkload(Workload):
    """One step decodes a whole clip, so the shape is `(T,C,h,w)`."""

    def __init__(self, decoder: ClipDecoder, shape: Shape, *others: Any) -> None:
        self._length = shape[0]
        super().__init__(decoder, shape, *others)
        self.batch = 1
        # Frames are compared at the usual range's scale, so that decibels mean the same.
        low, high = decoder.frame_range
        self._gain = (FRAME_RANGE[1] - FRAME_RANGE[0]) / (high - low)

    @override
    def as_samples(self, latents: Tensor) -> Tensor:
        clip = latents[0] if latents.ndim == 5 else latents
        return clip[None, torch.arange(self._length, device="cpu") % len(clip)]

    @override
    def jobs(self, precision: str, variant: str = "") -> list[Job]:
        floor = self.settings.min_psnr + 20 * math.log10(self._gain)
        # An engine file holds one step of frames.
        settings = replace(self.settings, min_psnr=floor, engine_path=None)
        return [replace(self.job(precision, variant), settings=settings)]

    @override
    def frames(self, runner: Runner, latents: Tensor) -> Tensor:
        return self._gain * super().frames(runner, latents)

    @override
    def original(self, latents: Tensor, dtype: torch.dtype) -> Tensor:
        """Never on the CPU instead, where a clip would take hours."""
        return self._gain * self._original_on(self.device, latents, dtype)


class CausalWorkload(ClipWorkload):
    """A first step and a steady one, which are verified together on a short clip."""

    def __init__(
        self,
        decoder: CausalDecoder,
        shape: Shape,
        device: torch.device,
        dtype: torch.dtype,
        settings: Settings,
        *others: Any,
    ) -> None:
        length = _QUANTIZED_LATENTS if settings.quantizes else _CHECKED_LATENTS
        super().__init__(decoder, (length, *shape), device, dtype, settings, *others)
        self._decoder, self._first = decoder, Step(Stepping(decoder), (shape,))
        self._steps = [self._first]
        self._capture = cache(lambda step, dtype: self.capture_step(step, 1, dtype))

    @override
    def trace(self, dtype: torch.dtype) -> None:
        self._check_behavior()
        _, *state = map(value, self._capture(self._first, dtype).results)
        first = replace(self._first, results=1 + len(state))
        steady = replace(first, shapes=(*first.shapes, *(tuple(x.shape[1:]) for x in state)))
        steps = [steady] if self._decoder.starts_blank else [first, steady]
        fingerprints = [self._capture(step, dtype).fingerprint() for step in steps]
        self._steps, self.key = steps, make_key(fingerprints, self._identity())

    @override
    def jobs(self, precision: str, variant: str = "") -> list[Job]:
        (job,) = super().jobs(precision, variant)
        return [
            replace(
                job,
                step=step,
                captured=partial(self._capture, step),
                samples=self.samples[0, 1:],
                sample_state=self._first_state if len(step.shapes) > 1 else tuple,
                may_leave_shuffle=len(self._steps) == 1,
            )
            for step in self._steps
        ]

    def _first_state(self) -> Sequence[Tensor]:
        module = clone_module(self._first.module, torch.float32)
        return eager_runner(module, torch.float32, self.device, 1).run(self.samples[0, :1])[1:]

    @override
    def joined(self, runners: Sequence[Runner]) -> Runner:
        first, steady = runners[0].run, runners[-1].run
        zero = torch.zeros((), device=self.device)
        blank = [zero.expand(1, *shape) for shape in self._steps[0].shapes[1:]]

        def run(latent: Tensor, *state: Tensor) -> Sequence[Tensor]:
            return steady(latent, *state) if state else first(latent, *blank)

        def profile() -> list[Timing]:
            return [timing for each in runners if each.profile for timing in each.profile()]

        return replace(
            runners[-1],
            run=run,
            rewrites=sum((Counter(runner.rewrites) for runner in runners), Counter[str]()),
            notes=[*dict.fromkeys(note for runner in runners for note in runner.notes)],
            profile=runners[-1].profile and profile,
        )

    @override
    def frames(self, runner: Runner, latents: Tensor) -> Tensor:
        return self._gain * Continuation(self._decoder)(runner, latents, Output(torch.float32))
