"""The one form in which back ends see a decoder."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from vae_accel.models.hooks import get_diffusers_hooks, list_decoding_modules
from vae_accel.shapes import Shape


@dataclass(frozen=True)
class Step:
    """`module(latent, *state)` gives `(frames, *state)`, or just frames where there is no state.

    Every tensor's first axis is the batch, whose items are independent. `shapes` leave it out.
    A clip's first step takes no state, and may still give one.
    """

    module: nn.Module
    shapes: tuple[Shape, ...]
    results: int = field(default=1, compare=False)

    def blank_inputs(self, batch: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        return [torch.zeros(batch, *shape, dtype=dtype, device=device) for shape in self.shapes]


def as_outputs(result: Tensor | tuple[Tensor, ...] | list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def placement(
    module: nn.Module, otherwise: Tensor | None = None
) -> tuple[torch.device, torch.dtype]:
    """The device and compute dtype of a module's weights, or of `otherwise` if it has none."""
    otherwise = torch.empty(0) if otherwise is None else otherwise
    for owner, weight in _list_weights(module):
        if casting_hook := get_diffusers_hooks(owner).get("layerwise_casting"):
            return weight.device, casting_hook.compute_dtype
        # Nothing computes in fp8: such weights are cast to the dtype of the activations.
        return weight.device, otherwise.dtype if weight.itemsize == 1 else weight.dtype
    return otherwise.device, otherwise.dtype


def find_first_weight(module: nn.Module) -> Tensor | None:
    return next((weight for _, weight in _list_weights(module)), None)


def _list_weights(module: nn.Module) -> Iterator[tuple[nn.Module, Tensor]]:
    for list_tensors in (nn.Module.parameters, nn.Module.buffers):
        for owner in list_decoding_modules(module):
            tensors = list_tensors(owner, recurse=False)
            yield from ((owner, tensor) for tensor in tensors if tensor.is_floating_point())


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    """Parameters, buffers, and tensors kept as plain attributes."""
    yield from module.parameters()
    yield from module.buffers()
    for part in module.modules():
        yield from (value for value in vars(part).values() if isinstance(value, Tensor))
