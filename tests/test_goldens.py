"""Every back end against frames that upstream's own code made."""

from contextlib import nullcontext
from importlib import import_module

import pytest
import torch
from helpers import GOLDENS, TOLERANCE, error, load_golden, require

from vae_accel import BackendError, make_batched_decode_fn
from vae_accel.backends.tensorrt.bindings import is_rtx


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """There is one candidate, and the interpreter is slow."""
    monkeypatch.setattr("vae_accel.runtime.build.Build.milliseconds", lambda _: 1.0)


def check(name, backend, precision, device, batch_size=2):
    require(backend, device)
    decoder, latents, expected = load_golden(name)
    decode = make_batched_decode_fn(
        decoder.to(device),
        batch_size,
        backend=backend,
        precision=precision,
        example=latents,
        guard=precision == "fp16",
    )
    frames = decode(latents.to(device))
    assert (decode.report.backend, decode.report.precision) == (backend, precision)
    assert error(frames, expected) < TOLERANCE[precision]
    if precision == "fp32":
        assert (frames.cpu() - expected).abs().max() < 1e-4
    return decode.report


@pytest.mark.parametrize("name", GOLDENS)
@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
def test_on_the_cpu(name, backend):
    check(name, backend, "fp32", "cpu")


@pytest.mark.parametrize("name", GOLDENS)
def test_compiled_on_the_cpu(name):
    with import_module("torch._inductor.config").patch({"cpp.vec_isa_ok": False}):  # builds sooner
        check(name, "compile", "fp32", "cpu", batch_size=1)


@pytest.mark.parametrize("name", GOLDENS)
def test_our_kernels(name, device):
    report = check(name, "triton", "fp32", device, batch_size=2 if device.type == "cuda" else 1)
    assert report.rewrites["grouped 3x3 as a kernel"] >= 3
    assert report.rewrites["bicubic doubling as a kernel"] >= 3


@pytest.mark.parametrize("backend", ["eager", "onnxruntime", "triton"])
def test_in_fp16(backend, device):
    check("v1_square_middle", backend, "fp16", device if backend == "triton" else "cpu", 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "backend", "precision"),
    [
        *((name, backend, "fp16") for name in GOLDENS for backend in ("triton", "tensorrt")),
        ("v2_landscape", "triton", "bf16"),
        ("v1_landscape", "tensorrt", "bf16"),
        ("v1_square_middle", "compile", "fp16"),
        ("v1_landscape", "onnxruntime", "fp16"),
    ],
)
def test_on_the_gpu(name, backend, precision):
    check(name, backend, precision, torch.device("cuda", 0))


@pytest.mark.gpu
def test_an_fp32_engine_is_exact_or_refused():
    require("tensorrt", "cuda")
    # TensorRT-RTX rounds to TF32 whatever its flag says.
    with pytest.raises(BackendError, match="limit in fp32") if is_rtx() else nullcontext():
        check("v2_square_middle", "tensorrt", "fp32", torch.device("cuda", 0))
