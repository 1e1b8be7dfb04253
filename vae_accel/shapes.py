"""Shapes of latents, and ranges of them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

from vae_accel.errors import InputError

type Shape = tuple[int, ...]

MAX_SIZE = 1024


@dataclass(frozen=True)
class Profile:
    """Every `[N,C,h,w]` from `low` to `high`, written as `1-4x128x8x8-16`."""

    low: Shape
    high: Shape

    @classmethod
    def parse(cls, given: str | Sequence[int], batch: int) -> "Profile":
        """From text or a shape. `CxHxW` alone takes batches of 1 to `batch`."""
        text = "x".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
        if re.fullmatch(r"([0-9]{1,6}(-[0-9]{1,6})?x){2,3}[0-9]{1,6}(-[0-9]{1,6})?", text):
            axes = [[*map(int, axis.split("-"))] for axis in text.split("x")]
            axes = [[1, batch], *axes][-4:]
            low, high = tuple(axis[0] for axis in axes), tuple(axis[-1] for axis in axes)
            if low[1] == high[1] and all(
                0 < a <= b <= MAX_SIZE for a, b in zip(low, high, strict=True)
            ):
                return cls(low, high)
        raise InputError(
            "expected a shape like 128x8x8, or ranges like 1-4x128x8-16x8-16 with one channel"
            f" count and sizes from 1 to {MAX_SIZE}, got {given!r}"
        )

    def batches(self, shape: Shape) -> range:
        """The batch sizes that it takes of latents of `[C,h,w]`."""
        fits = len(shape) == len(self.low) - 1 and all(
            a <= n <= b for a, n, b in zip(self.low[1:], shape, self.high[1:], strict=True)
        )
        return range(self.low[0], self.high[0] + 1) if fits else range(0)

    def sizes(self) -> Iterable[tuple[int, int]]:
        """Each height and width."""
        heights, widths = (range(self.low[axis], self.high[axis] + 1) for axis in (2, 3))
        return product(heights, widths)

    def __str__(self) -> str:
        sizes = zip(self.low, self.high, strict=True)
        return "x".join(f"{a}" if a == b else f"{a}-{b}" for a, b in sizes)


def hull(profiles: Iterable[Profile]) -> Profile:
    corners = [corner for profile in profiles for corner in (profile.low, profile.high)]
    return Profile(tuple(map(min, *corners)), tuple(map(max, *corners)))


def why_not_taken(profiles: Sequence[Profile], shape: Shape) -> str | None:
    if any(profile.batches(shape) for profile in profiles):
        return None
    return (
        f"it takes latents of {' or '.join(map(str, profiles))}, got Nx{'x'.join(map(str, shape))}"
    )


def chunk_sizes(batch: int) -> list[int]:
    """Any short chunk is a sum of a few of these."""
    return sorted({batch, *(1 << i for i in range(batch.bit_length()))})
