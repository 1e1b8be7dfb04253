"""Graph rewrites: how often each matches, that it is exact in float64, and what it refuses."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from helpers import CPU, GOLDENS, Function, error, load_golden, program_of
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from torch import nn

from vae_accel.graph.attention import spell_out_attention
from vae_accel.graph.calibration import Emulator
from vae_accel.graph.capture import capture
from vae_accel.graph.groups import merge_groups, widen_groups
from vae_accel.graph.nearest import fold_nearest_into_convolutions
from vae_accel.graph.norms import widen_statistics
from vae_accel.graph.overflow import expose_overflow
from vae_accel.graph.program import aten, value
from vae_accel.graph.ranks import lower_ranks
from vae_accel.graph.resizes import (
    antialias_by_matrices,
    double_by_matrices,
    landscape_by_matrices,
    plain_nearest,
)
from vae_accel.graph.sana import fold_repeats_into_convolutions, repeat_by_gathering
from vae_accel.models.step import Step
from vae_accel.onnx.export import export_onnx
from vae_accel.onnx.rewrites import rewrite_for_engine
from vae_accel.settings import Rewrites


def matches(rewrite, function, shape=(4, 5, 7), **parts):
    """How often the rewrite matched, once it is shown to change nothing at either batch size."""
    module = Function(function, **parts).double()
    program = program_of(module, shape)
    program.rewrites.clear()
    rewrite(program)
    program.graph.lint()
    for batch in (1, 2):
        x = torch.randn(batch, *shape, dtype=torch.float64)
        assert error(program.module()(x)[0], module(x)) < 1e-13
    return program.rewrites.total()


def resize(**options):
    return lambda _, x: F.interpolate(x, **options)


@pytest.mark.parametrize("name", GOLDENS)
def test_engine_rewrites_keep_the_goldens(name):
    decoder, (latents,), _ = load_golden(name)
    decoder, latents = decoder.double(), latents.double()
    program = program_of(decoder, tuple(latents.shape[1:]), batch=len(latents))
    assert program.rewrites["weight norm folded"] == sum(
        isinstance(m, nn.Conv2d) for m in decoder.modules()
    )
    rewrite_for_engine(program, Rewrites())
    assert error(program.module()(latents)[0], decoder(latents)) < 1e-13
    assert program.rewrites["bicubic doubling as two products"] == len(decoder.blocks)
    assert program.rewrites["groups merged up to 32 channels"] >= len(decoder.blocks)
    assert program.rewrites["landscape resize as two products"] == ("landscape" in name)
    assert program.rewrites["SANA shortcut folded into its convolution"] == ("skip" not in name)


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 9), st.integers(1, 9))
def test_landscape_resize_at_any_size(height, width, rows, columns):
    function = resize(size=(height, width), mode="bicubic")
    doubles = (height, width) == (2 * rows, 2 * columns)
    assert matches(landscape_by_matrices, function, (2, rows, columns)) == (not doubles)


@pytest.mark.parametrize(
    ("rewrite", "options", "count"),
    [
        (landscape_by_matrices, {"size": (9, 4), "mode": "bicubic", "align_corners": True}, 0),
        (landscape_by_matrices, {"scale_factor": 1.5, "mode": "bicubic"}, 0),
        (landscape_by_matrices, {"size": (9, 4), "mode": "bilinear"}, 0),
        (double_by_matrices, {"scale_factor": 2, "mode": "bicubic"}, 1),
        (double_by_matrices, {"size": (10, 14), "mode": "bicubic"}, 1),
        (double_by_matrices, {"scale_factor": 3, "mode": "bicubic"}, 0),
        (antialias_by_matrices, {"size": (3, 4), "mode": "bicubic", "antialias": True}, 1),
        (antialias_by_matrices, {"scale_factor": 0.7, "mode": "bilinear", "antialias": True}, 1),
        (plain_nearest, {"scale_factor": (2, 3), "mode": "nearest-exact"}, 1),
        (plain_nearest, {"size": (8, 5), "mode": "nearest-exact"}, 1),
        (plain_nearest, {"scale_factor": 2, "mode": "nearest"}, 0),
    ],
)
def test_resizes(rewrite, options, count):
    assert matches(rewrite, resize(**options)) == count


REPEATS = {
    "tile": lambda x: x.repeat(1, 3, 1, 1),
    "spread": lambda x: x.repeat_interleave(3, dim=1),
    "einops tile": lambda x: repeat(x, "b c h w -> b (r c) h w", r=3),
    "einops spread": lambda x: repeat(x, "b c h w -> b (c r) h w", r=3),
}


@pytest.mark.parametrize("name", REPEATS)
def test_sana_shortcuts(name):
    repeated, conv = REPEATS[name], nn.Conv2d(4, 12, 3, padding=1)
    fold = fold_repeats_into_convolutions
    assert matches(repeat_by_gathering, lambda _, x: repeated(x)) == 1
    assert matches(fold, lambda m, x: m.conv(x) + repeated(x) / 3, conv=conv) == 1
    assert matches(fold, lambda m, x: m.conv(x) + repeated(x.sin()), conv=conv) == 0
    assert matches(fold, lambda m, x: torch.add(m.conv(x), repeated(x), alpha=2), conv=conv) == 0
    assert matches(fold, lambda m, x: ((y := m.conv(x)) + repeated(x)) * y, conv=conv) == 0


def test_repeats_of_other_axes_are_left():
    assert matches(repeat_by_gathering, lambda _, x: x.repeat(1, 2, 2, 1)) == 0
    assert matches(repeat_by_gathering, lambda _, x: x.repeat_interleave(2, dim=3)) == 0


@pytest.mark.parametrize(
    ("options", "count"), [({}, 1), ({"scale": 0.3}, 1), ({"is_causal": True}, 0)]
)
def test_attention(options, count):
    def attend(_, x):
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), **options)

    assert matches(spell_out_attention, attend) == count


@given(st.integers(1, 12), st.integers(1, 20), st.sampled_from([1, 16, 32, 64]))
def test_merged_groups_convolve_alike(groups, group, width):
    x = torch.randn(1, groups * group, 3, 4, dtype=torch.float64)
    weight = torch.randn(groups * group, group, 3, 3, dtype=torch.float64)
    merged = merge_groups(weight, width)
    assert group <= merged.shape[1] <= max(group, width)
    found = F.conv2d(x, merged, groups=len(merged) // merged.shape[1])
    assert error(found, F.conv2d(x, weight, groups=groups)) < 1e-13


@pytest.mark.parametrize(
    ("conv", "count"),
    [
        (nn.Conv2d(64, 64, 3, padding="same", groups=4), 1),
        (nn.Conv2d(64, 64, 3, padding=1, groups=8, bias=False), 1),
        (nn.Conv2d(64, 64, 3, padding=1, groups=2), 0),
        (nn.Conv2d(64, 64, 3, padding=1, groups=64), 0),
        (nn.Conv2d(64, 128, 3, padding=1, groups=4), 0),
        (nn.Conv2d(64, 64, 3, padding=1, groups=4, stride=2), 0),
    ],
)
def test_widening_groups(conv, count):
    assert (
        matches(lambda p: widen_groups(p, 32), lambda m, x: m.conv(x), (64, 3, 5), conv=conv)
        == count
    )


@pytest.mark.parametrize(
    ("options", "conv", "count"),
    [
        ({"scale_factor": 2}, nn.Conv2d(4, 6, 3, padding=1), 1),
        ({"size": (10, 14)}, nn.Conv2d(4, 6, 3, padding=1, bias=False), 1),
        ({"scale_factor": 3}, nn.Conv2d(4, 6, 3, padding=1), 0),
        ({"scale_factor": 2.05}, nn.Conv2d(4, 6, 3, padding=1), 0),
        ({"scale_factor": 2, "mode": "bilinear"}, nn.Conv2d(4, 6, 3, padding=1), 0),
        ({"scale_factor": 2}, nn.Conv2d(4, 6, 3), 0),
        ({"scale_factor": 2}, nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), 0),
        ({"scale_factor": 2}, nn.Conv2d(4, 6, 5, padding=2), 0),
    ],
)
def test_nearest_doubling(options, conv, count):
    def upsample(m, x):
        return m.conv(F.interpolate(x, **options))

    for by_subpixel in (False, True):
        fold = partial(fold_nearest_into_convolutions, by_subpixel=by_subpixel)
        assert matches(fold, upsample, conv=conv) == count


@given(st.permutations("cdefghij"))
def test_many_axes(order):
    def shuffle(_, x):
        pattern = "b (c d e f) (g h) (i j) -> b ({} {} {} {} {}) {} ({} {})".format(*order)
        return rearrange(x, pattern, c=2, d=1, e=3, g=2, i=2)

    def lower(program):
        lower_ranks(program)
        assert all(getattr(value(n), "ndim", 0) <= 8 for n in program.calls()) or unmoved

    unmoved = order == sorted(order)
    assert matches(lower, shuffle, (12, 4, 6)) == (not unmoved)


@pytest.mark.parametrize(
    "norm",
    [
        lambda _, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6),
        lambda _, x: x / ((x * x).sum(1, keepdim=True) / 4 + 1e-6).sqrt(),
        lambda _, x: x * (x.square().mean(1, keepdim=True) + 1e-6) ** -0.5,
        lambda _, x: x / (x.var(1, keepdim=True) + 1e-6).sqrt(),
    ],
)
def test_hand_written_norms_stay_finite_in_fp16(norm):
    x = 1000 * torch.randn(2, 4, 5, 7)
    program = program_of(Function(norm), (4, 5, 7), torch.float16)
    assert not error(program.module()(x.half())[0], norm(None, x)) < 0.1
    widen_statistics(program)
    expose_overflow(program)
    assert program.rewrites["norm's statistics in fp32"] == 1
    assert error(program.module()(x.half())[0], norm(None, x)) < 2e-3


@pytest.mark.parametrize("power", [1, 2])
def test_a_blank_pixel_normalises_to_zero_in_fp16(power):
    program = program_of(Function(lambda _, x: F.normalize(x, power)), (4, 5, 7), torch.float16)
    widen_statistics(program)
    assert not program.module()(torch.zeros(1, 4, 5, 7).half())[0].any()


@pytest.mark.parametrize(
    "hide",
    [torch.tanh, F.relu, lambda x: x.clamp(-1, 1), lambda x: 1 / x, lambda x: x.float().tanh()],
)
@pytest.mark.parametrize("locally", [False, True])
def test_overflow_cannot_hide(hide, locally):
    program = program_of(Function(lambda _, x: hide(x * -1000)), (4, 5, 7), torch.float16)
    expose_overflow(program, locally)
    x = torch.rand(1, 4, 5, 7) + 1
    assert Emulator(program).frames(x).isfinite().all()
    x[0, 0, 0, 0] = 100
    assert hide(x.half() * -1000).isfinite().all()
    assert Emulator(program).frames(x)[0, 0, 0, 0].isnan()


def test_rewrites_that_need_a_size_leave_a_graph_of_any_size():
    decoder = load_golden("v1_landscape")[0].double()
    program = capture(Step(decoder, ((16, 5, 6),)), 2, torch.float64, CPU, [(2, 3), (3, 4)])
    rewrite_for_engine(program, Rewrites())
    assert len(list(program.calls(aten.upsample_bicubic2d.vec))) == 5
    latents = torch.randn(1, 16, 3, 4, dtype=torch.float64)
    assert error(program.module()(latents)[0], decoder(latents)) < 1e-13


def test_a_step_carries_state():
    step = Step(Function(lambda _, x, past: (x + past, 0.5 * past + x)), ((2, 3, 3), (2, 3, 3)))
    run = capture(step, 2, torch.float32, CPU).module()
    x, past = torch.randn(2, 1, 2, 3, 3)
    assert all(map(torch.equal, run(x, past), step.module(x, past)))


def test_a_mask_of_mixed_scalars_exports(tmp_path):
    """As in HunyuanVideo's attention."""

    def add_masks(_, x):
        return torch.where(x > 0, 0, -0.5) + torch.where(x > 1, 2, x) + torch.where(x > 1, x, 3)

    program, x = program_of(Function(add_masks), (4, 5, 7), torch.float32), torch.randn(2, 4, 5, 7)
    rewrite_for_engine(program, Rewrites())
    export_onnx(program, path := tmp_path / "decoder.onnx")
    (actual,) = ReferenceEvaluator(str(path)).run(None, {"latent": x.numpy()})
    assert error(torch.from_numpy(actual), add_masks(None, x)) < 1e-6
