"""What each of two ranks must see of `distribute`."""

import pytest
import torch
import torch.distributed as dist
from helpers import Function, error, frames_of, small_decoder
from test_taehv import small

from vae_accel import BackendError, InputError, distribute, make_batched_decode_fn

torch.manual_seed(0)
decoder, seen = small_decoder().bfloat16(), []
decode = make_batched_decode_fn(decoder, backend="eager")
with pytest.raises(InputError, match="init_process_group"):
    distribute(decode)
dist.init_process_group("gloo")
rank, spread = dist.get_rank(), distribute(decode)

decoder.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
latents = torch.randn(1, 5, 4, 3, 3).bfloat16()
frames = spread(latents)
assert seen == [[2], [3]][rank]
assert error(frames, frames_of(decoder, latents)) < 1e-2
assert error(spread(latents[:, :1]), frames[:, :1]) < 1e-2
assert spread(latents[:, :0]).shape == (1, 0, 3, 6, 6)

with pytest.raises(InputError, match="same latents"):
    spread(latents + rank)
with pytest.raises(InputError, match="expected latents of"):
    spread(latents[0] if rank else latents)
with (
    decoder.register_forward_hook(lambda *_: None if rank else 1 / 0),
    pytest.raises(BackendError if rank else ZeroDivisionError),
):
    spread(latents)
assert torch.equal(spread(latents), frames)

video, clips = small(), torch.randn(3, 3, 4, 2, 2)
spread = distribute(make_batched_decode_fn(video, backend="eager"))
assert error(spread(clips), video(clips)) < 1e-5
assert error(spread(clips[:1]), video(clips[:1])) < 1e-5
mixing = Function(lambda _, z: z - z.mean(0))
spread = distribute(make_batched_decode_fn(mixing, backend="eager"))
assert torch.equal(spread(clips[:1]), mixing(clips[0])[None])
dist.destroy_process_group()
print("right")
