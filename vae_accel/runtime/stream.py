"""Decoding a clip as its latents arrive."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from vae_accel.errors import InputError
from vae_accel.runtime.recurrence import START, Position

type Advance = Callable[[Tensor, Position], tuple[Tensor, Position]]


@dataclass(frozen=True)
class Snapshot:
    """A point in a stream. It shares the state of that time, which is never written again."""

    owner: Advance = field(repr=False)
    position: Position


class Stream:
    """Any chunking gives the same frames. A push that fails leaves the stream where it was."""

    def __init__(self, advance: Advance) -> None:
        self._advance, self._position = advance, START
        self._lock = threading.Lock()

    def push(self, latents: Tensor) -> Tensor:
        """The frames of the next `[B,T,C,h,w]` latents."""
        with self._lock:
            frames, self._position = self._advance(latents, self._position)
        return frames

    def reset(self) -> None:
        self.restore(Snapshot(self._advance, START))

    def save(self) -> Snapshot:
        return Snapshot(self._advance, self._position)

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot from any stream of the same decode function."""
        if not isinstance(snapshot, Snapshot) or snapshot.owner != self._advance:
            raise InputError("expected what save() returned on a stream of this decode function")
        with self._lock:
            self._position = snapshot.position
