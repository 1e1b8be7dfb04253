"""Writing a decoder as a bundle or as an ONNX graph."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir
import torch
from safetensors.torch import save
from torch import Tensor, nn

from vae_accel.backends import get_backend
from vae_accel.backends.engine_graph import Facts, write_engine_graph
from vae_accel.backends.tensorrt.bindings import create_instance, library, why_missing
from vae_accel.backends.tensorrt.builder import build_engine, opset
from vae_accel.cache import Cache
from vae_accel.errors import BackendError, InputError, summarize
from vae_accel.files import is_empty_directory, publish, staged, staging_folder
from vae_accel.models.clips import ClipDecoder
from vae_accel.models.step import placement
from vae_accel.onnx.bundle import ENGINE, GRAPH, SAMPLES, Manifest
from vae_accel.runtime.guard import Calibrated
from vae_accel.runtime.inputs import as_decoder, calibration_latents, example_shape
from vae_accel.runtime.loaded import load_engine
from vae_accel.runtime.report import Report
from vae_accel.runtime.workload import Workload
from vae_accel.settings import DEFAULT_MIN_PSNR, DTYPES, QUANTIZED, PathLike, Settings
from vae_accel.shapes import Profile, hull
from vae_accel.torch_state import plain_mode
from vae_accel.verify import Limits, Reference

logger = logging.getLogger(__name__)

MAX_ONE_FILE_BYTES = 2_000_000_000

type Shapes = Sequence[str | Sequence[int]]


def export_bundle(
    decoder: nn.Module,
    folder: PathLike,
    shapes: Shapes | None = None,
    *,
    batch_size: int = 8,
    precision: str | None = None,
    example: Tensor | None = None,
    min_psnr: float = DEFAULT_MIN_PSNR,
    engine: bool = True,
) -> Report:
    """Write a new folder that `load_engine` decodes from, and return the report of its check.

    Args:
        decoder: Any module from `[N,C,h,w]` to `[N,C,H,W]`. It is never changed.
        folder: Must not exist yet, or be empty.
        shapes: One for each profile: `(C,h,w)`, or text such as `"1-4x128x8-16x8-16"`. By default
            the shape of `example`, or the one that our loader knows.
        batch_size: The most frames in flight, for shapes that do not say.
        precision: `fp32`, `fp16`, `bf16`, `fp8` or `int8`. By default fp16 on a GPU, else fp32.
        example: Latents on which fp8 and int8 calibrate.
        min_psnr: The floor for fp8 and int8, in dB against the original in fp32.
        engine: False leaves the engine to be built where the bundle is loaded.
    """
    target = Path(folder).expanduser().absolute()
    if target.exists() and not is_empty_directory(target):
        raise InputError(f"expected a new or empty folder for the bundle, but {target} is neither")
    settings = Settings.resolve(batch_size, precision=precision, min_psnr=min_psnr)
    with staged(target) as partial:
        partial.mkdir()
        return _Export(decoder, shapes, settings, example).write(partial, engine)


def export_onnx(
    decoder: nn.Module,
    file: PathLike,
    shapes: Shapes | None = None,
    *,
    batch_size: int = 8,
    precision: str | None = None,
    example: Tensor | None = None,
    min_psnr: float = DEFAULT_MIN_PSNR,
) -> Report:
    """Write a bundle's graph alone, as a new file. Past 2 GB its weights go to `<file>.data`."""
    target = Path(file).expanduser().absolute()
    for path in (target, weights := target.with_name(f"{target.name}.data")):
        if path.exists():
            raise InputError(f"expected a new file for the graph, but {path} exists")
    settings = Settings.resolve(batch_size, precision=precision, min_psnr=min_psnr)
    with staging_folder(target) as scratch:
        (bundle := scratch / f"{target.name}.bundle").mkdir()
        report = _Export(decoder, shapes, settings, example).write(bundle, engine=False)
        model = ir.load(bundle / GRAPH)
        if sum(path.stat().st_size for path in bundle.glob(f"{GRAPH}*")) < MAX_ONE_FILE_BYTES:
            ir.save(ir.external_data.load_to_model(model), scratch / target.name, "protobuf")
        else:
            ir.save(model, scratch / target.name, "protobuf", external_data=weights.name)
            publish(scratch / weights.name, weights)
        publish(scratch / target.name, target)
    return report


class _Export:
    def __init__(
        self, decoder: nn.Module, shapes: Shapes | None, settings: Settings, example: Tensor | None
    ) -> None:
        if isinstance(decoder := as_decoder(decoder), ClipDecoder):
            raise InputError("expected a decoder whose frames are independent, got a video decoder")
        known = example_shape(decoder, example)
        shapes = [shapes] if isinstance(shapes, str) else shapes
        if not shapes and not (known and all(known)):
            raise InputError("expected the latents' shape, such as 128x8x8, or an example")
        self._shapes = shapes or [known or ()]
        self._decoder, self._settings = decoder, settings
        self._device, self._dtype = placement(decoder)
        default = "fp16" if self._device.type == "cuda" else "fp32"
        self._precision = settings.tensorrt_precision or default
        self._calibration = calibration_latents(example) if self._precision in QUANTIZED else None

    def write(self, folder: Path, engine: bool) -> Report:
        with plain_mode(self._device):
            profiles, workload = self._plan()
            corners = dict.fromkeys(
                c[1:] for profile in profiles for c in (profile.low, profile.high)
            )
            limits = self._write_samples(folder, [*map(self._workload, corners)])
            facts = self._write_graph(folder, workload, profiles)
            libraries = {name: version(name) for name in ("torch", "onnx", "onnxscript")}
            if engine and self._write_engine(folder, profiles, facts["notes"]):
                libraries[library().__name__] = library().__version__
            manifest = Manifest(
                precision=self._precision,
                frames_dtype=str(self._dtype).removeprefix("torch."),
                profiles=profiles,
                limits=limits,
                calibrated=None,
                rewrites=dict(facts["rewrites"]),
                notes=facts["notes"],
                libraries=libraries,
            )
            manifest.write(folder)
            report = self._check(folder, manifest)
            if "largest_latent" in facts:
                spare = 0.0 if report.psnr is None else report.psnr - self._settings.min_psnr
                peak = facts["largest_latent"]
                rms = Calibrated.of(workload.samples, spare, peak).strength
                replace(manifest, calibrated=(rms, peak)).write(folder)
            return report

    def _plan(self) -> tuple[list[Profile], Workload]:
        """The profiles, and the workload at their largest size."""
        whole = hull(Profile.parse(shape, 1) for shape in self._shapes)
        channels = {whole.low[1], whole.high[1]}
        if self._calibration is not None:
            channels.add(self._calibration.shape[1])
        if len(channels) > 1:
            raise InputError(
                f"expected one channel count in all the shapes, got {sorted(channels)}"
            )
        workload = self._workload(whole.high[1:])
        workload.trace(DTYPES[self._precision])
        return [Profile.parse(shape, workload.batch) for shape in self._shapes], workload

    def _workload(self, shape: tuple[int, ...]) -> Workload:
        place = (self._device, self._dtype)
        return Workload(self._decoder, shape, *place, self._settings, self._calibration)

    def _write_samples(self, folder: Path, workloads: list[Workload]) -> list[Limits]:
        tensors, limits = dict[str, Tensor](), []
        for i, workload in enumerate(workloads):
            reference = Reference(workload.reference.latents[:1], workload.original)
            tensors |= {f"latent.{i}": reference.latents, f"frames.{i}": reference.frames}
            limits.append(reference.limits(self._precision, self._settings.min_psnr))
        # Not `save_file`, whose files only their owner can read.
        (folder / SAMPLES).write_bytes(save({k: x.cpu().contiguous() for k, x in tensors.items()}))
        return limits

    def _write_graph(self, folder: Path, workload: Workload, profiles: list[Profile]) -> Facts:
        whole = hull(profiles)
        logger.info("Exporting the graph in %s for latents of %s", self._precision, whole)
        sizes = {size for profile in profiles for size in profile.sizes()}
        job = replace(
            workload.job(self._precision),
            captured=lambda dtype: workload.capture_step(
                workload.step, whole.high[0], dtype, sizes
            ),
        )
        return write_engine_graph(job, folder / GRAPH, opset(self._precision))

    def _write_engine(self, folder: Path, profiles: list[Profile], notes: list[str]) -> bool:
        if (reason := why_missing()) is None:
            logger.info("Building the engine")
            try:
                plan = build_engine(folder / GRAPH, profiles, Cache(self._settings.cache_dir))
            except (BackendError, torch.OutOfMemoryError) as error:
                reason = summarize(error)
            else:
                (folder / ENGINE).write_bytes(plan)
                return True
        notes.append(f"The bundle has no engine: {reason}")
        return False

    def _check(self, folder: Path, manifest: Manifest) -> Report:
        """Run what was written, on the CPU if nothing can run it on the decoder's device."""
        for device in (self._device, torch.device("cpu")):
            if _can_run_tensorrt(device) or _can_run_onnxruntime(device, self._precision):
                logger.info("Checking the numbers")
                return load_engine(folder, self._settings.batch_size, device=device).report
        note = "Nothing here can run the graph, so its numbers are first checked when it is loaded"
        logger.warning("%s", note)
        return Report(
            "onnx", self._precision, rewrites=manifest.rewrites, notes=[*manifest.notes, note]
        )


def _can_run_tensorrt(device: torch.device) -> bool:
    if get_backend("tensorrt").why_unavailable(device) is not None:
        return False
    try:
        create_instance("Runtime")
    except BackendError:  # the driver does not support this build of TensorRT
        return False
    return True


def _can_run_onnxruntime(device: torch.device, precision: str) -> bool:
    """It lacks bf16 kernels for common operators, on CUDA too."""
    return precision != "bf16" and get_backend("onnxruntime").why_unavailable(device) is None
