"""Folders of latents, in one process and in several."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from helpers import GOLDEN, TESTS, error, frames_of, load_golden, require, run_python, small_decoder
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from vae_accel import InputError
from vae_accel.cli.dataset import THREADS
from vae_accel.cli.latents import LatentFormat
from vae_accel.cli.ranks import share
from vae_accel.cli.renderer import Recipe, Renderer
from vae_accel.cli.writers import write_mp4
from vae_accel.models.identity import hash_model
from vae_accel.models.taehv import Taehv, Variant

CASE = GOLDEN / "v1_square_middle"
DECODER = load_golden(CASE.name)[0]
MODEL = ["--config", CASE / "config.yml", "--checkpoint", CASE / "decoder.safetensors"]
MODEL += ["--device", "cpu"]


@pytest.fixture
def clips(tmp_path):
    found = {"a": torch.randn(1, 3, 8, 4, 4), "b c/d.1": torch.randn(2, 1, 8, 2, 3)}
    (tmp_path / "z" / "b c").mkdir(parents=True)
    for name, latents in found.items():
        torch.save(latents, tmp_path / "z" / f"{name}.pt")
    for other in ("._a.pt", "notes.txt"):
        (tmp_path / "z" / other).write_text("no latents")
    return found


@pytest.fixture
def run(command, tmp_path, capsys):
    """Gives all that was printed, after the exit status if it is not 0."""

    def run(*options, kind="pt", out="y"):
        paths = [tmp_path / "z", "--out", tmp_path / out, "--format", kind]
        said = command("decode", *paths, *MODEL, "--backend", "eager", *options)
        return f"{said} {' '.join(capsys.readouterr())}"

    return run


def outputs(folder):
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in files if path.parts[0] != ".vae-accel")


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("pt", ["a.pt", "b c/d.1.pt"]),
        ("mp4", ["a.mp4", "b c/d.1/0000.mp4", "b c/d.1/0001.mp4"]),
        (
            "png",
            [
                *(f"a/00000{i}.png" for i in range(3)),
                *(f"b c/d.1/000{i}_000000.png" for i in (0, 1)),
            ],
        ),
    ],
)
def test_outputs_are_named_after_inputs_and_made_once(kind, names, clips, run, tmp_path):
    assert "Decoded 2 file(s)" in run(kind=kind)
    assert outputs(tmp_path / "y") == names
    shutil.copytree(tmp_path / "y", tmp_path / "z" / "copy", copy_function=shutil.copyfile)
    assert "0 frame(s). 2 were there already" in run(kind=kind, out="z/copy")
    shutil.rmtree(tmp_path / "z" / "copy" / "b c")
    assert "2 frame(s). 1 were there already" in run(kind=kind, out="z/copy")
    assert outputs(tmp_path / "z" / "copy") == names


@pytest.mark.parametrize("change", ["scale", "precision", "weights", "input", "output"])
def test_another_output_is_never_taken_for_ours(change, clips, run, tmp_path):
    run()
    options, mine = (
        {"scale": ["--scale", 2], "precision": ["--precision", "bf16"]}.get(change, []),
        tmp_path / "y/a.pt",
    )
    if change == "weights":
        weights = load_file(CASE / "decoder.safetensors")
        weights[min(weights)].view(-1)[-1] += 0.5
        save_file(weights, (options := ["--checkpoint", tmp_path / "w.safetensors"])[1])
    elif change == "input":
        torch.save(-clips["a"], tmp_path / "z/a.pt")
    elif change == "output":
        torch.save(-torch.load(mine), mine)
    before, said = mine.read_bytes(), run(*options)
    assert (said[:2], "pass --overwrite" in said, mine.read_bytes()) == ("1 ", True, before)
    assert "and 0 failed" in run(*options, "--overwrite")
    assert mine.read_bytes() != before
    assert "2 were there already" in run(*options)


def test_a_setting_alone_tells_decoders_apart():
    one, other = (load_golden("v1_landscape")[0] for _ in range(2))
    assert hash_model(one) == hash_model(other)
    other.conv_out.sizes = [(90, 160)]
    assert hash_model(one) != hash_model(other)


def test_bad_files_are_reported_and_the_rest_go_on(clips, run, tmp_path):
    (tmp_path / "z/0.safetensors").write_bytes(b"cut")
    (tmp_path / "z/1.pt").symlink_to("nowhere")
    for name, latents in {
        "2.pt": torch.ones(1, 5, 4, 4),
        "3.pt": clips["a"],
        "3.pth": clips["a"],
    }.items():
        torch.save(latents, tmp_path / "z" / name)
    said = run()
    assert said.startswith("1 ")
    assert "and 5 failed" in said
    assert all(f"error: '{name}" in said for name in "0123")
    assert outputs(tmp_path / "y") == ["a.pt", "b c/d.1.pt"]
    for name, latents in clips.items():
        assert error(torch.load(tmp_path / f"y/{name}.pt"), frames_of(DECODER, latents)) < 1e-5


def test_the_users_own_files_are_never_lost(clips, run, tmp_path):
    assert "does not hold" in run("--overwrite", out="z")
    run(kind="png")
    (mine := tmp_path / "y/a/notes.txt").write_text("mine")
    assert "move it away" in run("--overwrite", "--scale", 2, kind="png")
    assert mine.read_text() == "mine"


def test_a_failure_that_no_file_would_escape_is_said_once(clips, run, tmp_path):
    said = run("--backend", "tensorrt")
    assert (said.count("cannot use tensorrt"), outputs(tmp_path / "y")) == (1, [])


@pytest.mark.parametrize("fails", [False, True])
def test_no_encoder_keeps_other_files_from_decoding(fails, run, tmp_path, monkeypatch):
    (tmp_path / "z").mkdir()
    for i in range(2 * THREADS):
        torch.save(torch.randn(1, 1, 8, 2, 2), tmp_path / f"z/{i}.pt")
    all_encoding = threading.Barrier(THREADS, timeout=30)

    def encode(pieces, path, fps):
        path.write_bytes(next(pieces).numpy().tobytes())
        if fails:
            raise OSError("the encoder broke")
        all_encoding.wait()
        assert not [*pieces]
        return 1

    monkeypatch.setattr("vae_accel.cli.renderer.write_mp4", encode)
    assert f"and {2 * THREADS * fails} failed" in run(kind="mp4")


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_gpu_gets_pieces_of_whole_batches_up_to_a_size(place, tmp_path, monkeypatch):
    decoder = small_decoder().to(place)
    renderer = Renderer(decoder, "pt", Recipe(LatentFormat(), 60, 2, "eager", None, None))
    renderer.build(example := torch.randn(1, 1, 4, 3, 3))
    renderer.uses_gpu, frame_bytes = True, renderer.decode(example).nbytes

    @given(st.integers(1, 2), st.integers(1, 9), st.integers(0, 9))
    def check(clips, length, fit):
        monkeypatch.setattr("vae_accel.cli.renderer.PIECE_BYTES", fit * frame_bytes)
        latents, counts = torch.randn(clips, length, 4, 3, 3), []
        assert renderer.write(latents, tmp_path / "y.pt", counts.append) == clips * length
        assert counts == [*map(len, latents[0].split(max(2, fit // 2 * 2)))] * clips
        saved = torch.load(tmp_path / "y.pt")
        assert error(saved, frames_of(decoder, latents.to(place))) < 2e-3
        assert saved.untyped_storage().nbytes() == saved.nbytes

    check()


def test_an_encoder_that_fails_is_noticed(tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    with pytest.raises(OSError, match="ffmpeg ended with status"):
        write_mp4([torch.zeros(1, 4, 4, 3, dtype=torch.uint8)], tmp_path / "none" / "a.mp4", 24)


Z = torch.arange(-60, 60).view(1, 3, 8, 1, 5).clamp(-8, 8) / 2


@pytest.mark.parametrize(
    ("saved", "flags"),
    [
        (Z[0].to(torch.float8_e4m3fn), {}),
        (Z.bfloat16().transpose(1, 2), {}),
        (Z[0].double().transpose(0, 1), {}),
        (torch.nn.Parameter(Z), {}),
        (np.asfortranarray(Z.numpy().astype(">f2")), {}),
        ({"z": Z / 4, "latents": -Z, "fps": 60}, {"key": "z", "scale": 4}),
        (Z[0].permute(0, 2, 3, 1), {"layout": "thwc"}),
    ],
)
def test_latents_as_people_save_them(saved, flags, tmp_path):
    is_array = isinstance(saved, np.ndarray)
    path = tmp_path / ("z.npy" if is_array else "z.pt")
    np.save(path, saved) if is_array else torch.save(saved, path)
    assert torch.equal(LatentFormat(**flags).read(path, DECODER), Z)


@pytest.mark.parametrize(
    ("shape", "decoder", "layouts"),
    [
        ((1, 8, 8, 2, 2), DECODER, "BTCHW or BCTHW"),
        ((8, 8, 2, 2), DECODER, "TCHW or CTHW"),
        ((3, 4, 2, 2), Taehv(Variant(4, 1), width=8), "TCHW or BCHW"),
    ],
)
def test_an_ambiguous_layout_names_the_flag(shape, decoder, layouts, tmp_path):
    torch.save(torch.randn(shape), path := tmp_path / "z.pt")
    with pytest.raises(InputError, match=f"could be {layouts}; say which with --layout"):
        LatentFormat().read(path, decoder)
    one, other = (LatentFormat(layout=name).read(path, decoder) for name in layouts.split(" or "))
    assert not torch.equal(one, other)


@given(st.lists(st.integers(0, 1000)), st.integers(1, 9))
def test_shares_are_even(sizes, count):
    shares = share(dict(enumerate(sizes)), count)
    assert sorted(item for own in shares for item in own) == list(range(len(sizes)))
    loads = [sum(sizes[item] for item in own) for own in shares]
    assert max(loads) - min(loads) <= max(sizes, default=0)


def on_loopback():
    if sys.platform != "linux":
        pytest.skip("names Linux's loopback interface")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    return os.environ | address | {"OMP_NUM_THREADS": "1"}


def torchrun(*arguments):
    variables = on_loopback()
    launch = [
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        variables["MASTER_PORT"],
    ]
    return run_python(
        "-m", "torch.distributed.run", *launch, *arguments, env=variables, timeout=300
    )


def test_ranks_share_one_build_and_a_bad_file_stops_none(clips, tmp_path):
    require("onnxruntime")
    shutil.rmtree(tmp_path / "z/b c")
    shutil.copy(tmp_path / "z/a.pt", tmp_path / "z/b.pt")
    (tmp_path / "z/c.pt").write_bytes(b"cut")
    paths = [tmp_path / "z", "--out", tmp_path / "y", "--format", "pt"]
    done = torchrun("-m", "vae_accel", "decode", *paths, *MODEL, "--backend", "onnxruntime")
    assert (done.returncode, done.stdout.count("Decoded 2 file(s)")) == (1, 1), done.stderr
    assert done.stderr.count("Building onnxruntime") == done.stderr.count("error: 'c.pt'") == 1
    for name in "ab":
        assert error(torch.load(tmp_path / f"y/{name}.pt"), frames_of(DECODER, clips["a"])) < 2e-5


def test_a_killed_rank_leaves_only_whole_files(run, tmp_path):
    (tmp_path / "z").mkdir()
    latents, out, variables = torch.randn(1, 30, 8, 4, 4), tmp_path / "y", on_loopback()
    for i in range(24):
        torch.save(latents, tmp_path / f"z/{i:02}.pt")
    command = [sys.executable, "-m", "vae_accel", "decode", tmp_path / "z", "--out", out]
    command += ["--format", "pt", *MODEL, "--backend", "eager"]
    survivor, victim = (
        subprocess.Popen(
            command,
            env=variables | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"},
            stderr=subprocess.PIPE,
            text=True,
            cwd=TESTS.parent,
        )
        for rank in "01"
    )
    try:
        while not any(out.glob("?[13579].pt")) and victim.poll() is None:
            time.sleep(0.005)
        victim.send_signal(signal.SIGKILL)
        said = survivor.communicate(timeout=120)[1]
    finally:
        survivor.kill(), victim.kill(), victim.communicate()
    assert (survivor.returncode, "another rank has gone" in said) == (1, True), said
    assert 12 < (count := len(outputs(out))) < 24
    assert f"{count} were there already, and 0 failed" in run()
    expected = frames_of(DECODER, latents)
    assert [error(torch.load(out / name), expected) < 1e-5 for name in outputs(out)] == [True] * 24
    assert not list(out.rglob("*.partial"))


def test_one_call_over_a_process_group():
    done = torchrun(TESTS / "two_ranks.py")
    assert (done.returncode, done.stdout.count("right")) == (0, 2), done.stderr
