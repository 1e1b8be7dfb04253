"""`load_engine`: decoding from a bundle or an engine file, with no model code."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from vae_accel.backends import get_backend
from vae_accel.backends.protocol import Runner
from vae_accel.backends.tensorrt.bindings import library
from vae_accel.backends.tensorrt.builder import build_engine
from vae_accel.backends.tensorrt.engine import Engine
from vae_accel.cache import Cache, make_key
from vae_accel.errors import BackendError, InputError, summarize
from vae_accel.models.checkpoint import read_tensors
from vae_accel.onnx.bundle import ENGINE, GRAPH, SAMPLES, Manifest, open_bundle
from vae_accel.runtime.chunks import decode_frames, run_in_chunks
from vae_accel.runtime.dispatcher import MAX_RESIDENT_SHAPES
from vae_accel.runtime.guard import Calibrated, Guard, peak
from vae_accel.runtime.inputs import check_latents, detached, pick_device
from vae_accel.runtime.output import Output
from vae_accel.runtime.report import Attempt, Report
from vae_accel.settings import PathLike, cache_directory, check_batch_size, choice
from vae_accel.shapes import Profile, Shape, why_not_taken
from vae_accel.torch_state import plain_mode
from vae_accel.verify import Distance

logger = logging.getLogger(__name__)

type Start = Callable[[Shape], Runner]


def load_engine(
    path: PathLike,
    batch_size: int = 8,
    *,
    backend: Literal["tensorrt", "onnxruntime"] | None = None,
    device: str | torch.device | None = None,
    output: Literal["float", "uint8"] = "float",
    cache_dir: PathLike | None = None,
) -> "LoadedFunction":
    """Return a function from `[B,T,C,h,w]` latents to frames. Load only files that you trust.

    Args:
        path: A bundle's folder, which is checked against its samples, or a TensorRT engine.
        batch_size: The most frames in flight at once.
        backend: By default TensorRT where it works, and else ONNX Runtime.
        device: By default CUDA if there is one, else the CPU.
        output: `"uint8"` gives `[B,T,H,W,C]` bytes, scaled from [-1, 1].
        cache_dir: Keeps the engine that is built if the bundle's own does not load here.
    """
    check_batch_size(batch_size)
    wanted = choice("backend", backend, ("tensorrt", "onnxruntime"))
    as_bytes = choice("output", output, ("float", "uint8")) == "uint8"
    file, place = Path(path).expanduser(), pick_device(device)
    if not file.exists():
        raise InputError(f"expected a bundle or an engine at {file}, found nothing")
    with plain_mode(place):
        if file.is_dir():
            bundle = _Bundle(file, place, batch_size, Cache(cache_directory(cache_dir)))
            return bundle.load(wanted, as_bytes)
        if wanted == "onnxruntime":
            raise InputError(f"expected a bundle's folder for ONNX Runtime, got the file {file}")
        if reason := get_backend("tensorrt").why_unavailable(place):
            raise BackendError(f"cannot load {file} as a TensorRT engine: {reason}")
        engine = Engine(file, place)
        report = Report("tensorrt", "the engine's precision", notes=["A bare engine is unverified"])
        dtype = torch.uint8 if as_bytes else engine.dtypes[engine.outputs[0]]
        return LoadedFunction(
            lambda shape: engine.runner((shape,), batch_size), engine.profiles, place, dtype, report
        )


class LoadedFunction:
    """Call it on latents. With no decoder to fall back on, what it cannot trust is an error."""

    def __init__(
        self,
        start: Start,
        profiles: list[Profile],
        device: torch.device,
        dtype: torch.dtype,
        report: Report,
        calibrated: Calibrated | None = None,
    ) -> None:
        self.profiles, self.report = profiles, report
        self._runner = lru_cache(MAX_RESIDENT_SHAPES)(partial(_started, start, profiles, device))
        self._device, self._dtype, self._calibrated = device, dtype, calibrated
        self._lock, self._guard = threading.Lock(), Guard(str(report.precision), device)

    def __call__(self, latents: Tensor) -> Tensor:
        check_latents(latents, "BTChw")
        return decode_frames(partial(self.decode, self._dtype), detached(latents))

    def decode(self, dtype: torch.dtype, latents: Tensor) -> Tensor:
        with self._lock:
            runner, latents = self._runner(tuple(latents.shape[1:])), latents.to(self._device)
            with self._guard as guard:
                frames = run_in_chunks(runner, latents, Output(dtype), guard)
                guard.see_latents(latents, self._calibrated)
                guard.limit(peak(latents), sys.float_info.max, _not_finite)
                self.report = replace(
                    self.report, frames_in_flight=max(runner.batch_sizes), layers=runner.layers
                )
            return frames

    def close(self) -> None:
        """Free each shape's buffers. The weights go with the function itself."""
        with self._lock:
            self._runner.cache_clear()
            torch.cuda.empty_cache()


def _started(start: Start, profiles: list[Profile], device: torch.device, shape: Shape) -> Runner:
    if reason := why_not_taken(profiles, shape):
        raise InputError(f"no profile fits: {reason}")
    with plain_mode(device):
        return start(shape)


def _not_finite(_: float) -> InputError:
    return InputError("expected finite latents, got NaNs or infinities")


class _Bundle:
    def __init__(self, folder: Path, device: torch.device, batch: int, cache: Cache) -> None:
        self._folder, self._device, self._batch, self._cache = folder, device, batch, cache
        self._manifest, self._checksums = open_bundle(folder)
        self._samples = _read_samples(folder / SAMPLES, self._manifest)

    def load(self, wanted: str | None, as_bytes: bool) -> LoadedFunction:
        """The first way of running it that reproduces its samples."""
        manifest, attempts = self._manifest, list[Attempt]()
        dtype = torch.uint8 if as_bytes else getattr(torch, manifest.frames_dtype)
        calibrated = None if manifest.calibrated is None else Calibrated(*manifest.calibrated)
        for name, variant, device, prepare in self._ways():
            if wanted not in (None, name):
                continue
            attempt = Attempt(name, manifest.precision, variant)
            if reason := get_backend(name).why_unavailable(device):
                attempts.append(replace(attempt, failure=reason))
                continue
            report = Report(
                name, manifest.precision, variant, rewrites=manifest.rewrites, notes=manifest.notes
            )
            try:
                function = LoadedFunction(
                    prepare(), manifest.profiles, self._device, dtype, report, calibrated
                )
                found = self._verify(function)
            except Exception as error:
                attempts.append(replace(attempt, failure=summarize(error)))
                logger.warning("Not using %s: %s", attempts[-1].name, summarize(error))
                continue
            attempts.append(replace(attempt, error=found.error, psnr=found.psnr))
            function.report = replace(
                function.report, error=found.error, psnr=found.psnr, attempts=attempts
            )
            return function
        reasons = dict.fromkeys(f"{a.backend}: {a.failure}" for a in attempts)
        raise BackendError(f"cannot run {self._folder} ({'; '.join(reasons)})")

    def _ways(self) -> Iterator[tuple[str, str, torch.device, Callable[[], Start]]]:
        if ENGINE in self._checksums:
            yield "tensorrt", "", self._device, partial(self._engine, self._folder / ENGINE)
        yield "tensorrt", "built here", self._device, self._built_engine
        yield "onnxruntime", "", self._device, self._session

    def _verify(self, function: LoadedFunction) -> Distance:
        """In a full batch and alone."""
        found = []
        for limits, (latent, expected) in zip(self._manifest.limits, self._samples, strict=True):
            largest = max(profile.high[0] for profile in self._manifest.profiles)
            count = min(self._batch, largest)
            latents = latent.expand(count + (count > 1), -1, -1, -1)
            frames = function.decode(torch.float32, latents)
            found += [
                limits.check(frame[None], expected, self._manifest.precision) for frame in frames
            ]
        return max(found, key=lambda distance: distance.error)

    def _engine(self, plan: Path) -> Start:
        engine, batch = Engine(plan, self._device), self._batch
        return lambda shape: engine.runner((shape,), batch)

    def _built_engine(self) -> Start:
        profiles = self._manifest.profiles
        gpu = torch.cuda.get_device_name(self._device)
        key = make_key(self._checksums, profiles, library().__name__, library().__version__, gpu)
        with self._cache.open(key) as entry:
            plan = entry.folder / ENGINE
            if entry.record is None:
                logger.info("Building an engine from %s", self._folder / GRAPH)
                plan.write_bytes(build_engine(self._folder / GRAPH, profiles, self._cache))
            start = self._engine(plan)
            entry.record = {"label": f"engine for the bundle {self._folder.name}"}
        return start

    def _session(self) -> Start:
        from vae_accel.backends.onnxruntime import Session

        session = Session(self._folder / GRAPH, self._device)
        batch = min(self._batch, max(profile.high[0] for profile in self._manifest.profiles))
        return lambda shape: session.runner((shape,), batch)


def _read_samples(path: Path, manifest: Manifest) -> list[tuple[Tensor, Tensor]]:
    saved = read_tensors(path)
    assert isinstance(saved, Mapping)
    try:
        return [(saved[f"latent.{i}"], saved[f"frames.{i}"]) for i in range(len(manifest.limits))]
    except KeyError as error:
        raise InputError(f"expected the tensor {error} in {path}, found none") from error
