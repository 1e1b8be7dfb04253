"""One back end's verified runner for a workload, from the cache where possible."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from vae_accel.backends import get_backend
from vae_accel.backends.eager import runs_original
from vae_accel.backends.protocol import Job, Runner, Variant
from vae_accel.cache import Cache, Record, make_key
from vae_accel.errors import BackendError, RangeError, summarize
from vae_accel.runtime.workload import Workload
from vae_accel.settings import QUANTIZED
from vae_accel.timing import median_ms
from vae_accel.verify import Distance, Reference

logger = logging.getLogger(__name__)


@dataclass
class Build:
    workload: Workload
    backend: str
    job: Job
    """The first, where there are several."""
    runner: Runner
    distance: Distance | None
    key: str | None = None
    from_cache: bool = False

    @cached_property
    def is_original(self) -> bool:
        return self.backend == "eager" and runs_original(self.job)

    @property
    def accuracy(self) -> tuple[float | None, float | None]:
        """Its error and PSNR."""
        return (None, None) if self.distance is None else (self.distance.error, self.distance.psnr)

    def milliseconds(self) -> float:
        """For one frame of a full batch."""
        size = max(self.runner.batch_sizes)
        samples = self.workload.samples
        run = partial(self.workload.frames, self.runner, samples[_picks(size, len(samples))])
        count = run().shape[:-3].numel()
        return median_ms(run, self.job.device) / count

    def verify(self, reference: Reference) -> Distance:
        """At each batch size that was built. Returns the worst distance."""
        job, found = self.job, []
        limits = reference.limits(job.precision, self.workload.settings.min_psnr)
        for size in set(job.batch_sizes) & set(self.runner.batch_sizes):
            picks = _picks(size * math.ceil(len(reference.latents) / size), len(reference.latents))
            chunks = reference.latents[picks].split(size)
            frames = torch.cat(
                [self.workload.frames(self.runner, chunk).clone() for chunk in chunks]
            )
            found.append(limits.check(frames, reference.frames[picks], job.precision))
        return max(found, key=lambda distance: distance.error)


def _picks(count: int, available: int) -> Tensor:
    return torch.arange(count, device="cpu") % available


def obtain(workload: Workload, name: str, variant: Variant, cache: Cache) -> Build:
    backend, jobs, precision = get_backend(name), workload.jobs(*variant), variant.precision
    job = jobs[0]

    def start(method: Callable[[Job, Path], Runner], folder: Path) -> Runner:
        """Each job after the first has a folder of its own."""
        folders = [folder, *(folder / str(i) for i in range(1, len(jobs)))]
        for own in folders[1:] if name != "eager" else ():
            own.mkdir(exist_ok=True)
        runners: list[Runner] = []
        for each, own in zip(jobs[::-1], folders[::-1], strict=True):
            runners.insert(0, method(replace(each, successor=next(iter(runners), None)), own))
        return workload.joined(runners)

    if precision not in backend.precisions:
        # Asked for by name, it is an error. Otherwise the back end may still serve in fp16.
        kind = BackendError if job.settings.backend == name else RangeError
        raise kind(f"it runs in {', '.join(backend.precisions)}, not {precision}")
    if name == "eager":
        build = Build(workload, name, job, start(backend.load, Path()), None)
        if not build.is_original:
            build.distance = build.verify(workload.reference)
        return build

    calibration = workload.calibration_key if precision in QUANTIZED else None
    # The workload's key has the graph of one batch size and one dtype. This build's may differ.
    graphs = [each.captured(each.dtype).fingerprint(hashes_weights=False) for each in jobs]
    key = make_key(workload.key, graphs, name, variant, backend.identity(job.settings), calibration)
    for may_retry in (True, False):
        with cache.open(key) as entry:
            if entry.record is None:
                logger.info(
                    "Building %s in %s for latents of %s", name, precision, list(job.step.shapes[0])
                )
                reference = workload.reference  # before the runner takes its memory
                build = Build(workload, name, job, start(backend.build, entry.folder), None, key)
                build.distance = build.verify(reference)
                backend.accept(job, entry.folder)
                label = f"{name} {precision} {[job.batch, *job.step.shapes[0]]}"
                entry.record = {"label": label, "distance": asdict(build.distance)}
                entry.record["reference_key"] = workload.reference_key
                return build
            try:
                runner = start(backend.load, entry.folder)
                build = Build(workload, name, job, runner, None, key, True)
                build.distance = _verify_cached(build, entry.record, cache)
                backend.accept(job, entry.folder)
                return build
            except Exception as error:
                if not may_retry or isinstance(error, torch.OutOfMemoryError):
                    raise
                logger.info("The cached %s build does not load (%s)", name, summarize(error))
        cache.remove(key)
    raise AssertionError("unreachable")


def _verify_cached(build: Build, record: Record, cache: Cache) -> Distance:
    """Another class or setting can give the same graph and another reference."""
    workload = build.workload
    if record["reference_key"] == workload.reference_key:
        return Distance(**record["distance"])
    key = make_key(build.key, record, workload.reference_key)
    if (verification := cache.recall(key)) is not None:
        return Distance(**verification["distance"])
    distance = build.verify(workload.reference)
    cache.remember(key, {"label": "verification", "distance": asdict(distance)})
    return distance
