"""PyTorch's global modes and flags, changed for a build and restored after it."""

import ctypes
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.backends import cuda, cudnn

# Held while anything of the whole process is changed, or threads would restore each other's values.
PROCESS_STATE = threading.RLock()

_SOFT_PAUSE = 1
# The `fp32_precision` flags, as pairs of backend and operator.
_FP32_FLAGS = tuple(product(("cuda", "mkldnn"), ("conv", "rnn", "matmul")))


def is_nvidia(device: torch.device) -> bool:
    return get_non_nvidia_reason(device) is None


def get_non_nvidia_reason(device: torch.device) -> str | None:
    """ROCm builds of PyTorch also report the device type `cuda`."""
    if device.type != "cuda":
        return f"it needs CUDA, and the decoder is on {device}"
    if torch.version.hip is not None:
        return f"it needs an NVIDIA GPU, and torch is built for ROCm {torch.version.hip}"
    return None


def release_cached_memory() -> None:
    """Return PyTorch's unused GPU memory to the driver."""
    with PROCESS_STATE:  # held during a CUDA graph capture, which `cudaFree` would invalidate
        torch.cuda.empty_cache()


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Does nothing for a device that is not a GPU. An index is the quickest to hand over."""
    return torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()


@contextmanager
def plain_mode(device: torch.device) -> Iterator[None]:
    """On the device, without autograd, whatever autocast or inference mode the caller is in."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        on_device(device),
    ):
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute convolutions and matmuls in IEEE fp32, then restore each flag as it was stored."""
    with PROCESS_STATE, ExitStack() as stack:
        for backend, op in _FP32_FLAGS:
            stack.callback(_save_fp32_flag(backend, op))
        # A legacy getter raises if its flag disagrees with the new ones, so both are set. If it
        # raises already, the caller uses only the new flags.
        with suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, _get_legacy_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for backend, op in _FP32_FLAGS:
            torch._C._set_fp32_precision_setter(backend, op, "ieee")
        yield


def _get_legacy_matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # `cuda.matmul.allow_tf32` sets no oneDNN flag, which this compares too
        return "high" if cuda.matmul.allow_tf32 else "highest"


def _save_fp32_flag(backend: str, op: str) -> Callable[[], None]:
    """Return a function that restores the flag, including whether it inherits its value."""
    get_flag: Any = torch._C._get_fp32_precision_getter
    set_flag: Any = torch._C._set_fp32_precision_setter
    with suppress(TypeError):
        return partial(set_flag, backend, op, get_flag(backend, op, raw=True), raw=True)
    # Older versions return only the resolved value. With no parent set, that is the stored one.
    with ExitStack() as stack:
        for parent in ("generic", backend):
            stack.callback(set_flag, parent, "all", get_flag(parent, "all"))
            set_flag(parent, "all", "none")
        return partial(set_flag, backend, op, get_flag(backend, op))


@contextmanager
def cudnn_search() -> Iterator[None]:
    """Let cuDNN time its algorithms for each new convolution.

    Under `cudaMallocAsync` it would reserve all free memory as its workspace, and so is skipped.
    """
    with PROCESS_STATE, ExitStack() as stack:
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = cudnn.benchmark or not uses_async_allocator()
        yield


@contextmanager
def without_collection() -> Iterator[None]:
    """Freeing a dead graph or engine is a CUDA call that would break a capture."""
    with PROCESS_STATE, ExitStack() as stack:
        stack.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        yield


def uses_async_allocator() -> bool:
    """Under `cudaMallocAsync`, a tensor that a capture allocates has no memory until a replay."""
    return torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "cudaMallocAsync"


def is_recorded(latents: torch.Tensor) -> bool:
    """Whether the caller is tracing or capturing this call, which then cannot check or build."""
    if torch.compiler.is_dynamo_compiling() or isinstance(latents, FakeTensor):
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """For this thread, and for those that start meanwhile."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(count)
        yield


def rest_cpu_threads() -> None:
    """Stop this thread's OpenMP workers, which spin for milliseconds after each parallel op."""
    # A DataLoader's forked worker has one thread, and would wait for ever for its parent's others.
    if torch.get_num_threads() > 1 and (pause := _openmp_pause()):
        pause(_SOFT_PAUSE)


@cache
def _openmp_pause() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
