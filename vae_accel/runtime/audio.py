"""Batching for owl-wms' audio decoders, which run as they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from vae_accel.runtime.eager_call import call_with_cast
from vae_accel.runtime.inputs import check_decoder, check_latents
from vae_accel.settings import check_batch_size


def make_batched_audio_decode_fn(
    decoder: nn.Module, batch_size: int = 8
) -> Callable[[Tensor], Tensor]:
    """Return a function from `[B,T,C]` latents to bf16 `[B,samples,channels]` audio.

    Clips run `batch_size` at a time, and are never split along time.
    """
    check_decoder(decoder)
    check_batch_size(batch_size)
    return partial(_decode_audio, decoder, batch_size)


def _decode_audio(decoder: nn.Module, batch_size: int, latents: Tensor) -> Tensor:
    check_latents(latents, "BTC")
    if not latents.shape[1]:  # convolutions refuse an empty clip; a blank one gives the shape
        blank = latents.new_zeros(len(latents), 1, latents.shape[2])
        return _decode_audio(decoder, batch_size, blank)[:, :0].contiguous()

    def decode_chunk(chunk: Tensor) -> Any:
        return decoder(rearrange(chunk, "b t c -> b c t"))

    chunks = latents.split(batch_size)
    audio = torch.cat([call_with_cast(decoder, decode_chunk, chunk)[0] for chunk in chunks])
    return rearrange(audio, "b c s -> b s c").bfloat16().contiguous()
