"""Decoding latents of one shape with the build that was chosen for it."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from vae_accel.cache import Cache, make_key
from vae_accel.errors import InputError
from vae_accel.models.hooks import GLOBAL_HOOKS, get_weight_hook_reason
from vae_accel.models.step import find_first_weight, placement
from vae_accel.runtime.behavior import Behavior, probe_frames_dtype
from vae_accel.runtime.build import Build
from vae_accel.runtime.chunks import Feed
from vae_accel.runtime.fallback_policy import MemoryBackoff
from vae_accel.runtime.guard import Calibrated, DecoderChanged, Guard
from vae_accel.runtime.output import Output
from vae_accel.runtime.report import Report
from vae_accel.runtime.workload import Workload
from vae_accel.settings import QUANTIZED
from vae_accel.torch_state import plain_mode
from vae_accel.verify import Reference

_CONFIRMED_FRAMES = 2


class Plan:
    def __init__(
        self, workload: Workload, build: Build, report: Report, cache: Cache, matches_dtype: bool
    ) -> None:
        """With `matches_dtype`, frames always have the dtype that the eager module returns."""
        self.workload, self.build, self.report = workload, build, report
        self.behavior, self.device = workload.behavior, workload.device
        self.failures = list[Exception]()
        self._module_guard = workload.behavior.module_guard if workload.settings.guard else None
        # Finding it takes long. A move or a cast keeps it, and the guard sees if it is replaced.
        first_weight = None if self._module_guard is None else find_first_weight(workload.decoder)
        self._first_weight = first_weight if isinstance(first_weight, nn.Parameter) else None
        self._matches_dtype, self._frames_dtypes = matches_dtype, dict[object, torch.dtype]()
        self._device_type = workload.device.type
        self._cache = cache
        self._confirmation = make_key(build.key, workload.reference_key, "real latents")
        self._confirmed = (
            build.key is None
            or self._module_guard is None
            or cache.recall(self._confirmation) is not None
        )
        guarded = self._module_guard is not None
        self._guard = Guard(build.job.precision, workload.device) if guarded else None
        self._calibrated = None
        if build.job.precision in QUANTIZED and build.distance is not None:
            spare = build.distance.psnr - workload.settings.min_psnr
            self._calibrated = Calibrated.of(workload.samples, spare, build.runner.largest_latent)

    @property
    def is_settled(self) -> bool:
        """Whether it has passed on real latents, and each call waits for its frames."""
        return self._confirmed and self._module_guard is not None

    def get_frames_dtype(self, latents: Tensor) -> torch.dtype:
        """Raises `DecoderChanged` if the decoder has left the build's device."""
        weight = self._first_weight
        if weight is None or weight.dtype.itemsize == 1:
            device, dtype = placement(self.workload.decoder, latents)
        else:
            device, dtype = weight.device, weight.dtype
        if device != self.device:
            raise DecoderChanged
        uses_autocast = torch.is_autocast_enabled(self._device_type)
        if not (uses_autocast or self._matches_dtype):
            return dtype
        latents_dtype = latents.dtype if self._matches_dtype else dtype
        key = (dtype, latents_dtype, uses_autocast and torch.get_autocast_dtype(self._device_type))
        if key not in self._frames_dtypes:
            self.check_decoder()  # a changed decoder may have side effects
            self._frames_dtypes[key] = self._probe_frames_dtype(latents_dtype, dtype)
        return self._frames_dtypes[key]

    def _probe_frames_dtype(self, *latents_dtypes: torch.dtype) -> torch.dtype:
        workload = self.workload
        for dtype in dict.fromkeys(latents_dtypes):
            with suppress(InputError):  # a build casts latents that the eager module would reject
                return probe_frames_dtype(
                    workload.step.module, workload.shape, workload.device, dtype
                )
        return dtype

    def decode(self, latents: Tensor, feed: Feed, output: Output) -> Tensor:
        """New frames, or an exception that says why these cannot be trusted."""
        if self.failures:
            raise self.failures.pop()
        if not self._confirmed:
            with plain_mode(self.device):
                self._confirm(self.workload.as_samples(latents[:_CONFIRMED_FRAMES]))
        if self._guard is None or self._module_guard is None:
            return feed(self.build.runner, latents, output, None)
        with self._guard as guard:
            guard.defer_check(self._module_guard.launch_checksums)
            frames = feed(self.build.runner, latents, output, guard)
            # The GPU is at work meanwhile, so the host's share of these checks is free.
            guard.launch_deferred_check()
            self._module_guard.check_objects()
            guard.see_latents(latents, self._calibrated)
        return frames

    def check_decoder(self) -> None:
        if self._module_guard is not None:
            self._module_guard.check_now(self.device)

    def _confirm(self, latents: Tensor) -> None:
        """Verify once more on real latents. Constant ones, as in a warm-up, do not count."""
        self.check_decoder()
        if latents.isfinite().all() and latents.min() < latents.max():
            latents = latents.to(self.device, torch.float32)
            reference = Reference(latents, self.workload.original)
            if reference.frames.isfinite().all():
                self.build.verify(reference)
                self._cache.remember(self._confirmation, {"label": "verdict on real latents"})
                self._confirmed = True


class EagerPlan:
    """The decision to run the caller's module. It keeps no tensor of a build."""

    def __init__(
        self, decoder: nn.Module, behavior: Behavior, report: Report, batch_size: int, guard: bool
    ) -> None:
        self._decoder, self.behavior, self.report = decoder, behavior, report
        self.batch_size = batch_size if behavior.is_independent else None
        self.memory_backoff: MemoryBackoff | None = None
        self._module_guard = behavior.module_guard if guard else None
        self._modes = self._read_modes()

    def check(self, latents: Tensor, splits_latents: bool) -> None:
        """Raise `DecoderChanged` if a backend may work now, or if splitting may now be wrong."""
        backoff = self.memory_backoff
        if (backoff and backoff.count_call(latents)) or self._read_modes() != self._modes:
            raise DecoderChanged
        if splits_latents and self._module_guard is not None:
            self._module_guard.check_now(placement(self._decoder, latents)[0])

    def _read_modes(self) -> list[object]:
        decoder = self._decoder
        weight_hook_reason = get_weight_hook_reason(decoder)
        return [
            weight_hook_reason or placement(decoder),  # an offloaded decoder moves at each call
            [*map(len, GLOBAL_HOOKS)],
            [
                (each.training, len(each._forward_pre_hooks), len(each._forward_hooks))
                for each in decoder.modules()
            ],
        ]
