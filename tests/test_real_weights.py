"""Photos through Stable Diffusion's VAE, whose weights are downloaded."""

import numpy as np
import pytest
import torch
from helpers import error, program_of, require
from torch import nn

from vae_accel import make_batched_decode_fn
from vae_accel.graph.calibration import Emulator
from vae_accel.graph.nearest import FOLDED
from vae_accel.onnx.rewrites import rewrite_for_engine
from vae_accel.settings import Rewrites
from vae_accel.verify import distance

diffusers = pytest.importorskip("diffusers")
photos = pytest.importorskip("skimage.data")


@pytest.fixture(scope="module")
def encoded():
    """The decoder, then three photos' latents, the photos, and the decoder's frames."""
    vae = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").eval()
    crops = [
        photo()[80:176, 176:272] for photo in (photos.astronaut, photos.chelsea, photos.coffee)
    ]
    pixels = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 127.5 - 1
    decoder = nn.Sequential(vae.post_quant_conv, vae.decoder)
    with torch.no_grad():
        latents = vae.encode(pixels).latent_dist.mode()
        return decoder, latents, pixels, decoder(latents)


def test_a_photo_comes_back(encoded):
    require("onnxruntime")
    decoder, latents, pixels, expected = encoded
    decode = make_batched_decode_fn(decoder, 1, backend="onnxruntime")
    (frames,) = decode(latents[None, :1])
    assert decode.report.backend == "onnxruntime"
    assert decode.report.rewrites["attention as products and a softmax"] == 1
    assert error(frames, expected[:1]) < 1e-4
    assert distance(frames, pixels[:1]).psnr > 25


def test_the_engines_rewrites_keep_the_photos(encoded):
    decoder, latents, _, expected = encoded
    program = program_of(decoder, (4, 12, 12), torch.float32, 1)
    rewrite_for_engine(program, Rewrites())
    assert program.rewrites[FOLDED] == 3
    assert error(Emulator(program).frames(latents), expected) < 1e-4


@torch.no_grad()
def test_the_kernels_rewrites_keep_the_photos_and_fp8_stays_above_40_db(encoded):
    pytest.importorskip("triton")
    from vae_accel.backends.triton.fp8 import Fp8Products
    from vae_accel.backends.triton.fusion import fuse
    from vae_accel.backends.triton.lowering import lower

    decoder, latents, _, expected = encoded
    program = program_of(decoder, (4, 12, 12), torch.float32, 1)
    lower(program)
    fuse(program)
    assert (program.rewrites[FOLDED], program.rewrites["GroupNorm as a kernel"]) == (3, 30)
    assert error(Emulator(program).frames(latents), expected) < 1e-4
    scheme = Fp8Products("fp8")
    ranges = scheme.calibrate(program, latents[:1], 38)
    assert (len(ranges), ranges.count(None)) == (31, 0)
    scheme.quantize(program, ranges)
    psnr = distance(Emulator(program).frames(latents), expected).psnr
    assert 40 < psnr < 55
