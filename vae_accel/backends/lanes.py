"""Streams to capture CUDA graphs on, each with one owner at a time.

PyTorch hands out the same few streams in turn, so a capture on one of those could record another
thread's work. Graphs that are captured on one stream also share cuBLAS's workspace.
"""

import ctypes
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial

import torch

from vae_accel.torch_state import plain_mode, uses_async_allocator

_NON_BLOCKING, _HIGH_PRIORITY = 1, -5  # the driver clamps a priority to the device's range
_PINNED_ALLOCATION, _DEVICE_LOCATION, _RELEASE_THRESHOLD = 1, 1, 4
# PyTorch never frees the cuBLAS workspace of a pair of thread and stream, so all lanes share one.
_THREAD = ThreadPoolExecutor(1, "vae_accel capture")


@cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call_driver(name: str, *arguments: object) -> None:
    torch.cuda.check_error(getattr(_load_driver(), name)(*arguments))


def _create_stream(priority: int = 0) -> torch.cuda.Stream:
    torch.cuda.current_stream().query()  # gives this thread the device's context
    handle = ctypes.c_void_p()
    _call_driver("cuStreamCreateWithPriority", ctypes.byref(handle), _NON_BLOCKING, priority)
    return torch.cuda.ExternalStream(handle.value or 0)


def _create_private_pool() -> Callable[[], AbstractContextManager[object]]:
    """A context for allocations whose memory is never reused by others, even once it is freed."""
    if not uses_async_allocator():
        return partial(torch.cuda.use_mem_pool, torch.cuda.MemPool())
    # That allocator has no `MemPool`, and allocates from the driver's current pool.
    index, pool = torch.cuda.current_device(), ctypes.c_void_p()
    properties = (ctypes.c_int * 22)(_PINNED_ALLOCATION, 0, _DEVICE_LOCATION, index)
    _call_driver("cuMemPoolCreate", ctypes.byref(pool), properties)
    never = ctypes.c_uint64(-1)
    _call_driver("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, ctypes.byref(never))
    return partial(_use_driver_pool, index, pool)


@contextmanager
def _use_driver_pool(device_index: int, pool: ctypes.c_void_p) -> Iterator[None]:
    previous_pool = ctypes.c_void_p()
    _call_driver("cuDeviceGetMemPool", ctypes.byref(previous_pool), device_index)
    _call_driver("cuDeviceSetMemPool", device_index, pool)
    try:
        yield
    finally:
        _call_driver("cuDeviceSetMemPool", device_index, previous_pool)


class Lane:
    def __init__(self) -> None:
        self._stream, self._use_workspace_pool = _create_stream(), _create_private_pool()

    def run[T](self, work: Callable[[], T]) -> T:
        """On the lane's stream, after what the caller's has been given."""
        self._stream.wait_stream(torch.cuda.current_stream())
        future = _THREAD.submit(self._enter, work)
        try:
            return future.result()
        finally:
            wait([future])  # after an interrupt too, since the caller frees what it works on

    def _enter[T](self, work: Callable[[], T]) -> T:
        with plain_mode(self._stream.device), torch.cuda.stream(self._stream):
            # torch.compile frees every cuBLAS workspace, even one that our graphs point to. In
            # a pool of our own, the memory stays.
            x = torch.zeros(16, 16, device="cuda")
            y = torch.empty_like(x)
            with self._use_workspace_pool():
                torch.mm(x, x, out=y)
                torch.addmm(x[0], x, x, out=y)
            return work()


_idle_lanes: defaultdict[int, list[Lane]] = defaultdict(list)
_idle_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


def lease(owner: object) -> Lane:
    """A lane on the current device, until `owner` is freed."""
    return _lease_resource(owner, _idle_lanes, Lane)


def lease_stream(owner: object) -> torch.cuda.Stream:
    """A high-priority stream on the current device that no capture uses, until `owner` is freed."""
    return _lease_resource(owner, _idle_streams, partial(_create_stream, _HIGH_PRIORITY))


def _lease_resource[T](owner: object, pools: dict[int, list[T]], create: Callable[[], T]) -> T:
    idle = pools[torch.cuda.current_device()]
    try:
        resource = idle.pop()
    except IndexError:
        resource = create()
    weakref.finalize(owner, idle.append, resource)
    return resource
