"""The rewrites onto our operators, run through their PyTorch references, and the memory plan."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, GOLDENS, Function, error, frames_of, load_golden, program_of
from torch import nn

pytest.importorskip("triton")

from vae_accel import make_batched_decode_fn
from vae_accel.backends.triton import alternatives
from vae_accel.backends.triton.fp8 import Fp8Products, fuse_copies
from vae_accel.backends.triton.fusion import fuse
from vae_accel.backends.triton.lowering import lower
from vae_accel.backends.triton.memory import plan_memory
from vae_accel.backends.triton.nodes import operator_nodes, results_of
from vae_accel.backends.triton.tuning import Tuner
from vae_accel.errors import RangeError
from vae_accel.graph.calibration import Emulator
from vae_accel.graph.resizes import landscape_by_matrices
from vae_accel.graph.sana import fold_repeats_into_convolutions
from vae_accel.kernels.base import Gpu
from vae_accel.kernels.expand_grouped import ExpandGrouped
from vae_accel.models.architectures import ARCHITECTURES, seeded_decoder
from vae_accel.models.dcae import ResBlock
from vae_accel.verify import distance

HOPPER = Gpu(90, 132, 227 * 1024)
SHAPE = (16, 3, 5)


def decoder_of(version, **changes):
    config = replace(ARCHITECTURES["tiny"][0], **{"ch_0": 32, "depths": (1, 2, 1)} | changes)
    return seeded_decoder(config, version)


def lowered(module, shape=SHAPE, dtype=torch.float64):
    program = program_of(module.double() if dtype == torch.float64 else module, shape, dtype)
    for rewrite in (landscape_by_matrices, fold_repeats_into_convolutions, lower, fuse):
        rewrite(program)
    return program


def assert_exact(program, module, shape=SHAPE):
    program.graph.lint()
    latents = torch.randn(2, *shape, dtype=torch.float64)
    assert error(Emulator(program).run(latents)[0], module(latents)) < 1e-13


def kinds(program):
    return Counter(type(node.target).__name__ for node in operator_nodes(program))


@pytest.mark.parametrize("name", GOLDENS)
def test_the_goldens_are_fused_exactly(name):
    decoder, latents, _ = load_golden(name)
    shape, blocks = tuple(latents.shape[2:]), [m for m in decoder.modules() if type(m) is ResBlock]
    grouped = sum(block.conv2.groups > 1 for block in blocks)
    program = lowered(decoder, shape)
    assert_exact(program, decoder, shape)
    assert program.rewrites["grouped 3x3 as a kernel"] == grouped
    assert program.rewrites["LeakyReLU inside a grouped 3x3"] == 2 * grouped
    assert program.rewrites["residual in an epilogue"] == len(blocks)
    assert program.rewrites["shortcut in an epilogue"] == len(decoder.residuals)
    assert program.rewrites["SiLU in an epilogue"] == 1
    assert kinds(program)["SumTaps"] == (name != "v2_landscape")  # whose head is too narrow


@pytest.mark.parametrize(
    ("rule", "version", "count"),
    [
        ("expand_before_upsampling", 1, 3),
        ("chain_pointwise", 1, 1),
        ("chain_pointwise", 2, 1),
        ("sort_in_epilogue", 1, 2),
        ("sort_in_epilogue", 2, 0),
    ],
)
def test_each_alternative_is_exact(rule, version, count):
    decoder = decoder_of(version)
    program = lowered(decoder)
    program.rewrites.clear()
    alternatives.choose_alternatives(program, Tuner(CPU, {}), (getattr(alternatives, rule),))
    assert program.rewrites.total() == count
    assert_exact(program, decoder)


@pytest.mark.parametrize(
    ("capability", "width", "count"), [(90, 9, 1), (90, 17, 3), (90, 7, 0), (89, 17, 0)]
)
def test_a_block_is_one_kernel_on_hopper_from_64_columns(capability, width, count):
    shape, tuner = (16, 2, width), Tuner(CPU, {})
    tuner.gpu = replace(HOPPER, capability=capability)
    program = lowered(decoder_of(1), shape, torch.float16)
    latents = torch.randn(1, *shape)
    before = Emulator(program).frames(latents)
    alternatives.choose_alternatives(program, tuner, (alternatives.fuse_expand_and_grouped,))
    assert kinds(program)[ExpandGrouped.__name__] == count
    assert torch.equal(Emulator(program).frames(latents), before)


def test_a_slower_alternative_is_dropped(monkeypatch):
    monkeypatch.setattr(
        Tuner, "cost", lambda _, nodes: sum(1 + 9 * n.meta.get("proposed", 0) for n in nodes)
    )
    program = lowered(decoder_of(1))
    before = list(program.graph.nodes)
    alternatives.choose_alternatives(program, Tuner(CPU, {}))
    assert list(program.graph.nodes) == before


PARTS = {
    "a": nn.Conv2d(16, 32, 1),
    "g": nn.Conv2d(32, 32, 3, padding=1, groups=2),
    "b": nn.Conv2d(32, 16, 1),
}
NEAR_MISSES = {
    "steep slope": lambda m, x: m.b(F.leaky_relu(m.g(F.leaky_relu(m.a(x), 1.5)), -0.2)),
    "used twice": lambda m, x: m.b(F.leaky_relu(y := m.g(m.a(x))) * y),
    "added to itself": lambda m, x: (y := m.a(x)) + y,
    "broadcast sum": lambda m, x: m.b(m.a(x)) + x[:, :1],
    "sum after SiLU": lambda m, x: F.silu(m.b(m.a(x))) + x,
    "two sums": lambda m, x: (m.b(m.a(x)) + x) + x.sin(),
    "two slopes": lambda m, x: F.leaky_relu(
        F.leaky_relu(m.g(F.leaky_relu(F.leaky_relu(m.a(x)), 0.5))), 0.3
    ),
    "spread shortcut": lambda m, x: (
        m.a(F.interpolate(x, scale_factor=2, mode="bicubic"))
        + F.pixel_shuffle(x, 2).repeat_interleave(8, 1)
    ),
    "aligned corners": lambda m, x: m.a(
        F.interpolate(x, scale_factor=2, mode="bicubic", align_corners=True)
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay_exact(name):
    module = Function(NEAR_MISSES[name], **PARTS)
    program = lowered(module)
    alternatives.choose_alternatives(program, Tuner(CPU, {}))
    assert kinds(program)
    assert_exact(program, module)


def test_a_step_holds_a_few_buffers_however_deep():
    def held(depth):
        program = lowered(decoder_of(1, depths=(depth,) * 3), dtype=torch.float16)
        results = [result for own in plan_memory(program).values() for result in own]
        assert len({result.untyped_storage().data_ptr() for result in results}) == 1
        largest = max(results_of(node)[0].nbytes for node in operator_nodes(program))
        return results[0].untyped_storage().nbytes() / largest

    assert held(2) == held(6) < 3


def test_fp8_keeps_the_floor_by_leaving_layers_out():
    program = lowered(decoder_of(1), dtype=torch.float16)
    scheme, latents = Fp8Products("fp8"), torch.randn(2, *SHAPE)
    expected = Emulator(program).frames(latents)

    def outcome(floor):
        ranges = scheme.calibrate(program, latents, floor)
        scheme.quantize(quantized := program.copy(), ranges)
        fuse_copies(quantized)
        assert quantized.rewrites["fp8 copy written by an epilogue"] == sum(
            r is not None for r in ranges[::2]
        )
        return len(ranges) - ranges.count(None), distance(
            Emulator(quantized).frames(latents), expected
        ).psnr

    layers, psnr = outcome(20)
    assert (layers, 38 < psnr < 70) == (8, True)
    fewer, better = outcome(psnr + 2)
    assert 0 < fewer < layers
    assert better > psnr + 2
    with pytest.raises(RangeError, match="no layer can be quantized"):
        outcome(120)


def test_fp8_end_to_end(device, caplog):
    decoder, latents = (
        decoder_of(1, ch_max=32, depths=(1,)).to(device),
        torch.randn(1, 2, *SHAPE).to(device),
    )
    decode = make_batched_decode_fn(decoder, 1, backend="triton", precision="fp8", example=latents)
    assert 2e-3 < error(decode(latents), frames_of(decoder, latents)) < 5e-2
    assert (decode.report.backend, decode.report.precision) == ("triton", "fp8")
    assert error(decode(100 * latents), frames_of(decoder, 100 * latents)) < 2e-3
    assert decode.report.precision == "fp16"
    assert "Moving from fp8 to fp16" in caplog.text


def test_what_no_kernel_takes_runs_on_the_general_path_and_is_reported(device):
    layers = [nn.Conv2d(16, 80, 1), nn.Conv2d(80, 80, 3, padding=1, groups=2), nn.Tanh()]
    decoder = nn.Sequential(*layers, nn.Conv2d(80, 3, 3, stride=2)).to(device)
    latents = torch.randn(1, 3, *SHAPE).to(device)
    decode = make_batched_decode_fn(decoder, 2, backend="triton", precision="fp32")
    assert error(decode(latents), frames_of(decoder, latents)) < 2e-5
    assert decode.report.notes == (
        "On PyTorch's general path: 1 conv2d (its groups hold 40 channels, and the kernel takes up"
        " to 32), 1 tanh, 1 conv2d (no kernel for its size, stride or padding)",
    )
