"""An exported graph computes what the decoder does, with constants of any magnitude."""

from functools import partial

import onnx
import onnx_ir
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, TOLERANCE, Function, error, frames_of, program_of, require, small_decoder
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from vae_accel import export_bundle, export_onnx, load_engine, make_batched_decode_fn
from vae_accel.graph.epsilons import upcast_epsilons
from vae_accel.graph.norms import widen_statistics
from vae_accel.graph.overflow import expose_overflow
from vae_accel.graph.program import value
from vae_accel.onnx.export import export_onnx as export_program

SHAPE = (4, 3, 5)


def sum_channels(x):
    return x.sum(1, keepdim=True)


def normalize_last_axis(module, x, add_epsilon, center):
    x = x.movedim(1, -1)
    if center:
        x = x - x.mean(-1, keepdim=True)
    x = x / add_epsilon(module, x.pow(2).mean(-1, keepdim=True)).sqrt() * module.scale
    return (x + module.scale if center else x).movedim(-1, 1)


# Each takes a non-negative `x` whose first row is zero, and depends on its epsilon there.
EPSILON_FORMS = {
    "add": lambda _, x: x / (sum_channels(x) + 1e-15),
    "reversed add": lambda _, x: x / (1e-9 + sum_channels(x)),
    "subtract": lambda _, x: x / (-sum_channels(x) - 1e-10),
    "reversed subtract": lambda _, x: x / (-1e-10 - sum_channels(x)),
    "both operands": lambda _, x: (x + 1e-9) / (sum_channels(x) + 3e-9),
    "buffer": lambda module, x: x / (sum_channels(x) + module.epsilon),
    "per channel": lambda module, x: x / (x + module.epsilons),
    "clamp": lambda _, x: x / sum_channels(x).clamp(min=1e-12),
    "maximum": lambda _, x: x / torch.maximum(x, torch.full_like(x, 1e-12)),
    "where": lambda _, x: x / torch.where(x < 1e-12, 1e-12, x),
    "where of scalars": lambda _, x: x / (x + torch.where(x > 0, 0, 1e-12).to(x.dtype)),
    "masked fill": lambda _, x: x / x.masked_fill(x == 0, 1e-12),
    "log": lambda _, x: (x + 1e-12).log() / 10,
    "reciprocal": lambda _, x: x * (1 / (sum_channels(x) + 1e-12)),
    "rsqrt": lambda _, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-12),
    "after the root": lambda _, x: x / (x.norm(dim=1, keepdim=True) + 1e-10),
    "scaled denominator": lambda _, x: x / ((x + 1e-12) * (x + 1)),
    "normalize": lambda _, x: F.normalize(x),
    "cosine": lambda _, x: F.cosine_similarity(x, x.flip(1))[:, None].expand_as(x),
    "rms norm": lambda _, x: F.rms_norm(x, x.shape[-1:], eps=1e-12),
    "layer norm": lambda _, x: F.layer_norm(x, x.shape[-1:], eps=1e-12),
    "group norm": lambda _, x: x + F.group_norm(x[:, :, :1], 2, eps=1e-12),
    "batch norm": lambda module, x: module.batch_norm(module.conv(x)),
    "large divisor": lambda _, x: (x * 1e3) / 1e5 * 1e2,
}
# Far from the default epsilon of ONNX Runtime's fused LayerNormalization, which is 1e-5.
NORM_FORMS = {
    f"{'layer' if center else 'rms'} norm, {name}": partial(
        normalize_last_axis, add_epsilon=add, center=center
    )
    for center in (False, True)
    for name, add in {
        "scalar": lambda _, variance: variance + 0.25,
        "tensor": lambda module, variance: variance + module.large_epsilon,
        "tensor first": lambda module, variance: module.large_epsilon + variance,
        "tensor of rows": lambda module, variance: variance + module.row_epsilons,
    }.items()
}
# Only fp32 resolves these differences.
NEAR_IDENTITY_FORMS = {
    "multiply": lambda _, x: (x * (1 + 2**-17) - x) * 2**17,
    "divide": lambda _, x: (x / (1 + 2**-17) - x) * 2**17,
}


class StackedForms(nn.Module):
    """Concatenates each form's result, so that one export covers them all."""

    def __init__(self, forms):
        super().__init__()
        self.forms = forms
        self.scale = nn.Parameter(torch.rand(4) + 0.5)
        self.epsilon = nn.Buffer(torch.tensor(1e-12))
        self.epsilons = nn.Buffer(torch.logspace(-12, -9, 4).view(4, 1, 1))
        self.large_epsilon = nn.Buffer(torch.tensor(0.5))
        self.row_epsilons = nn.Buffer(torch.tensor([0.25, 0.5, 1.0]).view(3, 1, 1))
        self.conv, self.batch_norm = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4, eps=1e-9)
        self.conv.weight.data[0] = self.batch_norm.running_var[0] = 0
        self.eval()

    def forward(self, latents):
        x = (latents.abs() + 0.1) * (torch.arange(3, device=latents.device) > 0)[:, None]
        # A different factor for each form prevents the sharing of subexpressions.
        forms = enumerate(self.forms.values())
        return torch.cat([form(self, x * (1 + index / 32)) for index, form in forms], 1)


def find_mismatches(decoder, decode, latents, tolerance):
    actual, expected = (
        frames.split(SHAPE[0], 2) for frames in (decode(latents), frames_of(decoder, latents))
    )
    errors = dict(zip(decoder.forms, map(error, actual, expected), strict=True))
    return {name: distance for name, distance in errors.items() if not distance < tolerance}


@pytest.mark.parametrize(
    ("backend", "precision", "device"),
    [
        ("onnxruntime", "fp32", "cpu"),
        ("onnxruntime", "fp16", "cpu"),
        pytest.param("onnxruntime", "fp16", "cuda", marks=pytest.mark.gpu),
        pytest.param("tensorrt", "fp16", "cuda", marks=pytest.mark.gpu),
        pytest.param("tensorrt", "bf16", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_every_constant_is_preserved(backend, precision, device):
    require(backend, device)
    forms = EPSILON_FORMS | NORM_FORMS | (NEAR_IDENTITY_FORMS if precision == "fp32" else {})
    decoder, latents = StackedForms(forms).to(device), torch.randn(1, 1, *SHAPE, device=device)
    decode = make_batched_decode_fn(decoder, 1, backend=backend, precision=precision)
    assert not find_mismatches(decoder, decode, latents, TOLERANCE[precision])
    assert (decode.report.backend, decode.report.precision) == (backend, precision)


def test_every_epsilon_is_preserved_in_fp16_arithmetic():
    """ONNX Runtime's CPU kernels compute in fp32, so PyTorch runs the rewritten graph here."""
    decoder = StackedForms(EPSILON_FORMS)
    program = program_of(decoder, SHAPE, torch.float16, batch=1)
    widen_statistics(program)
    expose_overflow(program)
    upcast_epsilons(program)

    def decode(latents):
        return program.module()(latents[0].half())[0][None]

    assert not find_mismatches(decoder, decode, torch.randn(1, 1, *SHAPE), TOLERANCE["fp16"])


def test_a_bundle_preserves_epsilons_for_a_range_of_shapes(tmp_path):
    require("onnxruntime")
    decoder = StackedForms({name: EPSILON_FORMS[name] for name in ("add", "rsqrt", "normalize")})
    export_bundle(decoder, tmp_path / "bundle", ["1-2x4x3x4-6"], precision="fp16", engine=False)
    decode = load_engine(tmp_path / "bundle", device=CPU)
    assert not find_mismatches(decoder, decode, torch.randn(1, 3, *SHAPE), TOLERANCE["fp16"])
    assert (decode.report.backend, decode.report.precision) == ("onnxruntime", "fp16")


@given(st.integers(-30, -5), st.sampled_from([torch.add, torch.clamp_min]))
def test_fp16_division_by_an_epsilon_matches_fp32(exponent, apply_epsilon):
    def normalize(_, x):
        return x / apply_epsilon(x, 10.0**exponent)

    program = program_of(Function(normalize), SHAPE, torch.float16, batch=1)
    upcast_epsilons(program)
    x = torch.randn(1, *SHAPE).relu().half()
    (actual,) = program.module()(x)
    assert actual.dtype == torch.float16
    assert error(actual, normalize(None, x.float())) < 1e-3


def test_fp32_ends_at_the_normalization():
    decoder = Function(lambda _, x: F.silu(EPSILON_FORMS["add"](None, x) * 2 + 1e-3))
    program = program_of(decoder, SHAPE, torch.float16, batch=1)
    upcast_epsilons(program)
    fp32_nodes = [node for node in program.calls() if value(node).dtype == torch.float32]
    operators = [node.target.overloadpacket.__name__ for node in fp32_nodes]
    assert [name for name in operators if name != "_to_copy"] == ["add", "div"]
    assert program.rewrites["fp32_epsilon"] == 1


def test_onnx_runtime_cannot_fuse_a_norm_whose_epsilon_it_would_replace(tmp_path):
    forms = {name: form for name, form in NORM_FORMS.items() if name.startswith("layer")}
    program = program_of(StackedForms(forms), SHAPE, torch.float32, batch=1)
    export_program(program, path := tmp_path / "decoder.onnx")
    roots = [node for node in onnx_ir.load(path).graph if node.op_type == "Sqrt"]
    assert [node.predecessors()[0].op_type for node in roots] == ["Add", "Add", "Sum", "Sum"]


def test_a_bf16_graph_is_valid_onnx(tmp_path):
    path = tmp_path / "decoder.onnx"
    export_onnx(small_decoder(), path, [SHAPE], precision="bf16", batch_size=1)
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path).graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16


def test_onnxruntime_moves_from_fp16_to_fp32():
    require("onnxruntime")
    decoder, latents = small_decoder(), 1e5 * torch.randn(1, 1, *SHAPE)
    decode = make_batched_decode_fn(decoder, 1, backend="onnxruntime", precision="fp16")
    assert error(decode(latents), frames_of(decoder, latents)) < 1e-5
    assert (decode.report.backend, decode.report.precision) == ("onnxruntime", "fp32")
