"""Splitting one call over the ranks of a process group."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vae_accel.errors import BackendError, InputError, summarize
from vae_accel.runtime.decode import DecodeFunction
from vae_accel.runtime.inputs import check_latents
from vae_accel.runtime.loaded import LoadedFunction
from vae_accel.tensors import digest


def distribute(
    decode: DecodeFunction | LoadedFunction, group: "dist.ProcessGroup | None" = None
) -> Callable[[Tensor], Tensor]:
    """Return a function that every rank calls on the same latents, and that gives each all frames.

    Independent frames are shared out evenly. Other clips are never cut.
    """
    if not isinstance(decode, DecodeFunction | LoadedFunction):
        raise InputError(f"expected a decode function, got {type(decode).__name__}")
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank(group) < 0:
        raise InputError("expected this process to be in the group; call init_process_group first")
    rank, count = dist.get_rank(group), dist.get_world_size(group)

    def distributed(latents: Tensor) -> Tensor:
        # A rank that fails must still take part, or the others would wait for ever.
        outcomes: list[Any] = [None] * count
        try:
            check_latents(latents, "BTChw")
            by_frame = isinstance(decode, LoadedFunction) or decode.can_split_clips(latents)
            items = latents.flatten(0, 1)[:, None] if by_frame else latents
            parts = [
                slice(*ends) for ends in pairwise(len(items) * i // count for i in range(count + 1))
            ]
            own = decode(items[parts[rank]])
            frames = own.new_empty(len(items), *own.shape[1:])
            frames[parts[rank]] = own
            outcome = f"{digest(latents)} {by_frame} {frames.dtype} {frames.shape}"
        except Exception as error:
            kind = InputError if isinstance(error, InputError) else BackendError
            dist.all_gather_object(outcomes, kind(f"rank {rank} failed: {summarize(error)}"), group)
            raise
        dist.all_gather_object(outcomes, outcome, group)
        for other in outcomes:
            if isinstance(other, Exception):
                raise other
        if len(set(outcomes)) > 1:
            raise InputError("expected every rank to have the same latents and output settings")
        for source, part in enumerate(parts):
            if frames[part].numel():
                dist.broadcast(frames[part].view(torch.uint8), group=group, group_src=source)
        return frames.view(*latents.shape[:2], *frames.shape[2:]) if by_frame else frames

    return distributed
