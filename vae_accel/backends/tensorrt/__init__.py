"""A TensorRT or TensorRT-RTX engine, built through ONNX and run in a CUDA graph."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import override

import torch

from vae_accel.backends.engine_graph import write_engine_graph
from vae_accel.backends.protocol import Backend, Job, Runner, Variant
from vae_accel.backends.tensorrt.bindings import library, why_missing
from vae_accel.backends.tensorrt.builder import build_engine, can_flag, opset
from vae_accel.backends.tensorrt.engine import Engine, by_batch
from vae_accel.cache import Cache
from vae_accel.files import checksum, staged
from vae_accel.settings import DTYPES, QUANTIZED, Settings
from vae_accel.shapes import Profile
from vae_accel.torch_state import get_non_nvidia_reason

_FACTS = "facts.json"
_FLAGGED = "builder flags"


class TensorRT(Backend):
    precisions = tuple(DTYPES)

    @override
    def why_unavailable(self, device: torch.device) -> str | None:
        return why_missing() or get_non_nvidia_reason(device)

    @override
    def identity(self, settings: Settings) -> dict[str, str]:
        found = {library().__name__: library().__version__}
        if (given := settings.engine_path) is not None:
            found["engine"] = checksum(given) if given.is_file() else "missing"
        return found

    @override
    def variants(self, precision: str, settings: Settings) -> list[Variant]:
        if settings.engine_path is not None:  # which holds one engine
            return [Variant(precision)]
        precisions = [precision, "fp16"] if precision in QUANTIZED else [precision]
        flagged = [Variant(name, _FLAGGED) for name in precisions if can_flag(name)]
        return [*map(Variant, precisions), *flagged]

    @override
    def build(self, job: Job, folder: Path) -> Runner:
        given = job.settings.engine_path
        if given is None or not given.exists():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                graph = Path(scratch) / "decoder.onnx"
                facts = write_engine_graph(job, graph, opset(job.precision))
                (folder / _FACTS).write_text(json.dumps(facts))
                flagged = job.precision if job.variant == _FLAGGED else None
                for size, plan in _plans(job, folder).items():
                    shape, cache = (size, *job.step.shapes[0]), Cache(job.settings.cache_dir)
                    plan.write_bytes(build_engine(graph, [Profile(shape, shape)], cache, flagged))
        return self.load(job, folder)

    @override
    def load(self, job: Job, folder: Path) -> Runner:
        given = job.settings.engine_path
        if given is not None and not (folder / _FACTS).exists():
            note = f"The engine is {given}, in whatever precision it was built"
            return replace(_start(job, job.batch, given, folder), notes=[note])
        runners = {n: _start(job, n, plan, folder) for n, plan in _plans(job, folder).items()}
        return replace(by_batch(runners), **json.loads((folder / _FACTS).read_text()))

    @override
    def accept(self, job: Job, folder: Path) -> None:
        if (given := job.settings.engine_path) is not None and not given.exists():
            with staged(given) as path:
                shutil.copyfile(_plans(job, folder)[job.batch], path)


def _plans(job: Job, folder: Path) -> dict[int, Path]:
    """Engines of fixed shapes: for a full batch, and for the frames of a shorter one."""
    sizes = {job.batch} if job.settings.engine_path else {1, job.batch}
    return {size: folder / f"batch_{size}.engine" for size in sorted(sizes)}


def _start(job: Job, batch: int, plan: Path, folder: Path) -> Runner:
    engine, kernels = Engine(plan, job.device), folder / f"batch_{batch}.kernels"
    if kernels.exists():
        engine.load_kernels(kernels.read_bytes())
    runner = engine.runner(job.step.shapes, batch, job.step.results)
    if not kernels.exists():
        kernels.write_bytes(engine.saved_kernels())
    return runner


BACKEND = TensorRT()
