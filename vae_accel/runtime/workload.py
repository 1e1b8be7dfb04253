"""One decoder at one latent shape: its graphs, its reference frames, and what identifies it."""

import math
import platform
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from vae_accel.backends.eager import eager_runner
from vae_accel.backends.protocol import Job, Runner
from vae_accel.cache import make_key
from vae_accel.errors import CaptureError, InputError
from vae_accel.files import checksum
from vae_accel.graph.capture import capture
from vae_accel.graph.program import Program, value
from vae_accel.models.adapter import FrameExtractor
from vae_accel.models.cloning import clone_module
from vae_accel.models.step import Step
from vae_accel.runtime.behavior import Behavior, probe_behavior
from vae_accel.runtime.inputs import blaming_latents, check_frames
from vae_accel.settings import Settings
from vae_accel.shapes import Shape
from vae_accel.tensors import digest
from vae_accel.torch_state import without_tf32
from vae_accel.verify import Reference

# Once a step's largest activation has this many elements, a larger batch only costs memory.
_SATURATING_ELEMENTS = 1 << 26
_SEEDED_FRAMES = 2


class Workload:
    def __init__(
        self,
        decoder: nn.Module,
        shape: Shape,
        device: torch.device,
        dtype: torch.dtype,
        settings: Settings,
        calibration: Tensor | None,
    ) -> None:
        self.decoder, self.shape, self.settings = decoder, shape, settings
        self.step = Step(FrameExtractor(decoder), (shape,))
        self.device, self.dtype = device, dtype
        self.batch, self.notes = settings.batch_size, list[str]()
        self.key: str | None = None
        self._programs: dict[torch.dtype, Program] = {}
        if calibration is None:
            generator = torch.Generator().manual_seed(0)
            count = max(_SEEDED_FRAMES, math.prod(shape[:-3]))
            calibration = torch.randn(count, *shape[-3:], generator=generator, device="cpu")
            calibration = calibration.to(dtype)  # as the caller's would be
        # Latents of another size are cropped or repeated, which keeps their range.
        rows, columns = (
            torch.arange(shape[i], device="cpu") % calibration.shape[i] for i in (-2, -1)
        )
        fitted = calibration[:, :, rows][..., columns].to(device, torch.float32)
        self.samples = self.as_samples(fitted).contiguous()

    def as_samples(self, latents: Tensor) -> Tensor:
        return latents

    def trace(self, dtype: torch.dtype) -> None:
        """Find the cache key and the batch worth building for, or raise `CaptureError`."""
        self._check_behavior()
        single = self.capture_step(self.step, 1, dtype)
        results = [value(r) if isinstance(r, fx.Node) else r for r in single.results]
        check_frames(results, self.samples[:1])
        batch = min(self.batch, max(1, _SATURATING_ELEMENTS // single.largest_activation()))
        try:
            program = single if batch == 1 else self.capture_step(self.step, batch, dtype)
        except CaptureError:
            batch, program = 1, single
            self.notes.append("The decoder cannot be traced for a range of batch sizes")
        self.batch, self._programs[dtype] = batch, program
        self.key = make_key(single.fingerprint(), batch, self._identity())

    def _identity(self) -> list[object]:
        return [self.settings.rewrites, _environment(self.device)]

    @cached_property
    def behavior(self) -> Behavior:
        return probe_behavior(self.step.module, self.shape, self.device, self.dtype)

    @cached_property
    def reference_key(self) -> str:
        """A hash of the code and the settings that the reference depends on."""
        dependencies = self.behavior.dependencies
        return make_key(dependencies and dependencies.description)

    def _check_behavior(self) -> None:
        if reason := self.behavior.rejection_reason:
            raise (InputError if self.behavior.rejects_latents else CaptureError)(reason)

    def _preserve_shared_state(self) -> AbstractContextManager[None]:
        shared_state = self.behavior.shared_state
        return nullcontext() if shared_state is None else shared_state.preserve_values()

    def capture_step(
        self, step: Step, batch: int, dtype: torch.dtype, sizes: Collection[tuple[int, int]] = ()
    ) -> Program:
        with self._preserve_shared_state():
            return capture(step, batch, dtype, self.device, sizes)

    def jobs(self, precision: str, variant: str = "") -> list[Job]:
        return [self.job(precision, variant)]

    def joined(self, runners: Sequence[Runner]) -> Runner:
        """One runner from those of the jobs."""
        return runners[0]

    def frames(self, runner: Runner, latents: Tensor) -> Tensor:
        """Of one chunk of samples. The next run may overwrite them."""
        return runner.run(latents)[0]

    def job(self, precision: str, variant: str = "") -> Job:
        settings = self.settings
        return Job(
            self.step,
            self.device,
            precision,
            self.batch,
            settings,
            self._captured,
            self.samples,
            variant,
        )

    @cached_property
    def calibration_key(self) -> str:
        return make_key(self.settings.min_psnr, digest(self.samples))

    def _captured(self, dtype: torch.dtype) -> Program:
        if dtype not in self._programs:
            self._programs[dtype] = self.capture_step(self.step, self.batch, dtype)
        return self._programs[dtype]

    @cached_property
    def reference(self) -> Reference:
        strongest = self.samples.flatten(1).norm(dim=1).argsort(descending=True)
        try:
            reference = Reference(self.samples[strongest[:_SEEDED_FRAMES]], self.original)
        except InputError as error:  # they were traced, so the latents are not at fault
            raise CaptureError(
                f"the decoder cannot run in fp32 to be compared ({error})"
            ) from error
        if not reference.frames.isfinite().all():
            raise CaptureError(
                "the decoder's own fp32 frames are not finite, so nothing can be checked"
            )
        return reference

    def forget_reference(self) -> None:
        vars(self).pop("reference", None)

    def original(self, latents: Tensor, dtype: torch.dtype) -> Tensor:
        """The decoder's frames in `dtype`, one at a time, on the CPU if the GPU has no room."""
        try:
            return self._original_on(self.device, latents, dtype)
        except torch.OutOfMemoryError:
            pass  # leaving the handler frees what the failed attempt held
        if (note := "The reference did not fit on the GPU, and ran on the CPU") not in self.notes:
            self.notes.append(note)
        return self._original_on(torch.device("cpu"), latents, dtype).to(self.device)

    def _original_on(self, device: torch.device, latents: Tensor, dtype: torch.dtype) -> Tensor:
        run = eager_runner(clone_module(self.step.module, dtype, device), dtype, device, 1).run
        with self._preserve_shared_state(), without_tf32(), blaming_latents(self.shape):
            frames = [check_frames(run(latent), latent) for latent in latents.split(1)]
        return torch.cat(frames).float()


@cache
def _environment(device: torch.device) -> list[object]:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    found: list[object] = [make_key(*map(checksum, sources)), platform.system(), platform.machine()]
    found += [torch.__version__, version("onnx"), version("onnxscript"), device.type]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        found += [gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count, torch.version.cuda]
        found.append(torch.backends.cudnn.version())
    return found
