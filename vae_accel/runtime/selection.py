"""Choosing a back end: the fastest verified one of the first tier in which any works."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field

import torch

from vae_accel.backends import get_backend
from vae_accel.backends.protocol import Variant
from vae_accel.cache import Cache, make_key
from vae_accel.errors import BackendError, CaptureError, InputError, RangeError, summarize
from vae_accel.runtime.build import Build, obtain
from vae_accel.runtime.report import Attempt, Report
from vae_accel.runtime.workload import Workload
from vae_accel.settings import DTYPES, QUANTIZED, WIDER
from vae_accel.torch_state import is_nvidia

_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass
class Setbacks:
    """What went wrong while decoding, and so is not tried again. The values are the reasons."""

    backends: dict[str, str] = field(default_factory=dict)
    precisions: dict[str, str] = field(default_factory=dict)


def widen_precision(precision: str, backend_name: str) -> str:
    """A backend without bf16 has the same range in fp32."""
    wider = WIDER[precision]
    return (
        "fp32" if wider == "bf16" and wider not in get_backend(backend_name).precisions else wider
    )


class Selection:
    def __init__(
        self, workload: Workload, cache: Cache, setbacks: Setbacks, warn: Callable[[str, str], None]
    ) -> None:
        self._workload, self._settings, self._cache = workload, workload.settings, cache
        self._setbacks, self._warn = setbacks, warn
        self._attempts: list[Attempt] = []
        self._untraceable: str | None = None
        self._out_of_memory = False
        self._last_error: Exception | None = None

    def run(self) -> tuple[Build, Report]:
        tiers = self._tiers()
        self._untraceable = self._workload.behavior.rejection_reason
        if tiers != [["eager"]] and self._untraceable is None:
            try:
                self._workload.trace(DTYPES[self._precision(tiers[0][0])])
            except CaptureError as error:
                self._untraceable = summarize(error)
        key = self._key(tiers)
        build = self._remembered(key) or self._search(tiers, key)
        if (build.backend not in tiers[0] and self._all_failed(tiers[0])) or self._untraceable:
            self._warn_of(self._attempts, build)
        else:  # a library that was never installed is no fallback
            self._warn_of([a for a in self._attempts if not self._unavailable(a.backend)], build)
        self._workload.forget_reference()
        gc.collect()  # graphs are cyclic, and hold full-precision weights
        return build, self._report(build)

    def _tiers(self) -> list[list[str]]:
        if self._settings.backend is not None:
            return [[self._settings.backend]]
        if self._settings.use_tensorrt:
            first = ["tensorrt"]
        elif self._workload.device.type == "cpu":
            first = ["onnxruntime"]
        elif not is_nvidia(self._workload.device):
            return [["compile"], ["eager"]]
        else:
            first = ["triton"] if self._settings.use_tensorrt is False else ["triton", "tensorrt"]
        return [first, ["compile"], ["eager"]]

    def _precision(self, name: str) -> str:
        settings = self._settings
        precision = settings.tensorrt_precision if name == "tensorrt" else settings.precision
        if name == "eager" and (precision is None or self._untraceable):
            precision = _PRECISIONS.get(self._workload.dtype, "fp32")
        elif precision is None:
            precision = "fp16" if self._workload.device.type == "cuda" else "fp32"
        while precision in self._setbacks.precisions or (precision in WIDER and not settings.guard):
            precision = widen_precision(precision, name)
        return precision

    def _unavailable(self, name: str) -> str | None:
        return get_backend(name).why_unavailable(self._workload.device)

    def _key(self, tiers: list[list[str]]) -> str | None:
        if self._workload.key is None or self._setbacks.backends:
            return None
        candidates = [
            (
                name,
                self._precision(name),
                self._unavailable(name) or get_backend(name).identity(self._settings),
            )
            for name in tiers[0]
        ]
        quantized = any(self._precision(name) in QUANTIZED for name in tiers[0])
        calibration = self._workload.calibration_key if quantized else None
        insists = self._settings.use_tensorrt
        return make_key(self._workload.key, tiers, candidates, insists, calibration)

    def _remembered(self, key: str | None) -> Build | None:
        if key is None or (record := self._cache.recall(key)) is None:
            return None
        try:
            build = obtain(
                self._workload, record["backend"], Variant(*record["variant"]), self._cache
            )
        except Exception:
            return None  # the search meets the failure again, and reports it
        self._attempts = [Attempt(**attempt) for attempt in record["attempts"]]
        return build

    def _search(self, tiers: list[list[str]], key: str | None) -> Build:
        for tier in tiers:
            if tier == ["eager"] and self._out_of_memory:
                raise torch.OutOfMemoryError("every backend ran out of memory")
            best = min(self._working(tier), key=lambda timed: timed[0], default=None)
            if best is not None:
                break
        else:
            last = self._attempts[-1]
            raise BackendError(f"cannot use {last.backend}: {last.failure}") from self._last_error
        if len(tiers) > 1 and not self._settings.use_tensorrt and tier != ["eager"]:
            best = min([best, *self._working(["eager"])], key=lambda timed: timed[0])
        build = best[1]
        # A fallback's cause may pass, so it is not remembered.
        if key is not None and tier is tiers[0] and not self._out_of_memory:
            record = {"backend": build.backend, "variant": (build.job.precision, build.job.variant)}
            attempts = [asdict(attempt) for attempt in self._attempts]
            self._cache.remember(
                key, record | {"label": f"choice of {build.backend}", "attempts": attempts}
            )
        return build

    def _working(self, names: list[str]) -> Iterator[tuple[float, Build]]:
        for name in names:
            backend, precision = get_backend(name), self._precision(name)
            reason = self._setbacks.backends.get(name) or self._unavailable(name)
            if reason := reason or (self._untraceable if name != "eager" else None):
                self._attempts.append(Attempt(name, precision, failure=reason))
                continue
            variants = backend.variants(precision, self._settings)
            for variant in variants:  # which grows
                try:
                    yield self._timed(name, variant)
                except InputError:
                    raise
                except Exception as error:
                    self._attempts.append(Attempt(name, *variant, failure=summarize(error)))
                    if isinstance(error, CaptureError) and not self._settings.backend:
                        self._untraceable = summarize(error)
                    self._out_of_memory |= isinstance(error, torch.OutOfMemoryError)
                    self._out_of_memory |= "out of memory" in str(error).lower()
                    self._last_error = error if self._settings.backend else None
                    if isinstance(error, RangeError) and variant.precision in WIDER:
                        wider = variant._replace(precision=widen_precision(variant.precision, name))
                        variants += [wider] * (wider not in variants)

    def _timed(self, name: str, variant: Variant) -> tuple[float, Build]:
        build = obtain(self._workload, name, variant, self._cache)
        # Running a decoder that could not be traced may have side effects.
        untimed = self._untraceable or self._workload.key is None
        milliseconds = None if untimed else build.milliseconds()
        error, psnr = build.accuracy
        layers = dict(build.runner.layers)
        self._attempts.append(Attempt(name, *variant, milliseconds, error, psnr, layers))
        return milliseconds or 0.0, build

    def _all_failed(self, names: list[str]) -> bool:
        return all(attempt.failure for attempt in self._attempts if attempt.backend in names)

    def _warn_of(self, attempts: list[Attempt], build: Build) -> None:
        for attempt in attempts:
            if attempt.failure is not None:
                self._warn(
                    attempt.failure,
                    f"Not using {attempt.name} in {attempt.precision}: {attempt.failure}."
                    f" Using {build.backend} in {build.job.precision}.",
                )

    def _report(self, build: Build) -> Report:
        notes = [*build.runner.notes, *self._workload.notes]
        is_split = self._workload.behavior.is_independent
        if self._untraceable:
            notes.append(
                f"The original runs{'' if is_split else ', on whole clips'}: {self._untraceable}"
            )
        notes += [f"Left {name}: {reason}" for name, reason in self._setbacks.precisions.items()]
        asked, used = self._precision(build.backend), build.job.precision
        worked = {(a.backend, a.precision) for a in self._attempts if a.failure is None}
        if asked != used and (build.backend, asked) in worked:
            notes.append(f"The {used} build is faster than the {asked} one, and is used instead")
        return Report(
            build.backend,
            used,
            build.job.variant,
            *build.accuracy,
            from_cache=build.from_cache,
            frames_in_flight=max(build.runner.batch_sizes) if is_split else None,
            attempts=tuple(self._attempts),
            rewrites=dict(build.runner.rewrites),
            layers=dict(build.runner.layers),
            notes=tuple(notes),
        )
