"""Decode a golden case with the installed package, which must not be the checkout."""

from pathlib import Path

import torch
from safetensors.torch import load_file

import vae_accel

checkout = Path(__file__).parent.parent
assert not Path(vae_accel.__file__).is_relative_to(checkout)
case = checkout / "tests/golden/v2_skip_residuals"
saved = load_file(case / "io.safetensors")
decoder = vae_accel.get_decoder_only(None, case / "config.yml", case / "decoder.safetensors")
decode = vae_accel.make_batched_decode_fn(decoder, batch_size=1)
assert (decode(saved["latent"][None])[0] - saved["frames"]).abs().max() < 1e-4
assert {a.backend for a in decode.report.attempts if not a.failure} == {"compile", "eager"}
print(decode.report)

# Hooks are classified by their bytecode, which differs between versions of Python.
batch_sizes = []


def record_batch_size(_module: object, _inputs: object, frames: torch.Tensor) -> None:
    batch_sizes.append(len(frames))


hooked_decoder = torch.nn.Conv2d(4, 3, 1)
hooked_decoder.register_forward_hook(record_batch_size)
vae_accel.make_batched_decode_fn(hooked_decoder, 2)(torch.randn(1, 3, 4, 2, 2))
assert batch_sizes == [2, 1], batch_sizes
