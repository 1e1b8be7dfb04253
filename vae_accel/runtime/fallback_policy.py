"""What the decode function remembers about failures, and how it makes memory available."""

import gc
import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from vae_accel.torch_state import PROCESS_STATE, release_cached_memory

logger = logging.getLogger(__name__)

_RETRY_MARGIN_BYTES, _BACKOFF_FACTOR = 256 << 20, 8


class PlanOwner(Protocol):
    lock: threading.RLock

    def drop_plans(self) -> bool:
        """Return whether there was a build to free."""


PLAN_OWNERS = weakref.WeakSet[PlanOwner]()


def call_with_memory_retry[T](function: Callable[[], T]) -> T:
    """If the eager module runs out of memory, free every idle build and call it once more."""
    try:
        return function()
    except torch.OutOfMemoryError:
        if not _drop_idle_plans():
            raise
    gc.collect()  # outside the handler, whose traceback holds the failed call's tensors
    release_cached_memory()
    return function()


def _drop_idle_plans() -> bool:
    has_freed_memory = False
    for owner in [*PLAN_OWNERS]:
        if owner.lock.acquire(blocking=False):
            try:
                has_freed_memory |= owner.drop_plans()
            finally:
                owner.lock.release()
    return has_freed_memory


def _reset_locks() -> None:
    """The thread that held a lock does not exist in a forked child."""
    for lock in (PROCESS_STATE, *(owner.lock for owner in PLAN_OWNERS)):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)


class MemoryBackoff:
    """A build that ran out of memory takes seconds to fail again, so retries are delayed."""

    def __init__(self, device: torch.device, latents: Tensor | None, retry_count: int) -> None:
        self._device, self._element_count = device, 0 if latents is None else latents.numel()
        self._available_bytes = _get_available_bytes(device)
        self._remaining_call_count: int = _BACKOFF_FACTOR**retry_count

    def count_call(self, latents: Tensor) -> bool:
        """Return whether to retry: after the delay, with smaller latents, or with more memory."""
        self._remaining_call_count -= 1
        return (
            self._remaining_call_count < 0
            or latents.numel() < self._element_count
            or _get_available_bytes(self._device) > self._available_bytes + _RETRY_MARGIN_BYTES
        )


def _get_available_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(device))
    capacity = min(allowed_bytes, free_bytes + torch.cuda.memory_reserved(device))
    return capacity - torch.cuda.memory_allocated(device)


class WarningLog:
    def __init__(self) -> None:
        self._causes = set[str]()

    def warn_once(self, cause: str, message: str) -> None:
        if cause not in self._causes:
            self._causes.add(cause)
            logger.warning("%s", message)
