"""A causal decoder's state in two fixed buffers. Each step reads one and writes the other."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from vae_accel.backends.protocol import Keeper, Run, copied
from vae_accel.backends.replay import Replay, copy_state


@dataclass(frozen=True)
class Layout:
    """Where each of the state's tensors starts in a buffer, in elements."""

    offsets: Sequence[int]
    size: int


class _Loan(list[Tensor]):
    """A state that still lies in a buffer, and is copied out before that is written again."""


class History(Keeper):
    def __init__(self, layout: Layout, like: Sequence[Tensor], device: torch.device) -> None:
        self.layout = layout
        self.buffers = [like[0].new_zeros(layout.size, device=device) for _ in range(2)]
        self.states = [
            [
                buffer.as_strided(x.shape, x.stride(), offset)
                for x, offset in zip(like, layout.offsets, strict=True)
            ]
            for buffer in self.buffers
        ]
        self._loans = weakref.WeakValueDictionary[int, _Loan]()

    @override
    def keep(self, state: Sequence[Tensor]) -> Sequence[Tensor]:
        """A stream drops each state before its buffer's next turn, and so never pays for a copy."""
        side = self._side_of(state)
        assert side is not None
        self._loans[side] = loan = _Loan(state)
        return loan

    def first_step(self, step: Run, latent: Tensor) -> Run:
        """`step(latent, buffer)` writes a clip's first state."""
        replay = self._replay(step, latent, self.buffers[0])

        def run(latent: Tensor) -> Sequence[Tensor]:
            self._vacate(0)
            return (*replay(latent), *self.states[0])

        return run

    def steady_step(self, step: Run, latent: Tensor) -> Run:
        """`step(latent, *state, buffer)` writes the next one."""
        replays = [
            self._replay(step, latent, *self.states[side], self.buffers[1 - side])
            for side in range(2)
        ]

        def run(latent: Tensor, *state: Tensor) -> Sequence[Tensor]:
            if (side := self._side_of(state)) is None:
                self._vacate(side := 0)
                copy_state(self.states[side], state)
            self._vacate(1 - side)
            return (*replays[side](latent), *self.states[1 - side])

        return run

    @staticmethod
    def _replay(step: Run, latent: Tensor, *fixed: Tensor) -> Replay:
        return Replay(lambda latent: step(latent, *fixed), [latent], [1])

    def _side_of(self, state: Sequence[Tensor]) -> int | None:
        return next((side for side in range(2) if state[0] is self.states[side][0]), None)

    def _vacate(self, side: int) -> None:
        if (loan := self._loans.get(side)) is not None:
            loan[:] = copied(loan)
            del self._loans[side]
