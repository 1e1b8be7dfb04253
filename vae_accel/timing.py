"""Timing that waits for the device."""

import statistics
import time
from collections.abc import Callable

import torch


def median_ms(
    work: Callable[[], object], device: torch.device, runs: int = 20, seconds: float = 0.3
) -> float:
    """The median wall time of up to `runs` calls of warmed-up work, stopping after `seconds`."""
    times: list[float] = []
    wait = waiter(device)
    wait()
    while len(times) < runs and sum(times) < seconds:
        start = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def synchronize(device: torch.device) -> None:
    waiter(device)()


def waiter(device: torch.device) -> Callable[[], None]:
    """Return a function that synchronizes the stream that is current now."""
    if device.type == "mps":
        return torch.mps.synchronize
    if device.type != "cuda":
        return lambda: None
    return torch.cuda.current_stream(device.index).synchronize
