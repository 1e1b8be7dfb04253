import json
import os

import numpy as np
import pytest
import torch
from helpers import GOLDEN, TESTS, error, load_golden, run_python
from PIL import Image
from safetensors.torch import save_file

CASE = GOLDEN / "v1_landscape"
MODEL = ["--config", CASE / "config.yml", "--checkpoint", CASE / "decoder.safetensors"]
EAGER = [*MODEL, "--device", "cpu", "--backend", "eager"]


@pytest.fixture
def golden(tmp_path):
    _, latents, frames = load_golden(CASE.name)
    save_file({"latents": latents}, tmp_path / "z.safetensors")
    return tmp_path / "z.safetensors", latents, frames


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.pt", torch.save),
        ("a.pt", lambda z, path: torch.save({"latent": z[0], "actions": torch.ones(3)}, path)),
        ("a b.npy", lambda z, path: np.save(path, z[0].double().numpy())),
        ("a.safetensors", lambda z, path: save_file({"z": z}, path)),
    ],
)
def test_decode_to_a_tensor(name, save, command, golden, tmp_path):
    _, latents, expected = golden
    save(latents, tmp_path / name)
    printed = command(
        "decode", tmp_path / name, "--out", tmp_path / "y.pt", *EAGER, "--batch-size", 2
    )
    assert "eager in fp32" in printed
    assert error(torch.load(tmp_path / "y.pt"), expected) < 2e-5


def test_decode_to_pictures(command, golden, tmp_path):
    command("decode", golden[0], "--out", tmp_path / "frames", *EAGER)
    pictures = np.stack([Image.open(path) for path in sorted((tmp_path / "frames").iterdir())])
    expected = (golden[2][0, :, :3].clamp(-1, 1).permute(0, 2, 3, 1) + 1) * 127.5
    assert (torch.from_numpy(pictures) - expected).abs().max() < 0.51


def test_decode_to_a_video(command, golden, tmp_path):
    imageio_ffmpeg = pytest.importorskip("imageio_ffmpeg")
    command("decode", golden[0], "--out", tmp_path / "y.mp4", "--fps", 24, *EAGER)
    facts, *frames = imageio_ffmpeg.read_frames(str(tmp_path / "y.mp4"))
    assert (facts["codec"], facts["size"], facts["fps"], len(frames)) == ("h264", (80, 46), 24, 3)
    pixels = torch.from_numpy(np.frombuffer(b"".join(frames), np.uint8).copy()).view(3, 46, 80, 3)
    expected = (golden[2][0, :, :3].clamp(-1, 1).permute(0, 2, 3, 1) + 1) * 127.5
    luma_weights = torch.tensor([0.2126, 0.7152, 0.0722])  # 4:2:0 blurs the chroma of noise
    assert error(pixels[:, :45].float() @ luma_weights, expected @ luma_weights) < 0.06
    assert error(pixels[:, :45], expected) < 0.25


def test_decode_overwrites_only_when_told(command, golden, tmp_path):
    (out := tmp_path / "y.pt").write_text("mine")
    assert "pass --overwrite" in command("decode", golden[0], "--out", out, *EAGER)
    assert "new or empty directory" in command("decode", golden[0], "--out", tmp_path, *EAGER)
    assert out.read_text() == "mine"
    assert "Wrote 3 frame(s)" in command("decode", golden[0], "--out", out, "--overwrite", *EAGER)


@pytest.mark.parametrize(
    ("saved", "options", "message"),
    [
        (torch.ones(3), EAGER, "got [3]"),
        (torch.ones(1, 5, 4, 4), EAGER, "with 16 channels"),
        (torch.ones(1, 16, 4, 4).long(), EAGER, "got torch.int64"),
        ({"a": torch.ones(1), "b": torch.ones(1)}, EAGER, "--key to name a tensor of"),
        (torch.ones(1, 16, 4, 4), [], "expected either --model"),
        (torch.ones(1, 16, 4, 4), ["--model", "big"], "--model must be one of"),
        (torch.ones(1, 16, 4, 4), ["--model", "tiny", *MODEL[2:]], "do not fit the config"),
        (
            torch.ones(1, 16, 4, 4),
            [*MODEL, "--device", "cpu", "--backend", "tensorrt"],
            "cannot use tensorrt",
        ),
    ],
)
def test_bad_input_is_one_line(saved, options, message, command, tmp_path):
    torch.save(saved, tmp_path / "z.pt")
    printed = command("decode", tmp_path / "z.pt", "--out", tmp_path / "y.pt", *options)
    assert printed.startswith("error: ")
    assert message in printed
    assert "\n" not in printed
    assert not list(tmp_path.glob("*y.pt*"))


def test_bench_then_cache(command, stand_ins):
    printed = command("bench", *EAGER, "--backend", "compile", "--latent-size", 2, 3)
    assert [line.split()[:2] for line in printed.splitlines()[2:4]] == [
        ["eager", "fp32"],
        ["compile", "fp32"],
    ]
    assert "compile fp32 [8, 16, 2, 3]" in command("cache", "list")
    assert "Removed 0 entries" in command("cache", "prune", "--max-mb", 9)
    command("cache", "clear")
    assert command("cache", "list").startswith("0 entries")


def test_doctor_says_why(command, stand_ins):
    stand_ins["tensorrt"].missing = "it is away"
    printed = " ".join(command("doctor").split())
    assert "tensorrt unavailable: it is away" in printed
    assert "eager available" in printed


def test_importing_has_no_side_effects(tmp_path):
    program = """
import os, sys
before = dict(os.environ), sys.path.copy()
import vae_accel.cli.main
assert "torch" not in sys.modules
import torch.export, torch.utils.flop_counter
before = dict(os.environ), sys.path.copy()
from vae_accel import make_batched_decode_fn, get_decoder_only, load_engine
assert before == (dict(os.environ), sys.path)
assert not {"onnxruntime", "tensorrt", "tensorrt_rtx", "diffusers"} & set(sys.modules)
"""
    (home := tmp_path / "home").mkdir()
    done = run_python(
        "-c", program, env=os.environ | {"HOME": str(home), "VAE_ACCEL_CACHE_DIR": ""}
    )
    assert done.returncode == 0, done.stderr
    assert not list(home.iterdir())


def test_benchmark(tmp_path):
    script, out = TESTS.parent / "benchmarks" / "benchmark_decoder.py", tmp_path / "b.json"
    options = ["--model", "tiny:2x2", "--only", "eager-peer", "--only", "eager", "--out", out]
    done = run_python(script, *options, "--parallel")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads(out.read_text())["rows"]
    assert [(row["frames"], row["batch"]) for row in rows] == [(1, 1), (8, 1), (4, 2), (8, 2)] * 2
    assert all(row["ms"] > 0 and row["error"] < 3e-2 for row in rows)
    assert "frames/s" in done.stdout
