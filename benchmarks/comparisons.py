"""Timing work beside what it is held to."""

import shutil
import statistics
from collections.abc import Callable
from pathlib import Path

from vae_accel.runtime.inputs import pick_device
from vae_accel.timing import median_ms


def timed(*works: Callable[[], object], rounds: int = 5, fills: Path | None = None) -> list[float]:
    """Each one's median. They take turns, since a machine's speed drifts.

    Work that `fills` a folder runs once a turn, and is not warmed up.
    """

    def turn(work: Callable[[], object]) -> float:
        if fills is not None:
            shutil.rmtree(fills, ignore_errors=True)
        return median_ms(work, pick_device(), 1 if fills else 200, 0.15)

    for work in () if fills else works:
        work()
    times = [[*map(turn, works)] for _ in range(rounds)]
    return [*map(statistics.median, zip(*times, strict=True))]
