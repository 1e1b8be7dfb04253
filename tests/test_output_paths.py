"""`decode` writes to any ordinary path or fails before decoding, and loses no file."""

import io
import os
import re
import subprocess
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import GOLDEN
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from vae_accel.cli.renderer import Renderer
from vae_accel.cli.writers import write_mp4
from vae_accel.files import staged

CASE = GOLDEN / "v1_square_middle"
FLAGS = ["--config", CASE / "config.yml", "--checkpoint", CASE / "decoder.safetensors"]
FLAGS += ["--device", "cpu", "--backend", "eager"]
PNG_DATASET = ["--format", "png"]


@pytest.fixture
def decode(command, tmp_path, monkeypatch, capsys):
    """Run the command in `tmp_path`. Return its exit message or status, and all its output."""
    monkeypatch.chdir(tmp_path)
    Path("latents/nested").mkdir(parents=True)
    torch.save(torch.randn(1, 8, 2, 2), "latents/a.pt")
    torch.save(torch.randn(2, 8, 2, 2), "latents/nested/b.pt")

    def run_decode(source, out, *flags):
        with redirect_stderr(io.StringIO()) as stderr:
            result = command("decode", source, "--out", out, *FLAGS, *flags)
        return f"{result} {capsys.readouterr().out} {stderr.getvalue()}"

    return run_decode


@pytest.fixture(params=["same filesystem", "other filesystem"])
def link_target(request, tmp_path):
    parent = tmp_path
    if request.param == "other filesystem":
        parent = Path("/dev/shm")
        if not os.access(parent, os.W_OK) or parent.stat().st_dev == tmp_path.stat().st_dev:
            pytest.skip("needs a second writable filesystem")
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        yield Path(directory)


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def test_working_directory_is_kept(decode, monkeypatch):
    Path("frames").mkdir()
    monkeypatch.chdir("frames")
    Path(".DS_Store").touch()
    assert "Wrote 1 frame(s)" in decode("../latents/a.pt", ".")
    assert list_names(".") == [".DS_Store", "000000.png"]


@pytest.mark.parametrize("name", ["frames", "frames.v2", "frames.pt", "frames.mp4", "frame.png"])
def test_file_is_written_through_a_link(name, link_target, decode):
    is_directory = name in ("frames", "frames.v2")
    Path(name).symlink_to(link_target if is_directory else link_target / name)
    assert "Wrote 1 frame(s)" in decode("latents/a.pt", name)
    assert Path(name).is_symlink()
    assert list_names(link_target) == ["000000.png" if is_directory else name]


@pytest.mark.parametrize("link", ["frames", "frames/nested", "frames/nested/b"])
def test_dataset_is_written_through_a_link(link, link_target, decode):
    Path(link).parent.mkdir(parents=True, exist_ok=True)
    Path(link).symlink_to(link_target)
    assert "Decoded 2 file(s)" in decode("latents", "frames", *PNG_DATASET)
    assert "2 were there already" in decode("latents", "frames", *PNG_DATASET)
    overwrite = ["--scale", 2, "--overwrite"]
    assert "Decoded 2 file(s)" in decode("latents", "frames", *PNG_DATASET, *overwrite)
    assert Path(link).is_symlink()
    assert list_names("frames/nested/b") == ["000000.png", "000001.png"]
    assert not [*link_target.rglob("*partial*")]


def test_png_file_holds_the_frame(decode):
    decode("latents/a.pt", "frames")
    decode("latents/a.pt", "image.png")
    assert np.array_equal(Image.open("image.png"), Image.open("frames/000000.png"))
    assert "pass --overwrite" in decode("latents/a.pt", "image.png")


@pytest.mark.parametrize(
    ("source", "out", "flags", "message"),
    [
        ("latents/nested/b.pt", "image.png", [], "expected 1 latent for a .png file, got 2"),
        ("latents/a.pt", "image.jpg", [], "a .pt, .mp4 or .png file, or a directory"),
        ("latents/a.pt", "frames.pt", ["--format", "mp4"], "matches --format mp4"),
        ("latents/a.pt", "directory.pt", [], "a regular file"),
        ("latents/a.pt", "latents/a.pt", [], "differ from the input"),
        ("latents/a.pt", ".", [], "new or empty directory"),
        ("latents/a.pt", "latents/a.pt/frames.pt", [], "Error"),
        ("latents", "latents/a.pt", ["--format", "pt"], "to be a directory"),
        ("latents", "latents/nested", ["--format", "pt"], "contain no input files"),
        ("latents/nested", "linked", ["--format", "pt"], "would replace the input"),
    ],
)
def test_invalid_output_fails_before_decoding(source, out, flags, message, decode, monkeypatch):
    Path("directory.pt").mkdir()
    Path("linked").mkdir()
    Path("linked/b.pt").symlink_to("../latents/nested/b.pt")
    contents = {path: path.read_bytes() for path in Path("latents").rglob("*.pt")}
    monkeypatch.delattr(Renderer, "build")
    assert message in decode(source, out, *flags, "--overwrite")
    assert contents == {path: path.read_bytes() for path in Path("latents").rglob("*.pt")}


@pytest.mark.parametrize("name", [".DS_Store", "._000000.png", "Thumbs.db", "notes.txt", ".notes"])
def test_added_file_does_not_prevent_resuming(name, decode):
    decode("latents", "frames", *PNG_DATASET)
    (added_file := Path("frames/a", name)).write_text("content")
    assert "2 were there already, and 0 failed" in decode("latents", "frames", *PNG_DATASET)
    output = decode("latents", "frames", *PNG_DATASET, "--scale", 2, "--overwrite")
    is_user_file = "notes" in name
    assert f"and {int(is_user_file)} failed" in output
    assert added_file.exists() == is_user_file


@pytest.mark.parametrize(
    ("arguments", "user_file"),
    [
        (["latents/a.pt", "frames.pt"], "frames.pt"),
        (["latents/a.pt", "frames"], "frames/000000.png"),
        (["latents", "frames", *PNG_DATASET], "frames/a/notes.txt"),
    ],
)
def test_file_created_during_decoding_is_kept(arguments, user_file, decode, monkeypatch):
    write, path = Renderer.write, Path(user_file)

    def create_file_and_write(renderer, latents, *others):
        if latents.shape[1] == 1:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("content")
        return write(renderer, latents, *others)

    monkeypatch.setattr(Renderer, "write", create_file_and_write)
    assert "error: " in decode(*arguments)
    assert path.read_text() == "content"


def test_earlier_outputs_are_not_inputs(decode):
    for output_format in ("pt", "png", "mp4"):
        output = decode("latents", f"latents/{output_format}", "--format", output_format)
        assert "3 frame(s). 0 were there already, and 0 failed" in output
    assert re.findall("ignored: '(.*?)'", output) == ["png", "pt"]
    torch.save(torch.randn(1, 8, 2, 2), "latents/pt/c.pt")
    assert "1 frame(s). 2 were there" in decode("latents", "latents/mp4", "--format", "mp4")


def test_each_ignored_file_is_reported(decode):
    names = [".hidden.pt", "c.npz", "nested/d.bin"]
    for name in [*names, ".DS_Store"]:
        Path("latents", name).touch()
    output = decode("latents", "frames", "--format", "pt")
    assert re.findall("ignored: '(.*?)'", output) == names
    assert "and 0 failed. Ignored 3 other path(s)." in output


@pytest.mark.parametrize("arguments", [["latents/a.pt", "f"], ["latents", "f", *PNG_DATASET]])
def test_model_failure_is_one_line(arguments, decode, monkeypatch):
    def raise_error(*_, **__):
        raise AttributeError("no timestep")

    monkeypatch.setattr("vae_accel.cli.renderer.make_batched_decode_fn", raise_error)
    assert decode(*arguments).startswith("error: AttributeError: no timestep ")


def test_existing_directory_is_filled_without_replacing_it(tmp_path, monkeypatch):
    def replace_as_on_windows(source, target):
        if Path(target).is_dir():
            raise PermissionError(target)
        Path(source).rename(target)

    monkeypatch.setattr(os, "replace", replace_as_on_windows)
    with staged(tmp_path) as path:
        (path / "engines").mkdir(parents=True)
        (path / "manifest.json").touch()
    assert list_names(tmp_path) == ["engines", "manifest.json"]
    with pytest.raises(OSError, match="not empty"), staged(tmp_path) as path:
        path.mkdir()


@settings(max_examples=6)
@given(st.integers(1, 20), st.integers(1, 20), st.tuples(*[st.integers(0, 255)] * 3))
def test_video_is_420_with_colour_tags_at_any_size(tmp_path, height, width, colour):
    imageio_ffmpeg = pytest.importorskip("imageio_ffmpeg")
    (path := tmp_path / "a.mp4").unlink(missing_ok=True)
    write_mp4([torch.tensor(colour, dtype=torch.uint8).expand(1, height, width, 3)], path, 24)
    ffmpeg = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", path, "-f", "rawvideo", "-pix_fmt", "rgb24"]
    result = subprocess.run([*ffmpeg, "-"], capture_output=True, check=True)
    size = f"{width + width % 2}x{height + height % 2}"
    assert f"yuv420p(tv, bt709, progressive), {size}" in result.stderr.decode()
    assert np.abs(np.frombuffer(result.stdout, np.uint8).reshape(-1, 3) - colour).max() <= 5
