"""The decode function's fallback: the caller's own module, under the caller's autocast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vae_accel.backends.protocol import Runner
from vae_accel.errors import InputError
from vae_accel.models.adapter import Adapter, get_frames
from vae_accel.models.clips import ClipDecoder
from vae_accel.models.hooks import is_offloaded
from vae_accel.models.step import placement
from vae_accel.runtime.inputs import blaming_latents, check_frames, is_transformed
from vae_accel.runtime.output import Output
from vae_accel.runtime.recurrence import Continuation


def decode_eagerly(
    decoder: nn.Module, latents: Tensor, output: Output, batch_size: int | None
) -> Tensor:
    """Decode non-empty `[B,T,C,h,w]` latents. With no `batch_size`, nothing is split that a direct
    call would take at once: a clip, or all of a video decoder's clips.
    """
    entry_point = decoder.call_original if isinstance(decoder, Adapter) else decoder
    is_video = isinstance(decoder, ClipDecoder)
    splits_clips = batch_size is not None and not is_video
    items = latents.flatten(0, 1) if splits_clips else latents
    chunk_size = (1 if batch_size else len(items)) if is_video else batch_size or 1
    result = None
    for start in range(0, len(items), chunk_size):
        chunk = items[start : start + chunk_size]
        if is_video or splits_clips:
            frames, dtype = call_with_cast(decoder, entry_point, chunk)
            frames = check_frames([get_frames(frames, chunk)], chunk)
        else:
            frames, dtype = call_with_cast(decoder, entry_point, chunk[0])
            frames = get_frames(frames, chunk[0])[None]
        if result is None:
            output = output.for_decoder_in(_get_output_dtype(frames, dtype))
            result = output.blank(frames, len(items), *frames.shape[1:-3])
        output.write(result[start : start + chunk_size], frames)
    assert result is not None
    return result.unflatten(0, latents.shape[:2]) if splits_clips else result


def call_with_cast(
    decoder: nn.Module, entry_point: Callable[..., Any], latents: Tensor, *state: Tensor
) -> tuple[Any, torch.dtype]:
    """The result, and the dtype in which the decoder accepted the latents."""
    device, dtype = placement(decoder, latents)
    if is_offloaded(decoder):
        device = latents.device

    def call(dtype: torch.dtype) -> tuple[Any, torch.dtype]:
        # Copies, since a decoder may write to its input.
        layout = torch.contiguous_format
        inputs = (x.to(device, dtype, copy=True, memory_format=layout) for x in (latents, *state))
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() and is_transformed()),
            blaming_latents(tuple(latents.shape[1:])),
        ):
            return entry_point(*inputs), dtype

    try:
        return call(dtype)
    except InputError:
        if latents.dtype == dtype:
            raise
    return call(latents.dtype)  # the weights' dtype may be for storage only


def _get_output_dtype(frames: Tensor, compute_dtype: torch.dtype) -> torch.dtype:
    uses_autocast = frames.is_floating_point() and torch.is_autocast_enabled(frames.device.type)
    return frames.dtype if uses_autocast else compute_dtype


def push_eagerly(feed: Continuation, latents: Tensor, output: Output) -> Tensor:
    """Advance a stream by its decoder's steps, since the caller has no entry point for that."""
    decoder = feed.decoder
    device, dtype = placement(decoder, latents)
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    runner = Runner(lambda *inputs: call_with_cast(decoder, decoder.step, *inputs)[0], [1])
    return feed(runner, latents, output.for_decoder_in(dtype))
