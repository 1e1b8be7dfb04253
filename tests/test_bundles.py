import json
import shutil

import onnx
import pytest
import torch
from helpers import (
    TESTS,
    TOLERANCE,
    Function,
    error,
    frames_of,
    load_golden,
    require,
    run_python,
    small_decoder,
    wide_decoder,
)
from hypothesis import given
from hypothesis import strategies as st

from vae_accel import BackendError, InputError, export_bundle, export_onnx, load_engine
from vae_accel.backends.tensorrt.bindings import why_missing
from vae_accel.files import checksum
from vae_accel.onnx.bundle import open_bundle
from vae_accel.shapes import Profile

FORMAT_1 = TESTS / "bundles" / "format_1"


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "bundle")


def edit_manifest(bundle, **changes):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reseal(bundle):
    files = json.loads((bundle / "manifest.json").read_text())["files"]
    sums = {
        n: {"bytes": (bundle / n).stat().st_size, "xxh3_128": checksum(bundle / n)} for n in files
    }
    edit_manifest(bundle, files=sums)


def test_format_1_opens_whole(bundle):
    require("onnxruntime")
    decode = load_engine(bundle, device="cpu")
    assert [*map(str, decode.profiles)] == ["1-2x4x4x4", "1x4x5-8x6"]
    latents = torch.linspace(-1, 1, 3 * 4 * 7 * 6).view(1, 3, 4, 7, 6)
    frames = decode(latents)
    assert (decode.report.backend, decode.report.precision) == ("onnxruntime", "fp32")
    assert frames.shape == (1, 3, 3, 14, 12)
    assert frames[0, :, 1, 5, 7].tolist() == pytest.approx([0.042983, 0.062245, 0.165043], abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_moved_bundle_decodes_with_no_model_code(precision, tmp_path):
    require("onnxruntime")
    decoder, latents, expected = load_golden("v2_landscape")
    report = export_bundle(decoder, tmp_path / "a", batch_size=2, precision=precision)
    assert (report.backend, report.precision) == ("onnxruntime", precision)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert (moved / "decoder.engine").exists() == (why_missing() is None)
    assert str(tmp_path) not in (moved / "manifest.json").read_text()
    decode = load_engine(moved, device="cpu")
    assert error(decode(latents), expected) < TOLERANCE[precision]
    assert decode(latents[:, :0]).shape == (1, 0, *expected.shape[2:])
    assert load_engine(moved, device="cpu", output="uint8")(latents).shape == (1, 2, 90, 160, 3)


@pytest.mark.parametrize("name", ["v1_landscape", "v2_square_middle"])
def test_profiles(name, tmp_path):
    require("onnxruntime")
    decoder, latents, _ = load_golden(name)
    channels = latents.shape[2]
    export_bundle(
        decoder, tmp_path / "b", [(channels, 2, 2), f"2-3x{channels}x3-5x4"], batch_size=2
    )
    assert (tmp_path / "b" / "decoder.engine").exists() == (why_missing() is None)
    decode = load_engine(tmp_path / "b", device="cpu")
    for frames, size in [(3, (2, 2)), (4, (4, 4)), (1, (2, 2)), (1, (3, 4))]:
        latents = torch.randn(1, frames, channels, *size)
        assert error(decode(latents), frames_of(decoder, latents)) < 2e-5
    with pytest.raises(
        InputError, match=f"1-2x{channels}x2x2 or 2-3x{channels}x3-5x4, got Nx{channels}x3x3"
    ):
        decode(torch.randn(1, 1, channels, 3, 3))


def test_a_branch_on_size_inside_the_range_is_refused(tmp_path):
    decoder = Function(lambda _, x: -x if x.shape[2] == 5 else x * 2)
    with pytest.raises(BackendError, match="cannot be traced"):
        export_bundle(decoder, tmp_path / "b", ["3x4-6x4"])
    assert not list(tmp_path.glob("*b*"))


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_quantized(precision, tmp_path):
    require("onnxruntime")
    decoder, latents = wide_decoder(), torch.randn(1, 5, 4, 8, 8)
    report = export_bundle(decoder, tmp_path / "b", precision=precision, example=latents)
    assert report.precision == precision
    assert f"2 of the 2 layers that could run in {precision} do; the rest are fp16" in report.notes
    graph = onnx.load(tmp_path / "b" / "decoder.onnx").graph
    assert sum(node.op_type == "DequantizeLinear" for node in graph.node) == 4
    decode = load_engine(tmp_path / "b", device="cpu")
    assert 2e-3 < error(decode(latents), frames_of(decoder, latents)) < 5e-2
    assert decode.report.psnr > 38
    spiked = latents.clone()
    spiked[0, 0, 0, 0, 0] = 15
    with pytest.raises(BackendError, match="peak of 15 are past the calibrated"):
        decode(spiked)


def test_sensitive_layers_stay_in_fp16(tmp_path):
    require("onnxruntime")
    parts = {"loud": wide_decoder(), "quiet": wide_decoder()}
    decoder = Function(lambda m, x: 100 * m.loud(x) + m.quiet(x), **parts)
    report = export_bundle(decoder, tmp_path / "b", ["4x8x8"], precision="fp8", engine=False)
    assert "2 of the 4 layers that could run in fp8 do; the rest are fp16" in report.notes
    assert report.psnr > 38


def test_overflow_and_nan_are_errors(tmp_path):
    require("onnxruntime")
    export_bundle(small_decoder(), tmp_path / "b", ["4x4x4"], precision="fp16", engine=False)
    decode, latents = load_engine(tmp_path / "b", device="cpu"), torch.randn(1, 1, 4, 4, 4)
    with pytest.raises(BackendError, match="overflowed fp16"):
        decode(1e6 * latents)
    with pytest.raises(InputError, match="finite latents"):
        decode(latents * torch.nan)
    assert decode(latents).isfinite().all()


@pytest.mark.parametrize("limit", [2_000_000_000, 100])
def test_the_graph_alone(limit, tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr("vae_accel.runtime.export.MAX_ONE_FILE_BYTES", limit)
    decoder, latents, folder = wide_decoder(), torch.randn(3, 4, 5, 6), tmp_path / "out"
    export_onnx(decoder, folder / "my graph.onnx", ["4x5x6"])
    assert {p.name for p in folder.iterdir()} == {
        "my graph.onnx",
        *["my graph.onnx.data"] * (limit == 100),
    }
    (frames,) = onnxruntime.InferenceSession(folder / "my graph.onnx").run(
        None, {"latent": latents.numpy()}
    )
    assert error(torch.from_numpy(frames), decoder(latents)) < 2e-5
    with pytest.raises(InputError, match="exists"):
        export_onnx(decoder, folder / "my graph.onnx", ["4x5x6"])


def test_export_leaves_a_used_folder_alone(bundle):
    with pytest.raises(InputError, match="new or empty folder"):
        export_bundle(small_decoder(), bundle, ["4x4x4"])
    open_bundle(bundle)


def test_a_wrong_graph_is_never_published(tmp_path, monkeypatch):
    require("onnxruntime")
    monkeypatch.setattr("vae_accel.graph.nearest._SHARED_TAPS", [[0, 0, 1]] * 4)
    with pytest.raises(BackendError, match="its error is"):
        export_bundle(small_decoder(), tmp_path / "out" / "b", ["4x4x4"], engine=False)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("name", ["decoder.onnx", "decoder.onnx.data", "samples.safetensors"])
@pytest.mark.parametrize("cause", ["missing", "truncated", "damaged", "a link that leaves"])
def test_a_bad_file_is_named(name, cause, bundle):
    path = bundle / name
    data = path.read_bytes()
    path.unlink()
    if cause.startswith("a link"):
        path.symlink_to(FORMAT_1 / name)
    elif cause != "missing":
        path.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if cause == "damaged" else b""))
    with pytest.raises(InputError, match=f"{path} is {cause}"):
        load_engine(bundle)


def test_wrong_numbers_are_found_behind_right_checksums(bundle):
    require("onnxruntime")
    weights = bundle / "decoder.onnx.data"
    weights.write_bytes(bytes(weights.stat().st_size))
    reseal(bundle)
    with pytest.raises(BackendError, match="its error is"):
        load_engine(bundle, device="cpu")


@pytest.mark.parametrize("name", ["../decoder.onnx", "/etc/hostname", "a/b", "..", "C:\\x", ""])
def test_no_path_leaves_the_folder(name, bundle):
    files = json.loads((bundle / "manifest.json").read_text())["files"]
    edit_manifest(bundle, files=files | {name: files["decoder.onnx"]})
    with pytest.raises(InputError, match="plain names"):
        load_engine(bundle)


def test_weights_outside_the_manifest_are_refused(bundle):
    model = onnx.load(bundle / "decoder.onnx", load_external_data=False)
    stored = next(tensor for tensor in model.graph.initializer if tensor.external_data)
    stored.external_data[0].value = "other.data"
    (bundle / "decoder.onnx").write_bytes(model.SerializeToString())
    reseal(bundle)
    with pytest.raises(InputError, match=r"needs 'other\.data'"):
        load_engine(bundle)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=9),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize(
    "key", ["format", "precision", "profiles", "limits", "calibrated", "files"]
)
@given(value=JSON)
def test_any_manifest_opens_or_gives_our_error(key, value, bundle):
    edit_manifest(bundle, **{key: value})
    try:
        manifest, _ = open_bundle(bundle)
    except InputError as error:
        assert "manifest.json" in str(error)
    else:
        assert manifest.precision == "fp32"
        assert (key, value) in [("format", 1), ("calibrated", None)]


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 9)), min_size=3, max_size=3))
def test_profiles_survive_being_written(axes):
    (n, h, w), (more_n, more_h, more_w) = zip(*axes, strict=True)
    profile = Profile((n, 4, h, w), (n + more_n, 4, h + more_h, w + more_w))
    assert Profile.parse(str(profile), 1) == profile
    assert profile.batches((4, h + more_h, w)) == range(n, n + more_n + 1)
    assert not profile.batches((4, h, w + more_w + 1))


@pytest.mark.parametrize(
    "text", ["8x8", "4x8-4x8", "0x4x8x8", "4-8x8x8", "4x8x99999", "4x8x8 ", (4, 8.0, 8)]
)
def test_bad_profiles(text):
    with pytest.raises(InputError, match="expected a shape like"):
        Profile.parse(text, 1)


def test_commands(tmp_path):
    require("onnxruntime")
    out = tmp_path / "b"
    done = run_python(
        "-m",
        "vae_accel",
        "export",
        "--model",
        "tiny",
        "--device",
        "cpu",
        "--shape",
        "1x16x2x3",
        "--out",
        out,
    )
    assert done.returncode == 0, done.stderr
    done = run_python("-m", "vae_accel", "check", out, "--device", "cpu")
    assert "1x16x2x3" in done.stdout
    assert "reproduces its samples" in done.stdout
    edit_manifest(out, format=2)
    done = run_python("-m", "vae_accel", "check", out)
    assert (done.returncode, done.stderr) == (
        1,
        f"error: cannot read {out}/manifest.json: it has format 2, and this release reads format 1;"
        " upgrade vae-accel\n",
    )


@pytest.mark.parametrize("calibration", [None, {"strength": 1.5, "peak": 9.0}])
def test_a_format_1_manifest_is_written_as_it_was_read(calibration, tmp_path):
    directory = shutil.copytree(TESTS / "bundles/format_1", tmp_path / "bundle")
    path = directory / "manifest.json"
    expected = json.loads(path.read_text()) | {"calibrated": calibration}
    path.write_text(json.dumps(expected))
    manifest, _ = open_bundle(directory)
    path.unlink()
    manifest.write(directory)
    assert json.loads(path.read_text()) == expected
