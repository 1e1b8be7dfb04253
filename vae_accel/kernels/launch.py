"""Launching Triton kernels, and compiling many of them at once."""

import copy
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
import triton

from vae_accel.torch_state import uses_async_allocator

_pending: ContextVar[list[Any] | None] = ContextVar("pending_kernels", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> Any:
    """Return the compiled kernel, or None under the interpreter or `compile_only`."""
    pending = _pending.get()
    passes_addresses = uses_async_allocator() and torch.cuda.is_current_stream_capturing()
    compiles_only = pending is not None or passes_addresses
    # Triton is changing its default for fusing multiply and add.
    compiled = kernel.run(*args, grid=grid, warmup=compiles_only, enable_fp_fusion=True, **options)
    if pending is not None:
        pending.append(compiled)
        return None
    if isinstance(compiled, triton.FutureKernel):
        compiled = compiled.result()
    if passes_addresses:
        arguments = (*args, *(options[name] for name in kernel.arg_names[len(args) :]))
        compiled[(*grid, 1, 1)[:3]](*map(_replace_tensors, arguments))
    return compiled


class _Address(int):
    """Triton rejects a tensor whose memory is not mapped yet, and accepts any integer."""

    def data_ptr(self) -> int:
        return int(self)


def _replace_tensors(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return _Address(argument.data_ptr())
    if type(argument) is tuple:
        return tuple(map(_replace_tensors, argument))
    if isinstance(getattr(argument, "base", None), torch.Tensor):  # a tensor descriptor
        argument = copy.copy(argument)
        argument.base = _replace_tensors(argument.base)
    return argument


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Inside, `launch` compiles its kernel, adds it to the list, and runs nothing."""
    pending: list[Any] = []
    token = _pending.set(pending)
    try:
        yield pending
    finally:
        _pending.reset(token)


@contextmanager
def compile_in_parallel(device: torch.device) -> Iterator[None]:
    """Like `compile_only`, on every core. A kernel that fails raises when it is next launched."""

    def load(kernel: Any) -> None:
        # Reading `run` builds the kernel's host stub with the C compiler.
        with torch.cuda.device(device), suppress(Exception):
            _ = (kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel).run

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        with triton.AsyncCompileMode(pool, ignore_errors=True), compile_only() as pending:
            yield
        list(pool.map(load, set(pending)))
