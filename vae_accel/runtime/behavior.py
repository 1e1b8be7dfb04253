"""Running a copy of the decoder on small latents, to find what a trace cannot show."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from vae_accel.errors import CaptureError, InputError, summarize
from vae_accel.graph.capture import draws_random_numbers
from vae_accel.models.cloning import clone_module
from vae_accel.models.hooks import get_weight_hook_reason, is_library_model, strip_adapter_path
from vae_accel.runtime.bytecode import is_observer_hook
from vae_accel.runtime.dependencies import Dependencies
from vae_accel.runtime.inputs import blaming_latents, check_frames
from vae_accel.runtime.module_guard import ModuleGuard
from vae_accel.runtime.shared_state import SharedState
from vae_accel.runtime.weight_guard import hash_tensor_values
from vae_accel.shapes import Shape
from vae_accel.torch_state import PROCESS_STATE, without_tf32

# A prime batch size shows mixing at any smaller distance or period.
_SIDES_AND_BATCH_SIZES = ((2, 17), (8, 5))
_CLIP_LENGTH, _MIN_BATCH_SIZE = 2, 3
# Relative L2 error, above what the algorithms for another batch size can cause.
_FP32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2


class _BatchDependenceError(CaptureError):
    """An item of a batch has other frames than it has alone."""


@dataclass
class Behavior:
    rejection_reason: str | None = None
    """Why only the eager module can run."""
    is_independent: bool = False
    """Whether a batch is known to give the same frames as its items do one at a time."""
    mixes_frames: bool = False
    """Whether the opposite is known, of a decoder without state."""
    rejects_latents: bool = False
    """Whether an exact copy of the decoder raises on latents of this shape."""
    dependencies: Dependencies | None = None
    module_guard: ModuleGuard | None = None
    shared_state: SharedState | None = None


def assume_behavior(module: nn.Module) -> Behavior:
    """For a module of which no copy can be run."""
    return Behavior(is_independent=is_library_model(module))


def probe_behavior(
    module: nn.Module, shape: Shape, device: torch.device, dtype: torch.dtype
) -> Behavior:
    """`shape` has no batch axis. `dtype` is the compute dtype of `module`."""
    if reason := get_weight_hook_reason(module):  # a copy would copy the hooks' other models too
        return replace(assume_behavior(module), rejection_reason=reason)
    with PROCESS_STATE:  # another thread's export patches library functions
        dependencies = Dependencies(module)
        if dependencies.rejection_reason is not None:
            return Behavior(dependencies.rejection_reason)
        behavior = Behavior(dependencies=dependencies, module_guard=ModuleGuard(dependencies))
    check = partial(_check_purity, module, dependencies, device)
    try:
        try:
            behavior.shared_state = _try_small_shapes(partial(check, torch.float32, True), shape)
        except InputError as error:
            behavior.rejection_reason = f"the decoder cannot run in fp32 to be compared ({error})"
        if behavior.rejection_reason is not None:
            _try_small_shapes(partial(check, dtype, False), shape)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return Behavior(
            summarize(error),
            mixes_frames=isinstance(error, _BatchDependenceError),
            rejects_latents=isinstance(error, InputError),
        )
    behavior.is_independent = True
    return behavior


def probe_frames_dtype(
    module: nn.Module, shape: Shape, device: torch.device, dtype: torch.dtype
) -> torch.dtype:
    """Of the frames that `module` returns for latents of `dtype`, under the current autocast."""
    clone = clone_module(module, None)

    def decode_zeros(shape: Shape, _: int) -> torch.dtype:
        with torch.no_grad(), blaming_latents(shape):
            frames: Tensor = clone(torch.zeros(1, *shape, dtype=dtype, device=device))
        return frames.dtype

    return _try_small_shapes(decode_zeros, shape)


def _try_small_shapes[T](function: Callable[[Shape, int], T], shape: Shape) -> T:
    """With a batch size for each. `shape` itself is last, since a decoder may accept no other."""
    *clip_length, channel_count, height, width = shape
    lengths = [min(length, _CLIP_LENGTH) for length in clip_length]
    for side, batch_size in _SIDES_AND_BATCH_SIZES:
        small_shape = (*lengths, channel_count, min(height, side), min(width, side))
        with suppress(InputError, IndexError, KeyError):
            return function(small_shape, _MIN_BATCH_SIZE if clip_length else batch_size)
    return function(shape, _MIN_BATCH_SIZE)


def _check_purity(
    module: nn.Module,
    dependencies: Dependencies,
    device: torch.device,
    dtype: torch.dtype,
    casts_weights: bool,
    shape: Shape,
    batch_size: int,
) -> SharedState:
    """Raise `CaptureError` unless each item's frames depend on that item's latent alone."""
    clone = clone_module(module, dtype if casts_weights else None, share_parameters=False)
    _remove_observer_hooks(clone)
    shared_state = SharedState(dependencies, Dependencies(clone))
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(batch_size, *shape, generator=generator, device="cpu").to(device, dtype)

    def decode(latents: Tensor) -> Tensor:
        with without_tf32(), blaming_latents(shape), _RandomOperatorCheck():  # type: ignore[no-untyped-call]
            frames = check_frames([clone(latents.clone())], latents)
        if not frames.is_floating_point():
            raise CaptureError(f"the decoder returns frames of {frames.dtype}")
        return frames.to(torch.float32, copy=True)

    indices = (0, batch_size // 2, batch_size - 1)
    with shared_state.preserve_values():
        # The first call may fill a cache. What changes after it is a side effect.
        frames = [decode(latents[:1])]
        state = _describe_state(clone)
        frames += (decode(latents[index : index + 1]) for index in indices[1:])
        changed_paths = [path for path, _ in state ^ _describe_state(clone)]
        try:
            batch_frames = decode(latents)
        except InputError as error:
            raise _BatchDependenceError(
                f"the decoder's frames depend on the batch ({error})"
            ) from error
    if changed_paths:
        is_training = any(each.training and each._buffers for each in clone.modules())
        hint = "; is it in training mode?" if is_training else ""
        name = strip_adapter_path(min(changed_paths))
        raise CaptureError(f"the decoder changes {name} at each call{hint}")
    tolerance = _FP32_TOLERANCE if dtype.itemsize >= 4 else _HALF_TOLERANCE
    for expected, index in zip(frames, indices, strict=True):
        actual = batch_frames[index : index + 1]
        if expected.shape != actual.shape or (
            (actual - expected).nan_to_num().norm() > tolerance * expected.nan_to_num().norm()
        ):
            raise _BatchDependenceError("the decoder's frames depend on other items of the batch")
    return shared_state


def _remove_observer_hooks(clone: nn.Module) -> None:
    for submodule in clone.modules():
        for hooks in (submodule._forward_pre_hooks, submodule._forward_hooks):
            for key in [key for key, hook in hooks.items() if is_observer_hook(hook)]:
                del hooks[key]


def _describe_state(clone: nn.Module) -> set[tuple[str, str]]:
    dependencies = Dependencies(clone)
    hashes = {path: str(hash_tensor_values([x])) for path, x in dependencies.tensors.items()}
    return {*dependencies.description.items(), *hashes.items()}


class _RandomOperatorCheck(TorchDispatchMode):
    """Raises before an operator advances the caller's random number generator."""

    @override
    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        names = (argument.name for argument in operator._schema.arguments)
        if draws_random_numbers(operator, dict(zip(names, args, strict=False)) | (kwargs or {})):
            raise CaptureError(f"the decoder draws random numbers in {operator}")
        return operator(*args, **(kwargs or {}))
