"""Finding the plan for a latent shape, and replacing it after a failure."""

import gc
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from vae_accel.cache import Cache
from vae_accel.errors import BackendError, InputError, RangeError, summarize
from vae_accel.models.adapter import Adapter
from vae_accel.models.clips import ClipDecoder
from vae_accel.models.step import placement
from vae_accel.runtime.behavior import Behavior, assume_behavior
from vae_accel.runtime.chunks import Feed
from vae_accel.runtime.clip_workloads import workload_for
from vae_accel.runtime.fallback_policy import PLAN_OWNERS, MemoryBackoff, WarningLog
from vae_accel.runtime.guard import DecoderChanged
from vae_accel.runtime.output import Output
from vae_accel.runtime.plan import EagerPlan, Plan
from vae_accel.runtime.repeat import Repeat
from vae_accel.runtime.report import Report, original_report
from vae_accel.runtime.selection import Selection, Setbacks, widen_precision
from vae_accel.runtime.workload import Workload
from vae_accel.settings import WIDER, Settings
from vae_accel.shapes import Shape
from vae_accel.torch_state import plain_mode, release_cached_memory

logger = logging.getLogger(__name__)

MAX_RESIDENT_SHAPES = 4
_MAX_REBUILDS = 2


class Dispatcher:
    """Its callers hold `lock`. A copy or a pickle has no plans, and loads them from the cache."""

    def __init__(
        self, decoder: nn.Module, settings: Settings, output: Output, calibration: Tensor | None
    ) -> None:
        self._decoder, self._settings = decoder, settings
        self._output, self._calibration = output, calibration
        self.is_patch = isinstance(decoder, Adapter) and decoder.is_patched
        self.report, self.lock = Report(), threading.RLock()
        self.plans: OrderedDict[Shape, Plan | EagerPlan] = OrderedDict()
        self.resident_shapes = MAX_RESIDENT_SHAPES
        self.repeat: Repeat | None = None
        self._cache = Cache(settings.cache_dir, settings.max_cache_bytes)
        self._setbacks, self._warn = Setbacks(), WarningLog().warn_once
        self._last_stream: torch.cuda.Stream | None = None
        self._memory_retry_count = 0
        PLAN_OWNERS.add(self)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Dispatcher, (self._decoder, self._settings, self._output, self._calibration)

    def drop_plans(self) -> bool:
        """Return whether there was a build to free."""
        had_builds = any(isinstance(plan, Plan) for plan in self.plans.values())
        self.plans.clear()
        self.repeat = None
        gc.collect()
        return had_builds

    def is_bypassed(self, latent_size: Shape) -> bool:
        decoder = self._decoder
        if not isinstance(decoder, Adapter | ClipDecoder):
            return False
        if (reason := decoder.get_bypass_reason(latent_size)) is None:
            return False
        if self._settings.backend not in (None, "eager"):
            raise BackendError(f"cannot use {self._settings.backend}: {reason}")
        self.repeat, self.report = None, self._report_fallback(reason, reason)
        return True

    def get_behavior(self, latents: Tensor) -> Behavior:
        """Of the decoder as it is now, for `[N,C,h,w]` latents."""
        shape = tuple(latents.shape[1:])
        if self.is_bypassed(shape[1:]):
            return assume_behavior(self._decoder)
        plan = self.get_plan(shape, latents)
        try:
            plan.check(latents, True) if isinstance(plan, EagerPlan) else plan.check_decoder()
        except DecoderChanged:
            del plan
            self.drop_plans()
            plan = self.get_plan(shape, latents)
        return plan.behavior

    def decode_compiled(
        self, latents: Tensor, shape: Shape, feed: Feed, decode_fp32: Callable[[], Tensor]
    ) -> Tensor | int | None:
        """The frames, or else the eager module's batch size. Each failure rules something out."""
        rebuild_count = 0
        while rebuild_count <= _MAX_REBUILDS:
            plan, memory_error = self.get_plan(shape, latents), None
            try:
                if isinstance(plan, EagerPlan):
                    plan.check(latents, splits_latents=not self.is_patch and len(latents) > 1)
                    return plan.batch_size
                frames = self._run(plan, latents, feed)
                self._memory_retry_count = 0
                return frames
            except DecoderChanged:
                logger.info("The decoder has changed, and is built again")
                rebuild_count += 1
            except Exception as error:
                if isinstance(plan, EagerPlan):
                    return None  # its guard failed to run
                if isinstance(error, torch.OutOfMemoryError):
                    memory_error = self._describe_failure(error)
                elif not self._rule_out(plan, error, latents, decode_fp32):
                    return 1
            behavior = plan.behavior
            del plan
            self.drop_plans()
            if memory_error is not None:
                self.plans[shape] = self._make_eager_plan(behavior, latents, memory_error, True)
        reason = "the decoder keeps changing"
        self.report = self._report_fallback(reason, reason)
        return None

    def _rule_out(
        self, plan: Plan, error: Exception, latents: Tensor, decode_fp32: Callable[[], Tensor]
    ) -> bool:
        """Exclude the precision or the backend that failed. Return False if neither is at fault."""
        name, precision, reason = plan.build.backend, plan.build.job.precision, summarize(error)
        if isinstance(error, RangeError):
            if not latents.isfinite().all():
                return False
            if precision in WIDER:
                self._setbacks.precisions[precision] = reason
                self._warn(
                    reason,
                    f"Moving from {precision} to {widen_precision(precision, name)}: {reason}.",
                )
                return True
            if not decode_fp32().isfinite().all():
                return False
        if self._settings.backend is not None:
            raise BackendError(f"{name} failed while decoding: {reason}") from error
        self._setbacks.backends[name] = f"it failed while decoding ({reason})"
        return True

    def _run(self, plan: Plan, latents: Tensor, feed: Feed) -> Tensor:
        output, device = self._output.for_decoder_in(plan.get_frames_dtype(latents)), plan.device
        if not self._settings.guard and device.type == "cuda":
            self._wait_for_last_call(device)
        # Each chunk's own copy from the host would wait for the chunk before it.
        return plan.decode(latents.to(device), feed, output)

    def _wait_for_last_call(self, device: torch.device) -> None:
        """Calls share buffers, and without the guard one may still be running on another stream."""
        stream = torch.cuda.current_stream(device)
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream

    def get_plan(
        self, shape: Shape, latents: Tensor | None, is_example: bool = False
    ) -> Plan | EagerPlan:
        self.repeat = None  # which would keep an evicted plan alive
        if shape not in self.plans:
            self.plans[shape] = self._make_plan(shape, latents, is_example)
            while len(self.plans) > self.resident_shapes:
                self.plans.popitem(last=False)
                gc.collect()
        self.plans.move_to_end(shape)
        self.report = (plan := self.plans[shape]).report
        return plan

    def _make_plan(
        self, shape: Shape, latents: Tensor | None, is_example: bool
    ) -> Plan | EagerPlan:
        decoder, settings, behavior = self._decoder, self._settings, None
        device, dtype = placement(decoder, latents)
        try:
            with plain_mode(device):
                workload = workload_for(decoder, shape, device, dtype, settings, self._calibration)
                behavior = workload.behavior
                return self._select_plan(workload, is_example)
        except Exception as error:
            if isinstance(error, InputError) and (is_example or not self.is_patch):
                raise
            reason = self._describe_failure(error)
            is_out_of_memory = isinstance(error, torch.OutOfMemoryError)
        if behavior is not None:
            del workload
        self.drop_plans()  # which may hold the memory that the eager module needs
        behavior = behavior or assume_behavior(decoder)
        if is_out_of_memory:  # a call's failure may be transient, and a build's seldom is
            self._memory_retry_count = max(self._memory_retry_count, 2)
        return self._make_eager_plan(behavior, latents, reason, is_out_of_memory)

    def _select_plan(self, workload: Workload, is_example: bool) -> Plan | EagerPlan:
        behavior, settings = workload.behavior, self._settings
        if behavior.rejects_latents and (is_example or settings.backend not in (None, "eager")):
            raise InputError(behavior.rejection_reason)
        # The eager module raises its own error, which needs no warning before it.
        warn = (lambda *_: None) if behavior.rejects_latents else self._warn
        build, report = Selection(workload, self._cache, self._setbacks, warn).run()
        if build.is_original:
            return EagerPlan(self._decoder, behavior, report, workload.batch, settings.guard)
        return Plan(workload, build, report, self._cache, self.is_patch)

    def _make_eager_plan(
        self, behavior: Behavior, latents: Tensor | None, reason: str, is_out_of_memory: bool
    ) -> EagerPlan:
        report = self._report_fallback(reason.partition(":")[0], reason)
        plan = EagerPlan(self._decoder, behavior, report, 1, self._settings.guard)
        if is_out_of_memory:
            release_cached_memory()  # the pools of freed CUDA graphs serve no other allocation
            device = placement(self._decoder, latents)[0]
            plan.memory_backoff = MemoryBackoff(device, latents, self._memory_retry_count)
            self._memory_retry_count += 1
        return plan

    def _describe_failure(self, error: Exception) -> str:
        """With a named backend there is no fallback, so `error` is raised."""
        backend, is_out_of_memory = (
            self._settings.backend,
            isinstance(error, torch.OutOfMemoryError),
        )
        if backend is not None and not (backend == "eager" and is_out_of_memory):
            raise error
        return summarize(error)

    def _report_fallback(self, cause: str, reason: str) -> Report:
        self._warn(cause, f"Leaving a call to the original decoder: {reason}.")
        return original_report(reason)
