"""Real TensorRT-RTX builds, and running engines: for real on a GPU, and else on a stand-in."""

import os
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from helpers import (
    CPU,
    GOLDENS,
    TESTS,
    Function,
    error,
    frames_of,
    load_golden,
    require,
    run_python,
    small_decoder,
    warnings_in,
    wide_decoder,
)
from stand_in import StandIn

from vae_accel import BackendError, InputError, export_bundle, load_engine, make_batched_decode_fn
from vae_accel.backends import tensorrt as backend
from vae_accel.backends.tensorrt import bindings
from vae_accel.backends.tensorrt.builder import build_engine, can_flag, opset
from vae_accel.backends.tensorrt.engine import Engine
from vae_accel.backends.tensorrt.layers import count_precisions
from vae_accel.cache import Cache
from vae_accel.shapes import Profile


@pytest.fixture
def builds_engines():
    if reason := bindings.why_missing():
        pytest.skip(reason)


@pytest.fixture
def classic(monkeypatch):
    """Puts the stand-in for a version of classic TensorRT in place."""
    fake = pytest.importorskip("fake_tensorrt")

    def forget():
        bindings.library.cache_clear()
        bindings.trt_logger.cache_clear()

    def install(version):
        monkeypatch.setitem(sys.modules, "tensorrt", fake.Module(version))
        monkeypatch.setattr(backend.BACKEND, "why_unavailable", lambda _: None)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "no GPU")
        forget()
        fake.USED.clear()
        fake.BUILDS.clear()
        fake.FAILURES.clear()
        return fake

    yield install
    forget()


@pytest.fixture
def engine_device(classic):
    if torch.cuda.is_available():
        require("tensorrt", "cuda")
        return torch.device("cuda", 0)
    classic("11.0.0")
    return torch.device("cpu")


def engine_of(folder):
    engine = folder / "decoder.engine"
    assert engine.exists(), (folder / "manifest.json").read_text()
    return engine


@pytest.mark.parametrize(
    ("name", "precision"), [*((n, "fp16") for n in GOLDENS), (GOLDENS[1], "bf16")]
)
def test_the_goldens_build(name, precision, builds_engines, tmp_path):
    export_bundle(load_golden(name)[0], tmp_path / "b", precision=precision, batch_size=2)
    assert engine_of(tmp_path / "b").stat().st_size > 50_000


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_quantized_convolutions_build(precision, builds_engines, tmp_path):
    if precision == "int8" and bindings.is_rtx() and bindings.version() < (1, 7):
        pytest.skip("TensorRT-RTX builds int8 convolutions from 1.7 on")
    report = export_bundle(wide_decoder(), tmp_path / "b", ["4x8x8"], precision=precision)
    assert engine_of(tmp_path / "b").stat().st_size > 10_000
    assert report.psnr > 38


def awkward(_, x):
    x = F.interpolate(x, scale_factor=2, mode="nearest-exact")
    x = F.interpolate(x, (8, 12), mode="bicubic", antialias=True)
    x = rearrange(x, "b (c d e f) (g h) (i j) -> b (i f c) (h e) (d j g)", c=2, d=2, e=2, g=2, i=2)
    x = F.group_norm(x, 2) * torch.rsqrt((300 * x).pow(2).mean(1, keepdim=True) / 9e4 + 1)
    wide = x.flatten(2)[:, None, :, :].repeat(1, 1, 1, 2)
    return x + F.scaled_dot_product_attention(wide, wide, wide)[:, 0, :, : x[0, 0].numel()].view_as(
        x
    )


def test_awkward_operators_build(builds_engines, tmp_path):
    report = export_bundle(
        Function(awkward), tmp_path / "b", ["16x5x7"], precision="fp16", batch_size=2
    )
    engine_of(tmp_path / "b")
    assert set(report.rewrites) >= {
        "nearest-exact resize as nearest or a gather",
        "antialiased resize as two products",
        "rearrangement of many axes as swaps of four",
        "norm's statistics in fp32",
        "attention as products and a softmax",
    }
    used = {node.op_type for node in onnx.load(tmp_path / "b" / "decoder.onnx").graph.node}
    assert not used & {"GatherND", "Attention"}


def test_one_shape_builds_from_a_graph_for_any_batch(builds_engines, tmp_path):
    export_bundle(load_golden("v1_landscape")[0], tmp_path / "b", ["2x16x4x4"], precision="fp16")
    assert engine_of(tmp_path / "b").stat().st_size > 50_000


def test_a_graph_that_does_not_parse_gives_the_reason(builds_engines, tmp_path):
    (tmp_path / "a.onnx").write_bytes(b"no graph")
    with pytest.raises(BackendError, match="could not parse"):
        build_engine(tmp_path / "a.onnx", [], Cache(tmp_path))


def test_two_profiles_in_alternation(engine_device, tmp_path):
    decoder = load_golden("v1_landscape")[0].to(engine_device)
    export_bundle(
        decoder, tmp_path / "b", ["16x4x4", "2-3x16x5x6-7"], batch_size=2, precision="fp16"
    )
    for path in [tmp_path / "b", engine_of(tmp_path / "b")]:
        decode = load_engine(path, backend="tensorrt")
        for frames, size in [(3, (4, 4)), (4, (5, 7)), (1, (4, 4)), (1, (5, 6)), (2, (5, 7))]:
            latents = torch.randn(1, frames, 16, *size, device=engine_device)
            assert error(decode(latents), frames_of(decoder, latents)) < 5e-3
        assert (decode.report.backend, decode.report.variant) == ("tensorrt", "")
        assert decode.report.layers["fp16"] > 0
        with pytest.raises(InputError, match="1-2x16x4x4 or 2-3x16x5x6-7, got Nx16x5x5"):
            decode(torch.randn(1, 1, 16, 5, 5))


@pytest.mark.gpu
def test_two_profiles_from_a_fresh_process(engine_device, tmp_path):
    decoder = load_golden("v2_square_middle")[0].cuda()
    export_bundle(decoder, tmp_path / "b", ["8x4x4", "8x6x9"], batch_size=2)
    clips = [torch.randn(1, 3, 8, *size).cuda() for size in [(4, 4), (6, 9)] * 2]
    torch.save(clips, tmp_path / "z.pt")
    program = """
import sys, torch, vae_accel
decode = vae_accel.load_engine(sys.argv[1])
torch.save([decode(clip) for clip in torch.load(sys.argv[2])], sys.argv[2])
print(decode.report.backend, bool(decode.report.variant))
"""
    done = run_python("-c", program, tmp_path / "b", tmp_path / "z.pt")
    assert done.stdout.split() == ["tensorrt", "False"], done.stderr
    for clip, frames in zip(clips, torch.load(tmp_path / "z.pt"), strict=True):
        assert error(frames, frames_of(decoder, clip)) < 5e-3


def test_a_bundle_without_a_usable_engine_builds_one(engine_device, tmp_path, cache_dir):
    decoder = small_decoder().to(engine_device)
    report = export_bundle(decoder, tmp_path / "b", ["4x4x4"], batch_size=1, engine=False)
    assert (report.backend, report.variant) == ("tensorrt", "built here")
    (built,) = cache_dir.glob("*/decoder.engine")
    written = built.stat().st_mtime_ns
    assert load_engine(tmp_path / "b").report.variant == "built here"
    assert built.stat().st_mtime_ns == written


@pytest.mark.gpu
def test_an_engine_that_would_crash_is_refused(engine_device, tmp_path, monkeypatch):
    if not bindings.must_allocate_itself(dynamic=True):
        pytest.skip("only TensorRT-RTX on Hopper crashes")
    with monkeypatch.context() as patch:
        patch.setattr("vae_accel.backends.tensorrt.builder.must_allocate_itself", lambda _: False)
        patch.setattr("vae_accel.runtime.export._Export._check", lambda *_: None)
        export_bundle(small_decoder().cuda(), tmp_path / "b", ["4x4x4-6"], batch_size=2)
    with pytest.raises(BackendError, match="REQUIRE_USER_ALLOCATION"):
        load_engine(engine_of(tmp_path / "b"))
    assert load_engine(tmp_path / "b").report.variant == "built here"


def test_an_engine_path_is_filled_used_and_never_overwritten(
    engine_device, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("TENSORRT_ENGINE_PATH", str(path := tmp_path / "mine.trt"))
    monkeypatch.setattr(import_module("vae_accel.backends.compile"), "BACKEND", StandIn())
    decoder, other = (small_decoder().to(engine_device) for _ in range(2))
    latents = torch.randn(1, 5, 4, 6, 6, device=engine_device)

    def ran(module, batch_size, clip=latents):
        decode = make_batched_decode_fn(module, batch_size)
        assert error(decode(clip), frames_of(module, clip)) < 2e-3
        return decode.report.backend, decode.report.frames_in_flight

    assert ran(decoder, 2) == ("tensorrt", 2)
    saved = path.read_bytes()
    assert ran(decoder, 8) == ("tensorrt", 2)
    assert ran(other, 2)[0] == ran(decoder, 2, latents[..., :5])[0] == "compile"
    assert path.read_bytes() == saved
    wrong_weights, wrong_shape = warnings_in(caplog)
    assert "its error is" in wrong_weights
    assert "it takes latents of 2x4x6x6, got Nx4x6x5" in wrong_shape

    path.write_bytes(saved[: len(saved) // 2])
    with pytest.raises(BackendError, match=f"could not load {path}, which is damaged") as raised:
        load_engine(path)
    assert "\n" not in str(raised.value)


def test_a_short_chunk_has_an_engine_of_its_own(engine_device, cache_dir):
    decoder, latents = small_decoder().to(engine_device), torch.randn(1, 6, 4, 6, 6)
    for from_cache in (False, True):
        decode = make_batched_decode_fn(decoder, 4, backend="tensorrt", precision="fp16")
        assert error(decode(latents), frames_of(decoder, latents.to(engine_device))) < 2e-3
        assert decode.report.from_cache == from_cache
    assert sorted(path.stem for path in cache_dir.glob("*/*.engine")) == ["batch_1", "batch_4"]


def test_a_state_goes_through_engines(engine_device):
    vae = pytest.importorskip("small_vaes").wan(dim_mult=[1, 2], temperal_downsample=[True])
    latents = torch.randn(1, 4, 4, 3, 5, device=engine_device)
    decode = make_batched_decode_fn(vae.to(engine_device), backend="tensorrt", precision="fp16")
    expected = vae.decode(latents.transpose(1, 2)).sample.transpose(1, 2)
    assert error(decode(latents), expected) < 5e-3
    assert decode.report.backend == "tensorrt"


def test_a_quantized_engine_competes_with_fp16(engine_device, monkeypatch):
    monkeypatch.setattr(
        "vae_accel.runtime.build.Build.milliseconds", lambda b: 1.0 + (b.job.precision == "fp8")
    )
    decoder = wide_decoder().to(engine_device)
    report = make_batched_decode_fn(
        decoder, 1, backend="tensorrt", precision="fp8", example=(4, 32, 32)
    ).report
    assert [(a.precision, a.failure) for a in report.attempts] == [("fp8", None), ("fp16", None)]
    assert report.attempts[1].psnr > report.attempts[0].psnr + 10 > 48
    assert "The fp16 build is faster than the fp8 one, and is used instead" in report.notes


@pytest.mark.parametrize(("version", "count"), [("10.1.0", 2), ("11.0.0", 1)])
def test_version_10_tries_builder_flags_too(version, count, classic):
    fake = classic(version)
    report = make_batched_decode_fn(
        small_decoder(), 1, backend="tensorrt", precision="fp16", example=(4, 4, 4)
    ).report
    assert [(a.variant, a.failure) for a in report.attempts] == [
        ("", None),
        ("builder flags", None),
    ][:count]
    built = [(build.typed, build.flags, build.timings) for build in fake.BUILDS]
    assert built == [(True, set(), b""), (False, {"FP16"}, b"+")][:count]


DRIVER_ERROR = "Error Code 6: API Usage Error (CUDA initialization failure with error: 35)"
ALLOCATING_METHODS = [
    "build_serialized_network",
    "deserialize_cuda_engine",
    "create_execution_context",
]
MEMORY_ERROR = "Error Code 2: OutOfMemory (Requested size was 1073741824 bytes.)"


def make_tensorrt_decode_fn(decoder):
    return make_batched_decode_fn(decoder, 1, backend="tensorrt", example=(4, 4, 4))


@pytest.mark.parametrize("class_name", ["Builder", "Runtime"])
def test_an_unusable_driver_is_reported_with_its_cause(class_name, classic):
    classic("11.0.0").FAILURES[class_name] = [DRIVER_ERROR]
    with pytest.raises(BackendError, match=f"create a {class_name}.*tensorrt-cu12.*error: 35"):
        make_tensorrt_decode_fn(small_decoder())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_bundle_is_written_without_a_usable_driver(precision, classic, tmp_path):
    classic("11.0.0").FAILURES.update(Builder=[DRIVER_ERROR], Runtime=[DRIVER_ERROR])
    report = export_bundle(
        small_decoder(), tmp_path / "b", ["4x4x4"], batch_size=1, precision=precision
    )
    assert report.backend == {"fp32": "onnxruntime", "bf16": "onnx"}[precision]
    assert any("has no engine" in note and DRIVER_ERROR in note for note in report.notes)
    assert (tmp_path / "b" / "manifest.json").exists()


@pytest.mark.parametrize("method", ALLOCATING_METHODS)
def test_exhausted_memory_raises_out_of_memory_error(method, classic, monkeypatch, tmp_path):
    fake, graph = classic("11.0.0"), TESTS / "bundles/format_1/decoder.onnx"

    def build_and_start():
        plan = tmp_path / "decoder.engine"
        plan.write_bytes(build_engine(graph, [Profile.parse("4x4x4", 1)], Cache(tmp_path)))
        return Engine(plan, CPU).runner(((4, 4, 4),), 1)

    fake.FAILURES[method] = [MEMORY_ERROR, *["Could not find any implementation for node"] * 5]
    with pytest.raises(torch.OutOfMemoryError, match=r"out of memory.*1073741824 bytes"):
        build_and_start()

    # An error from an earlier call must not make a permanent failure transient.
    bindings.trt_logger().log(fake.Module.ILogger.Severity.ERROR, MEMORY_ERROR)
    fake.FAILURES[method] = ["Error Code 1: Internal Error"]
    with pytest.raises(BackendError, match="Internal Error"):
        build_and_start()

    # Each call succeeds only if `empty_cache` directly precedes it.
    fake.FAILURES[method] = [MEMORY_ERROR]
    pending = iter(ALLOCATING_METHODS)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: fake.FAILURES.pop(next(pending), None))
    assert build_and_start().run(torch.randn(1, 4, 4, 4))[0].shape == (1, 3, 8, 8)


def test_a_cached_engine_is_kept_after_exhausted_memory(classic):
    fake, decoder = classic("11.0.0"), small_decoder()
    make_tensorrt_decode_fn(decoder)
    fake.FAILURES["deserialize_cuda_engine"] = [MEMORY_ERROR]
    with pytest.raises((BackendError, torch.OutOfMemoryError), match="out of memory"):
        make_tensorrt_decode_fn(decoder)
    fake.FAILURES.clear()
    report = make_tensorrt_decode_fn(decoder).report
    assert (report.backend, report.from_cache, len(fake.BUILDS)) == ("tensorrt", True, 1)


@pytest.mark.parametrize(("version", "expected"), [("10.8.0", [20, 20]), ("10.9.0", [21, 22])])
def test_the_opset_follows_the_version_and_precision(version, expected, classic):
    classic(version)
    assert [opset("fp16"), opset("bf16")] == expected


def test_layers_are_counted_in_each_versions_spelling():
    inputs = [
        [{"Format/Datatype": "Channel major FP16 format where channel % 8 == 0"}],
        [{"Format/Datatype": "Half"}, {"Format/Datatype": "FP8"}],
        [{"Format": "Linear", "Datatype": "BFloat16"}],
        [{"Datatype": "Int8"}, {"Datatype": "Float"}],
        [{"Datatype": "Float"}],
        [{"Datatype": "Int64"}],
    ]
    described = {"Layers": ["a name alone", *({"Inputs": tensors} for tensors in inputs)]}
    assert count_precisions(described) == dict.fromkeys(["fp16", "fp8", "bf16", "int8", "fp32"], 1)


IMPORTED = """
    createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
    createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL getBuilderPluginRegistry
    getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins
"""


def test_each_name_exists_in_the_real_bindings(classic, tmp_path):
    """With `tensorrt-cu12-bindings` or `tensorrt-cu13-bindings` on the path."""
    if (spec := find_spec("tensorrt_bindings")) is None:
        pytest.skip("needs the bindings of classic TensorRT")
    version = re.search(r'__version__ = "(.*)"', Path(spec.origin).read_text())[1]
    fake = classic(version)
    export_bundle(small_decoder(), tmp_path / "b", ["4x4x4"], batch_size=2)
    for precision in filter(can_flag, ("fp16", "bf16", "fp8", "int8")):
        build_engine(
            tmp_path / "b/decoder.onnx", [Profile.parse("4x4x4", 2)], Cache(tmp_path), precision
        )
    with pytest.raises(BackendError, match="no such file"):
        build_engine(tmp_path / "none.onnx", [], Cache(tmp_path))
    with pytest.raises(BackendError, match="ends too soon"):
        load_engine(tmp_path / "b/samples.safetensors", device="cpu")
    assert {"IExecutionContext.execute_async_v3", "ILogger.Severity.WARNING"} < fake.USED

    (source := tmp_path / "empty.c").write_text(
        "".join(f"void {f}() {{}}" for f in IMPORTED.split())
    )
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        empty = tmp_path / f"lib{name}.so.{version.split('.')[0]}"
        subprocess.run(["cc", "-shared", source, "-o", empty], check=True)
    program = """
import operator, sys, tensorrt_bindings
operator.attrgetter(*sys.argv[1:])(tensorrt_bindings)
"""
    done = run_python(
        "-c", program, *fake.USED, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    )
    assert done.returncode == 0, done.stderr
