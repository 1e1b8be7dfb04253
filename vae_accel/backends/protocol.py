"""What the runtime asks of a back end, and what it gets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from vae_accel.errors import summarize
from vae_accel.graph.constants import fold_constants
from vae_accel.graph.first_frame import flatten_first_frames
from vae_accel.graph.nearest import uncast_nearest
from vae_accel.graph.norms import widen_statistics
from vae_accel.graph.overflow import expose_overflow
from vae_accel.graph.program import Program
from vae_accel.models.step import Step
from vae_accel.settings import DTYPES, Settings
from vae_accel.shapes import chunk_sizes

type Run = Callable[..., Sequence[Tensor]]


def copied(tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = [*map(torch.empty_like, tensors)]
    torch._foreach_copy_(copies, [*tensors])
    return copies


class Keeper(ABC):
    """Has a cheaper way than copying to save a state from a runner's next runs."""

    @abstractmethod
    def keep(self, state: Sequence[Tensor]) -> Sequence[Tensor]: ...


class Variant(NamedTuple):
    """One of a back end's ways to serve a precision."""

    precision: str
    name: str = ""


@dataclass(frozen=True)
class Job:
    """One step, to be built for batches of up to `batch`."""

    step: Step
    device: torch.device
    precision: str
    batch: int
    settings: Settings
    captured: Callable[[torch.dtype], Program]
    samples: Tensor
    """Latents to calibrate on."""
    variant: str = ""
    sample_state: Callable[[], Sequence[Tensor]] = tuple
    successor: "Runner | None" = None
    """For a clip's first step, the runner that goes on from its state."""
    may_leave_shuffle: bool = False
    """Whether the runner may have a `shuffle`."""

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def batch_sizes(self) -> list[int]:
        return chunk_sizes(self.batch)

    def blank_inputs(self) -> list[Tensor]:
        return self.step.blank_inputs(self.batch, self.dtype, self.device)

    def program(self, watched: bool = True) -> Program:
        """A copy of the graph to rewrite. Unless it is `watched`, call `expose_overflow` later."""
        program = self.captured(self.dtype).copy()
        fold_constants(program)
        widen_statistics(program)
        uncast_nearest(program)
        flatten_first_frames(program)
        if watched:
            expose_overflow(program)
        return program


@dataclass(frozen=True)
class Timing:
    """One operator's time, and the work that bounds it."""

    name: str
    milliseconds: float
    bytes: int
    flops: int


class Shuffle(NamedTuple):
    """A last pixel shuffle and clamp, left to the pass that hands the frames to the caller."""

    channels: int
    patch: int
    bounds: tuple[float, float] | None
    run: Callable[[Tensor], Tensor]
    """Does it alone, into new frames."""


@dataclass
class Runner:
    """`run(latent, *state)` gives `(frames, *state)`, on the caller's stream.

    Inputs may have any float dtype and strides, and are never changed. Their batch is one of
    `batch_sizes`, which include 1. Results may be overwritten by the next run.
    """

    run: Run
    batch_sizes: Sequence[int]
    rewrites: Mapping[str, int] = field(default_factory=dict)
    notes: Sequence[str] = ()
    profile: Callable[[], list[Timing]] | None = None
    layers: Mapping[str, int] = field(default_factory=dict)
    largest_latent: float | None = None
    """Past this, values would be clipped without a trace."""
    keeper: Keeper | None = None
    shuffle: Shuffle | None = None
    """What the results' frames still lack."""

    def keep(self, state: Sequence[Tensor]) -> Sequence[Tensor]:
        """The last run's state, for good. Its items may be replaced, so unpack it for each run."""
        return copied(state) if self.keeper is None else self.keeper.keep(state)


class Backend(ABC):
    precisions: Collection[str] = ("fp32", "fp16", "bf16")

    @abstractmethod
    def why_unavailable(self, device: torch.device) -> str | None: ...

    def identity(self, settings: Settings) -> Mapping[str, str]:
        """Library versions, and whatever else beside the job decides what is built."""
        return {}

    def variants(self, precision: str, settings: Settings) -> list[Variant]:
        """The builds to try, of which the fastest is kept."""
        return [Variant(precision)]

    def build(self, job: Job, folder: Path) -> Runner:
        """Do the slow work, leave what is worth keeping in `folder`, and return a runner."""
        return self.load(job, folder)

    @abstractmethod
    def load(self, job: Job, folder: Path) -> Runner:
        """A runner from what `build` left, with nothing left to compile."""

    def accept(self, job: Job, folder: Path) -> None:  # noqa: B027
        """Called once a build has been verified, to hand it to the user if they asked for it."""


def why_not_importable(module: str, remedy: str) -> str | None:
    try:
        import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return f"{module} is not installed ({remedy})"
        return f"{module} fails to import ({summarize(error)})"
    return None
