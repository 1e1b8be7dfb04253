"""Damaged, hostile and oversized input either works or gives our error, quickly."""

import io
import json
import shutil
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
from helpers import GOLDEN, TESTS, run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save

from vae_accel import InputError, get_decoder_only
from vae_accel.cli.latents import LatentFormat
from vae_accel.onnx.bundle import open_bundle

CASE = GOLDEN / "v1_square_middle"
DECODER = get_decoder_only(None, CASE / "config.yml", CASE / "decoder.safetensors")
LATENTS = torch.linspace(-1, 1, 2 * 8 * 3 * 3).view(2, 8, 3, 3)
# Each edit overwrites a few bytes, near the start or the end, where the headers are.
EDITS = st.lists(st.tuples(st.integers(-1500, 1500), st.binary(max_size=4)), min_size=1, max_size=3)


def damaged(data, edits):
    data = bytearray(data)
    for place, new in edits:
        place %= len(data)
        data[place : place + max(1, len(new))] = new
    return bytes(data)


def saved(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


FORMATS = {
    ".pt": lambda tensors: saved(lambda file: torch.save(tensors, file)),
    ".pth": lambda t: saved(lambda f: torch.save(t, f, _use_new_zipfile_serialization=False)),
    ".safetensors": save,
    ".latent": lambda tensors: save({"latent_tensor": tensors["latents"]}),
    ".npy": lambda tensors: saved(lambda file: np.save(file, tensors["latents"].numpy())),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", FORMATS)
@settings(max_examples=150)
@given(edits=EDITS)
def test_fuzzed_latents(suffix, edits, tmp_path):
    (path := tmp_path / f"z{suffix}").write_bytes(
        damaged(FORMATS[suffix]({"latents": LATENTS}), edits)
    )
    try:
        latents = LatentFormat().read(path, DECODER)
    except InputError as error:
        assert path.name in str(error)
    else:
        assert (latents.ndim, latents.shape[2], latents.is_floating_point()) == (5, 8, True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".pt", ".pth", ".safetensors"])
@settings(max_examples=40)
@given(edits=EDITS)
def test_fuzzed_checkpoints(suffix, edits, tmp_path):
    data = FORMATS[suffix](load_file(CASE / "decoder.safetensors"))
    (path := tmp_path / f"w{suffix}").write_bytes(damaged(data, edits))
    try:
        decoder = get_decoder_only(None, CASE / "config.yml", path)
    except InputError as error:
        assert path.name in str(error)
    else:
        assert decoder(LATENTS).shape[:2] == (2, 3)


@settings(max_examples=150)
@given(edits=EDITS)
def test_fuzzed_manifests(edits, tmp_path):
    original = TESTS / "bundles" / "format_1"
    bundle = shutil.copytree(original, tmp_path / "b", dirs_exist_ok=True)
    (bundle / "manifest.json").write_bytes(
        damaged((original / "manifest.json").read_bytes(), edits)
    )
    files = json.loads((original / "manifest.json").read_text())["files"]
    with suppress(InputError):
        assert open_bundle(bundle)[1] == {name: file["xxh3_128"] for name, file in files.items()}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["z.pt", "z.npy"])
def test_latents_never_run_code(name, tmp_path):
    trap, path = Trap(tmp_path / "ran"), tmp_path / name
    torch.save(trap, path) if name == "z.pt" else np.save(path, np.array([trap]))
    with pytest.raises(InputError, match="cannot read"):
        LatentFormat().read(path, DECODER)
    assert not trap.path.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with setrlimit")
def test_huge_input_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    done = run_python(TESTS / "oversized.py", tmp_path)
    assert (done.returncode, done.stdout.split()) == (0, ["refused"] * 12), done.stderr
