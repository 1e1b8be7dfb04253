"""From clips to the chunks that a runner takes, and back."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from vae_accel.backends.protocol import Runner
from vae_accel.runtime.guard import Guard
from vae_accel.runtime.inputs import check_frames
from vae_accel.runtime.output import Output

type Decode = Callable[[Tensor], Tensor]
type Feed = Callable[[Runner, Tensor, Output, Guard | None], Tensor]
"""Runs latents through a runner into new frames."""


def decode_frames(decode: Decode, latents: Tensor) -> Tensor:
    """Give `decode` the `[B,T,C,h,w]` latents as at least one independent frame."""
    clips, length, *shape = latents.shape
    if clips * length:
        return torch.unflatten(decode(latents.flatten(0, 1)), 0, (clips, length))
    frames = decode(latents.new_zeros(1, *shape))  # which gives the frames' shape
    return frames.new_empty(clips, length, *frames.shape[1:])


def decode_whole_clips(decode: Decode, latents: Tensor) -> Tensor:
    clips, length, *shape = latents.shape
    if clips * length:
        return decode(latents)
    frames = decode(latents.new_zeros(1, length or 1, *shape))  # which gives the frames' shape
    return frames.new_empty(clips, frames.shape[1] if length else 0, *frames.shape[2:])


def run_in_chunks(runner: Runner, latents: Tensor, output: Output, guard: Guard | None) -> Tensor:
    """The `Feed` for latents that are independent along their first axis."""
    result, start = None, 0
    for chunk in latents.split_with_sizes([*_split(len(latents), runner.batch_sizes)]):
        frames = check_frames(runner.run(chunk), chunk)
        if result is None:
            result = output.blank(frames, len(latents), *frames.shape[1:-3])
        output.write(result[start : start + len(chunk)], frames, guard)
        start += len(chunk)
    assert result is not None
    return result


def _split(frames: int, batch_sizes: Sequence[int]) -> Iterator[int]:
    for size in sorted(batch_sizes, reverse=True):
        yield from [size] * (frames // size)
        frames %= size
