"""Whichever of TensorRT and TensorRT-RTX is installed, and the messages that it logs."""

import logging
import re
import sys
from collections import deque
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch

from vae_accel.backends.protocol import why_not_importable
from vae_accel.errors import BackendError
from vae_accel.torch_state import release_cached_memory

logger = logging.getLogger(__name__)

_PRODUCTS = ("tensorrt", "tensorrt_rtx")
_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|insufficient (device )?memory", re.IGNORECASE)
_REPORTED_ERROR_COUNT = 3
_DRIVER_HINT = (
    "it needs an NVIDIA GPU and a driver for its CUDA version (tensorrt-cu12 for CUDA 12)"
)
# An allocation failure can be followed by an error for each tactic and layer.
_errors: deque[str] = deque(maxlen=1000)


def why_missing() -> str | None:
    remedy = "install the tensorrt or tensorrt-rtx extra"
    if sys.version_info >= (3, 15):
        remedy = "it has no build for Python 3.15 yet; use 3.14"
    reasons = [why_not_importable(name, remedy) for name in _PRODUCTS]
    if None not in reasons:
        return next((r for r in reasons if r and "fails to import" in r), reasons[0])
    if version() < (10, 1) and not is_rtx():
        return f"it needs TensorRT 10.1 or later, got {library().__version__}"
    return None


@cache
def library() -> Any:
    name = next((name for name in _PRODUCTS if why_not_importable(name, "") is None), _PRODUCTS[0])
    return import_module(name)


def is_rtx() -> bool:
    return bool(library().__name__ == "tensorrt_rtx")


def version() -> tuple[int, ...]:
    return tuple(int(part) for part in library().__version__.split(".")[:2])


def must_allocate_itself(dynamic: bool) -> bool:
    """On Hopper, RTX crashes on an engine of several shapes with `REQUIRE_USER_ALLOCATION`."""
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    return dynamic and is_rtx() and on_hopper


@cache
def trt_logger() -> Any:
    """One for the process, since TensorRT ignores any later one."""
    trt = library()

    class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                _errors.append(message)
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                logger.debug("%s", message)

    return Logger()


def checked[T](result: T, action: str) -> T:
    """TensorRT fails by returning None or False, and reports the cause only to its logger."""
    if result is None or result is False:
        raise _make_error(action)
    return result


def call_allocating[T](function: Callable[[], T], action: str, hint: str = "") -> T:
    """Call a `function` that allocates from the driver, which cannot use PyTorch's cached memory.

    `hint` is the probable cause of a failure, unless the log shows that memory was exhausted.
    """
    release_cached_memory()
    _errors.clear()
    if (result := function()) is None:
        raise _make_error(action, hint)
    return result


def create_instance(class_name: str) -> Any:
    """Create a `Builder` or a `Runtime`. Their constructors raise `TypeError` if CUDA fails."""
    _errors.clear()
    try:
        return getattr(library(), class_name)(trt_logger())
    except TypeError as error:
        raise _make_error(f"create a {class_name}", f"; {_DRIVER_HINT}") from error


def _make_error(action: str, hint: str = "") -> Exception:
    """Consume the logged errors. Callers treat `OutOfMemoryError` as transient."""
    messages = list(_errors)
    _errors.clear()
    if exhausted := next(filter(_OUT_OF_MEMORY.search, messages), None):
        return torch.OutOfMemoryError(
            f"TensorRT ran out of memory and could not {action}: {exhausted}"
        )
    reasons = "; ".join(messages[-_REPORTED_ERROR_COUNT:]) or "it gave no reason"
    return BackendError(f"TensorRT could not {action}{hint}: {reasons}")
