"""Decoders whose frames depend on each other, and so must never be split along time."""

from abc import ABC, abstractmethod
from typing import override

from torch import Tensor, nn

from vae_accel.models.adapter import Adapter
from vae_accel.shapes import Shape
from vae_accel.verify import FRAME_RANGE


class ClipDecoder(nn.Module):
    """`forward` takes `[N,T,C,h,w]` latents to `[N,T',C,H,W]` frames."""

    latent_shape: Shape
    """With 0 for an unknown side."""
    frame_range: tuple[float, float] = FRAME_RANGE
    output_size: tuple[int, int] | None = None
    why_no_stream: str | None = None

    def get_bypass_reason(self, latent_size: Shape | None) -> str | None:
        """As for an `Adapter`."""
        return None


class CausalDecoder(ClipDecoder, ABC):
    """Its frames depend on earlier latents only, through a state of fixed shapes."""

    starts_blank = False
    """Whether a clip's first step is like any other, on a state of zeros."""
    priming = 0
    """How many extra times the first latent is fed."""
    scratch_attributes: frozenset[str] = frozenset()
    """Attributes of a VAE that it holds, on which neither `forward` nor `step` depends."""

    @abstractmethod
    def step(self, latent: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """`[1,C,h,w]` to `[1,t,C,H,W]` and the next state. A clip starts with no state.

        Each tensor of the state is one frame, `[1,C,H,W]`, or a clip, `[1,C,T,H,W]`.
        """

    @abstractmethod
    def kept(self, index: int, length: int | None) -> int:
        """How many of a step's last frames belong to the clip. A stream has no `length`.

        It is 0 only for the last latents of a whole clip.
        """

    def count_padding_frames(self, length: int) -> int:
        """The frames of zeros that follow a whole clip of `length` latents."""
        return 0


class Stepping(Adapter):
    def __init__(self, decoder: CausalDecoder) -> None:
        super().__init__()
        self.decoder = decoder

    @override
    def forward(self, latent: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        return self.decoder.step(latent, *state)
