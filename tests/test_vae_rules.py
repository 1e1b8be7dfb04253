"""The rules that diffusers' image VAEs need."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, error, program_of
from torch import nn

pytest.importorskip("triton")
pytest.importorskip("diffusers")

from small_vaes import FAMILIES

from vae_accel import accelerate
from vae_accel.backends.triton.fusion import fuse, fuse_moments
from vae_accel.backends.triton.lowering import lower
from vae_accel.graph.calibration import Emulator
from vae_accel.graph.nearest import FOLDED

COUNTS = {
    "sd": {
        "attention with its projections folded": 1,
        "GroupNorm as a kernel": 14,
        "GroupNorm's moments in an epilogue": 13,
        "activation in an epilogue": 13,
        "residual in an epilogue": 7,
        "1x1 folded into its doubling": 1,
        FOLDED: 1,
    },
    "sana": {
        "RMSNorm as a kernel": 4,
        "linear layer as a 1x1": 4,
        "1x1s of one input merged": 1,
        "linear attention as a kernel": 1,
        "gated depthwise 3x3 as a kernel": 1,
        "shortcut folded into a doubling": 1,
        FOLDED: 1,
    },
    "taesd": {"activation in an epilogue": 7, "residual in an epilogue": 2, FOLDED: 1},
}


def rewrites_of(module, shape, tolerance=1e-13):
    module = module.double()
    with torch.no_grad():
        for vector in module.parameters():
            vector += torch.randn_like(vector) * (vector.ndim == 1)  # norms start as identities
        program = program_of(module, shape)
        for rewrite in (lower, fuse, fuse_moments):
            rewrite(program)
        program.graph.lint()
        latents = torch.randn(2, *shape, dtype=torch.float64)
        assert error(Emulator(program).run(latents)[0], module(latents)) < tolerance
    return program.rewrites


@pytest.mark.parametrize("family", COUNTS)
def test_each_family_is_rewritten_exactly(family, monkeypatch):
    monkeypatch.setattr("vae_accel.backends.triton.fusion._LARGE_ELEMENTS", 0)
    # DC-AE casts to fp32 as it goes.
    rewrites = rewrites_of(
        FAMILIES[family]().decoder, (4, 6, 5), 1e-6 if family == "sana" else 1e-13
    )
    assert {name: rewrites[name] for name in COUNTS[family]} == COUNTS[family]


@pytest.mark.parametrize("family", COUNTS)
def test_each_family_runs_on_our_kernels(family, device):
    vae, latents = FAMILIES[family]().to(device), torch.randn(1, 4, 6, 5, device=device)
    with torch.no_grad():
        expected = vae.decode(latents).sample
        handle = accelerate(vae, backend="triton", precision="fp16", batch_size=1)
        assert error(vae.decode(latents).sample, expected) < 5e-3
    assert (handle.report.backend, handle.report.precision) == ("triton", "fp16")


def test_attention_with_two_heads_is_left_alone():
    decoder = FAMILIES["sd"]().decoder
    decoder.mid_block.attentions[0].heads = 2
    assert rewrites_of(decoder, (4, 6, 5))["attention with its projections folded"] == 0


def last(function):
    return lambda m, x: function(m, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def normalised(x, axis=-1):
    return x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 1e-5)


def gate(activation, chunks=2):
    return lambda m, x: (parts := m.depthwise(x).chunk(chunks, 1))[0] * activation(parts[1])


@pytest.mark.parametrize(
    ("function", "rewrite", "count"),
    [
        (last(lambda m, x: m.norm(x)), "RMSNorm as a kernel", 1),
        (
            last(lambda m, x: (m.norm.weight + normalised(x)) * m.norm.weight),
            "RMSNorm as a kernel",
            1,
        ),
        (last(lambda m, x: (y := normalised(x)) * y), "RMSNorm as a kernel", 1),
        (last(lambda m, x: normalised(x, 2)), "RMSNorm as a kernel", 0),
        (lambda m, x: normalised(x), "RMSNorm as a kernel", 0),
        (
            last(lambda m, x: x.sin() * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5)),
            "RMSNorm as a kernel",
            0,
        ),
        (gate(F.silu), "gated depthwise 3x3 as a kernel", 1),
        (gate(F.gelu), "gated depthwise 3x3 as a kernel", 0),
        (gate(F.silu, 4), "gated depthwise 3x3 as a kernel", 0),
        (
            last(lambda m, x: torch.cat([m.linear(x), m.linear(x)], -1)),
            "1x1s of one input merged",
            0,
        ),
        (lambda m, x: m.linear(x), "linear layer as a 1x1", 0),
        (lambda m, x: F.group_norm(y := m.conv(x), 2) + y, "GroupNorm's moments in an epilogue", 1),
        (lambda m, x: F.group_norm(m.conv(x).relu(), 4), "GroupNorm's moments in an epilogue", 1),
        (lambda m, x: m.conv(x).relu() + x, "residual in an epilogue", 0),
    ],
)
def test_other_spellings_and_near_misses(function, rewrite, count):
    parts = {
        "norm": nn.RMSNorm(8, 1e-5),
        "depthwise": nn.Conv2d(8, 8, 3, padding=1, groups=8),
        "linear": nn.Linear(8, 8),
        "conv": nn.Conv2d(8, 8, 3, padding=1),
    }
    assert rewrites_of(Function(function, **parts), (8, 3, 8))[rewrite] == count
