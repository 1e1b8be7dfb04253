"""What every kernel module has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

type Launcher = Callable[..., object]
"""Called as `launcher(out, *inputs)`, with `copy=` for a second result. Never synchronises."""


@dataclass(frozen=True)
class Gpu:
    """The facts about a device from which tile sizes follow."""

    capability: int
    multiprocessors: int
    shared_memory: int
    tile_scale: int = 1

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return INTERPRETER
        found = torch.cuda.get_device_properties(device)
        return cls(
            found.major * 10 + found.minor,
            found.multi_processor_count,
            found.shared_memory_per_block_optin,
        )


@dataclass(frozen=True)
class Library:
    """A configuration: cuBLAS or cuDNN, then one pass for the rest of the epilogue."""


# The interpreter pays for each operation, not each element, so it gets few, large tiles.
INTERPRETER = Gpu(capability=0, multiprocessors=1, shared_memory=99 * 1024, tile_scale=64)


@dataclass(frozen=True, eq=False, repr=False)
class Operator(ABC):
    """A graph operator with its weights, kept in full precision until `prepare` packs them.

    Tensors are `[N,C,H,W]`. Launchers take them dense and channels-last, and accumulate in fp32.
    `x` is the first input.
    """

    @abstractmethod
    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        """The PyTorch reference."""

    @abstractmethod
    def prepare(self, config: Any, gpu: Gpu, out: Tensor, x: Tensor) -> Launcher:
        """Pack the weights for tensors like these, which may be meta tensors, or fewer frames.

        The launcher must not refer to `self`, or the full-precision weights would stay in memory.
        """

    def configs(self, gpu: Gpu, out: Tensor, x: Tensor) -> Sequence[object]:
        """The few ways to run that are worth timing, the likeliest first."""
        return [None]

    def flops(self, out: Tensor) -> int:
        """Operations that need the matrix units."""
        return 0

    def scratch_elements(self, out: Tensor) -> int:
        """The size of a flat tensor in `out`'s dtype, which the launcher takes as `scratch=`."""
        return 0

    @property
    def overwritten_input(self) -> int | None:
        """The input that `out` may be the same memory as."""
        return None

    @property
    def output_format(self) -> torch.memory_format:
        return torch.channels_last

    def weights(self) -> list[Tensor]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def __repr__(self) -> str:
        """Everything about the operator but the values of its weights."""
        settings = []
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None and value is not False:
                settings.append(f"{field.name}={_brief(value)}")
        return f"{type(self).__name__}({', '.join(settings)})"


def _brief(value: object) -> str:
    return "x".join(map(str, value.shape)) if isinstance(value, Tensor) else str(value)


def as_rows(x: Tensor) -> Tensor:
    """View a channels-last tensor as `[pixels, channels]`."""
    return x.permute(0, 2, 3, 1).view(-1).view(-1, x.shape[1])


def split_inputs(others: Sequence[Tensor], has_first: bool) -> tuple[Tensor | None, Tensor | None]:
    """Two optional inputs, of which those that are there come in order."""
    padded = (*others, None) if has_first else (None, *others, None)
    return padded[0], padded[1]


def activated(x: Tensor, activation: str | None) -> Tensor:
    """This ReLU makes a NaN of an infinity, so that an overflow stays visible."""
    if activation == "relu":
        return x.relu() + 0 * x
    return torch.nn.functional.silu(x) if activation == "silu" else x


def narrowed(x: Tensor) -> Tensor:
    """Round to fp8. What does not fit becomes NaN, which the overflow guard sees."""
    return x.masked_fill(x.abs() > FP8_MAX, torch.nan).to(FP8)


def with_copy(y: Tensor, gain: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
    """An operator's result, and its scaled fp8 copy where one is asked for."""
    return y if gain is None else (y, narrowed(y.float() * gain))


def fp8_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix in fp8, and the scale of each row."""
    scale = weight.float().abs().amax(1).clamp_min(1e-30) / FP8_MAX
    return (weight / scale[:, None]).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


def as_float(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.float().contiguous()


def like(weight: Tensor | None, x: Tensor) -> Tensor | None:
    return None if weight is None else weight.to(x)
