"""Running a step on fixed buffers, as one CUDA graph for each batch size."""

import ctypes
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from vae_accel.backends.lanes import Lane, lease
from vae_accel.backends.protocol import Run
from vae_accel.errors import BackendError, summarize
from vae_accel.shapes import Shape
from vae_accel.torch_state import (
    cudnn_search,
    is_nvidia,
    plain_mode,
    uses_async_allocator,
    without_collection,
    without_tf32,
)

_REPEATS = 4


def record[T](
    work: Callable[[], T], lane: Lane, pool: Any = None
) -> tuple[torch.cuda.CUDAGraph, T]:
    """Run `work` once, which lets it compile and tune, and then capture it."""
    graph = torch.cuda.CUDAGraph()

    def capture() -> T:
        example = work()
        run = _copy_allocated_results(work, example) if uses_async_allocator() else work
        del example
        torch.cuda.current_stream().synchronize()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return run()
        except Exception as error:
            if not uses_async_allocator():
                raise
            # Its traceback has the capture's tensors, and freeing those would abort the process.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))
            message = f"the capture of a CUDA graph failed ({summarize(error)})"
        finally:
            graph.capture_end()
        raise BackendError(message)

    with cudnn_search(), without_collection():
        return graph, lane.run(capture)


def _copy_allocated_results[T](work: Callable[[], T], example: T) -> Callable[[], T]:
    """Make `work` return only tensors that exist before the capture.

    Under `cudaMallocAsync`, a tensor that outlives its capture belongs to the graph, and freeing
    it after the graph aborts the process.
    """
    buffers = tree_map(lambda x: torch.empty_like(x) if isinstance(x, Tensor) else x, example)

    def copy_if_allocated(result: Any, earlier: Any, buffer: Any) -> Any:
        is_allocated = isinstance(result, Tensor) and result.data_ptr() != earlier.data_ptr()
        return buffer.copy_(result) if is_allocated else result

    return lambda: tree_map(copy_if_allocated, work(), example, buffers)


def copy_state(buffers: list[Tensor], state: Sequence[Tensor]) -> None:
    """The decoder may have moved since a stream's last push."""
    torch._foreach_copy_(buffers, [x.to(buffers[0].device) for x in state])


class Stopwatch:
    """Times launches inside a graph, where they will run."""

    def __init__(self) -> None:
        self._lane = lease(self)

    def milliseconds(self, work: Callable[[], object]) -> float:
        def repeat() -> None:
            for _ in range(_REPEATS):
                work()

        graph, _ = record(repeat, self._lane)
        graph.replay()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        times: list[float] = []
        for _ in range(5):
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return min(times) / _REPEATS  # other work on the GPU only ever adds time


class Replay:
    """Copies inputs into fixed buffers, casting them, and runs `step` on those."""

    def __init__(
        self, step: Run, buffers: list[Tensor], batch_sizes: Sequence[int], graphs: bool = True
    ) -> None:
        self._step = step  # owns the weights that the graphs point to
        self._buffers = {size: [buffer[:size] for buffer in buffers] for size in batch_sizes}
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]] = {}
        graphs = graphs and is_nvidia(buffers[0].device)  # a `Lane` needs NVIDIA's driver
        lane = lease(self) if graphs else None
        pool = torch.cuda.graph_pool_handle() if graphs else None
        if lane is not None:  # nothing else gives back the pools of graphs that are gone
            lane.run(torch.cuda.empty_cache)
        with without_tf32() if buffers[0].dtype == torch.float32 else nullcontext():
            for size in sorted(batch_sizes, reverse=True):
                work = partial(step, *self._buffers[size])
                if lane is None:
                    work()
                else:
                    self._graphs[size] = record(work, lane, pool)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        size = inputs[0].shape[0]
        latent, *state = self._buffers[size]
        latent.copy_(inputs[0])
        if state:
            copy_state(state, inputs[1:])
        return self._launch(size)

    def bound(self, leading: Shape) -> Run:
        """Runs a step without state on latents whose batch is split into `leading` axes."""
        size = math.prod(leading)
        latent = self._buffers[size][0].unflatten(0, leading)

        def run(given: Tensor) -> Sequence[Tensor]:
            latent.copy_(given)
            return self._launch(size)

        return run

    def _launch(self, size: int) -> Sequence[Tensor]:
        if size not in self._graphs:
            with plain_mode(self._buffers[size][0].device):  # as when it was warmed up
                return self._step(*self._buffers[size])
        graph, results = self._graphs[size]
        graph.replay()
        return results
