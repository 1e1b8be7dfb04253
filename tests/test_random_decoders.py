"""Each names its back end, so a build that verification rejects fails the test."""

import os

import pytest
import torch
from helpers import error, frames_of, require
from random_decoders import random_decoder

from vae_accel import make_batched_decode_fn

SEEDS = range(int(os.environ.get("RANDOM_DECODERS", "6")))


def check(decoder, shape, backend, precision, tolerance):
    latents = torch.randn(1, 3, *shape).to(next(decoder.parameters()).device)
    decode = make_batched_decode_fn(decoder, 2, backend=backend, precision=precision)
    assert error(decode(latents), frames_of(decoder, latents)) < tolerance
    assert (decode.report.backend, decode.report.precision) == (backend, precision)


@pytest.mark.parametrize("seed", SEEDS)
def test_on_our_kernels(seed, device):
    if device.type == "cuda":
        decoder, shape = random_decoder(seed, (12, 32, 64, 128), (3, 7, 17, 33))
        check(decoder.to(device), shape, "triton", "fp16", 1e-2)
    else:
        check(*random_decoder(seed), "triton", "fp32", 1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_through_onnx(seed):
    require("onnxruntime")
    check(*random_decoder(seed), "onnxruntime", "fp32", 1e-4)
