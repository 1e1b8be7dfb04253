"""`--latent-space`, and ComfyUI's `.latent` files."""

import pytest
import torch
from helpers import error, warnings_in
from released_datasets import make_vae
from safetensors.torch import save_file

from vae_accel import InputError
from vae_accel.cli.latents import LatentFormat

pytest.importorskip("diffusers")

MEAN, STD = [0.1, -0.2, 0.3, 0.0], [2.0, 1.5, 3.0, 1.0]
STATISTICS = {"latents_mean": MEAN, "latents_std": STD}
CHANNEL_MEAN, CHANNEL_STD = (torch.tensor(values).view(4, 1, 1) for values in (MEAN, STD))
HALF = {"scaling_factor": 0.5}
EAGER = ["--device", "cpu", "--backend", "eager"]


def make_model(name, **config):
    vae = make_vae(name, **config)
    if name == "ltx":
        vae.latents_mean.copy_(torch.tensor(MEAN))
        vae.latents_std.copy_(torch.tensor(STD))
    return vae


def save_comfyui_file(latents, path, is_versioned=True):
    version = {"latent_format_version_0": torch.empty(0)} if is_versioned else {}
    save_file({"latent_tensor": latents.contiguous(), **version}, path)
    return path


@pytest.fixture
def saved_vae(tmp_path):
    """A VAE with a scaling factor of 0.5, and the flags that load it."""
    (vae := make_model("kl", **HALF)).save_pretrained(tmp_path / "vae")
    (tmp_path / "latents").mkdir()
    return vae.requires_grad_(False), ["--model", tmp_path / "vae", *EAGER]


@pytest.mark.parametrize(
    ("name", "config", "denormalize"),
    [
        ("kl", {}, lambda z: z / 0.18215),
        ("kl", HALF | {"shift_factor": 0.25}, lambda z: z * 2 + 0.25),
        ("kl", {"scaling_factor": 1.0, "shift_factor": 0.25}, lambda z: z + 0.25),
        ("kl", HALF | STATISTICS, lambda z: z * CHANNEL_STD * 2 + CHANNEL_MEAN),
        (
            "kl",
            {"latent_channels": 2, "latents_mean": MEAN[:2], "latents_std": STD[:2]},
            lambda z: z * CHANNEL_STD[:2] + CHANNEL_MEAN[:2],
        ),
        ("dc", HALF, lambda z: z * 2),
        ("tiny", HALF | {"shift_factor": 0.25}, lambda z: z * 2 + 0.25),
        ("wan", STATISTICS, lambda z: z * CHANNEL_STD + CHANNEL_MEAN),
        ("qwen", STATISTICS, lambda z: z * CHANNEL_STD + CHANNEL_MEAN),
        ("hunyuan", HALF, lambda z: z * 2),
        ("cogvideox", HALF | STATISTICS | {"invert_scale_latents": True}, lambda z: z * 2),
        ("ltx", HALF, lambda z: z * CHANNEL_STD * 2 + CHANNEL_MEAN),
        ("svd", HALF, lambda z: z * 2),
    ],
)
def test_each_family_is_denormalized_as_in_its_pipeline(name, config, denormalize, tmp_path):
    vae, path = make_model(name, **config), tmp_path / "z.pt"
    latents = torch.randn(1, 3, config.get("latent_channels", 4), 5, 6)
    torch.save(latents.transpose(1, 2), path)
    torch.testing.assert_close(LatentFormat(space="pipeline").read(path, vae), denormalize(latents))
    scaled = LatentFormat(scale=3, space="pipeline").read(path, vae)
    torch.testing.assert_close(scaled, denormalize(3 * latents))
    assert torch.equal(LatentFormat(space="vae").read(path, vae), latents)
    assert torch.equal(LatentFormat(scale=1).read(path, vae), latents)
    with pytest.raises(InputError, match="pass --latent-space pipeline"):
        LatentFormat().read(path, vae)


def test_invalid_space_and_statistics_are_errors(tmp_path):
    with pytest.raises(InputError, match="--latent-space must be one of pipeline, vae"):
        LatentFormat(space="raw")
    torch.save(torch.ones(4, 2, 2), path := tmp_path / "z.pt")
    with pytest.raises(InputError, match="expected 4 values in the VAE's latents_std"):
        LatentFormat(space="pipeline").read(path, make_model("wan", latents_std=STD[:3]))


@pytest.mark.parametrize(
    ("name", "shape", "is_versioned", "convert"),
    [
        ("kl", (4, 4, 2, 3), True, lambda z: z[None]),
        ("kl", (1, 4, 2, 3), False, lambda z: z[None] / 0.18215),
        ("tiny", (1, 4, 2, 3), False, lambda z: z[None]),
        ("svd", (3, 4, 2, 3), True, lambda z: z[None]),
        ("qwen", (3, 4, 2, 3), True, lambda z: z[:, None]),
        ("wan", (1, 4, 4, 2, 3), True, lambda z: z.transpose(1, 2)),
        ("ltx", (1, 4, 4, 2, 3), True, lambda z: z.transpose(1, 2) * CHANNEL_STD + CHANNEL_MEAN),
    ],
)
def test_comfyui_file_needs_no_flag(name, shape, is_versioned, convert, tmp_path, caplog):
    path = save_comfyui_file(latents := torch.randn(shape), tmp_path / "z.LATENT", is_versioned)
    torch.testing.assert_close(LatentFormat().read(path, make_model(name)), convert(latents))
    assert not warnings_in(caplog)


def test_comfyui_file_with_flags(tmp_path, caplog):
    vae, latents = make_model("kl"), torch.randn(1, 4, 2, 3)
    renamed = save_comfyui_file(latents, tmp_path / "z.safetensors")
    assert torch.equal(LatentFormat(space="pipeline").read(renamed, vae)[0], latents)
    unversioned = save_comfyui_file(latents, tmp_path / "z.latent", is_versioned=False)
    assert torch.equal(LatentFormat(scale=2).read(unversioned, vae)[0], 2 * latents)
    with pytest.raises(InputError, match="scaling factor as --scale"):
        LatentFormat().read(renamed, make_model("tiny"))
    LatentFormat(key="latent_tensor").read(renamed, make_model("tiny"))
    ignored_flag, tiny_decoder = warnings_in(caplog)
    assert "--latent-space is ignored" in ignored_flag
    assert "as --scale" in tiny_decoder


@pytest.mark.parametrize("is_directory", [False, True])
def test_missing_flag_fails_before_any_output(is_directory, saved_vae, command, tmp_path):
    torch.save(torch.randn(1, 4, 2, 3), path := tmp_path / "latents/b.pt")
    save_comfyui_file(torch.randn(1, 4, 2, 3), tmp_path / "latents/a.latent")
    paths = [path.parent if is_directory else path, "--out", tmp_path / "new/frames"]
    message = command("decode", *paths, "--format", "png", *saved_vae[1])
    assert message.startswith("error: the model normalizes its latents: pass --latent-space")
    assert not (tmp_path / "new").exists()


def test_directory_with_both_spaces(saved_vae, command, tmp_path, capsys):
    (vae, flags), latents = saved_vae, torch.randn(1, 4, 2, 3)
    arguments = ["decode", tmp_path / "latents", "--out", tmp_path / "frames", "--format", "pt"]
    save_comfyui_file(latents * 2, tmp_path / "latents/a.latent")
    (corrupt_file := tmp_path / "latents/corrupt.latent").write_text("truncated")
    assert command(*arguments, *flags) == 1
    assert "error: 'corrupt.latent': cannot read" in capsys.readouterr().err
    corrupt_file.unlink()
    torch.save(latents, tmp_path / "latents/b.pt")
    stdout = command(*arguments, *flags, "--latent-space", "pipeline")
    assert "1 frame(s). 1 were there already, and 0 failed" in stdout
    expected = vae.decode(latents * 2).sample[None]
    assert all(error(torch.load(tmp_path / f"frames/{name}.pt"), expected) < 1e-5 for name in "ab")
    assert command(*arguments, *flags, "--latent-space", "vae") == 1
    assert "1 were there already, and 1 failed" in capsys.readouterr().out


def test_export_calibrates_in_the_vae_space(saved_vae, command, tmp_path, monkeypatch):
    examples = []
    monkeypatch.setattr(
        "vae_accel.cli.export.export_bundle", lambda *_, example, **__: examples.append(example)
    )
    torch.save(latents := torch.randn(1, 1, 4, 2, 3), path := tmp_path / "z.pt")
    arguments = ["export", "--out", tmp_path / "bundle", "--calibration", path, *saved_vae[1][:4]]
    assert "pass --latent-space" in command(*arguments)
    command(*arguments, "--latent-space", "pipeline")
    torch.testing.assert_close(examples, [latents * 2])
