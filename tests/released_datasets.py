"""The models and options of the dataset directories in `datasets/`.

Run as a script, this writes `datasets/<version>` with the `vae_accel` that is on the path.
A release's directory is never written again.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import torch
from helpers import GOLDEN, TESTS

DATASETS = TESTS / "datasets"
_OWL = GOLDEN / "v1_square_middle"
_OWL_OPTIONS = ["--config", _OWL / "config.yml", "--checkpoint", _OWL / "decoder.safetensors"]
# By name: the model, the format, the shape of the latents and further options.
CASES = {
    "owl_pt": ("owl", "pt", (1, 1, 8, 1, 2), []),
    "owl_png": ("owl", "png", (1, 2, 8, 1, 2), ["--scale", "0.5", "--precision", "fp32"]),
    "owl_mp4": ("owl", "mp4", (2, 1, 8, 1, 2), ["--fps", "24", "--key", "z", "--layout", "btchw"]),
    "kl": ("kl", "pt", (1, 1, 4, 2, 2), []),
    "kl_scaled": ("kl", "mp4", (1, 1, 4, 2, 2), ["--scale", "5.49"]),
    **{
        name: (name, "png", (1, 1, 4, 2, 2), [])
        for name in ("dc", "tiny", "wan", "qwen", "hunyuan", "cogvideox", "ltx", "svd")
    },
}


def fill_weights(module):
    """Set values that depend on no random number generator, and need no storage."""
    for index, tensor in enumerate(module.state_dict().values()):
        values = (torch.arange(tensor.numel()) * 7 + index) % 23 - 11
        tensor.copy_(values.view(tensor.shape) / 128)
    return module


def make_vae(name, **config_overrides):
    import diffusers

    config = json.loads((DATASETS / "configs" / f"{name}.json").read_text()) | config_overrides
    return getattr(diffusers, config["_class_name"]).from_config(config).eval()


def make_arguments(case, release_directory, model_directory):
    """Return the arguments of `vae-accel` for a case, and save its model if it is a VAE."""
    model, output_format, _, options = CASES[case]
    model_options = _OWL_OPTIONS
    if model != "owl":
        fill_weights(make_vae(model)).save_pretrained(model_directory)
        model_options = ["--model", model_directory]
    paths = [release_directory / case / "latents", "--out", release_directory / case / "frames"]
    runtime_options = ["--device", "cpu", "--backend", "eager"]
    return ["decode", *paths, "--format", output_format, *model_options, *runtime_options, *options]


def write_release(release_directory, extra_options):
    from vae_accel.cli.main import main

    release_directory.mkdir()
    torch.manual_seed(0)
    for case, (_, _, shape, _) in CASES.items():
        (input_directory := release_directory / case / "latents").mkdir(parents=True)
        torch.save({"z": torch.randn(shape)}, input_directory / "a.pt")
        arguments = make_arguments(case, release_directory, release_directory / "model")
        sys.argv = ["vae-accel", *map(str, arguments), *extra_options]
        with suppress(SystemExit):
            main()
    shutil.rmtree(release_directory / "model")


if __name__ == "__main__":
    write_release(DATASETS / Path(sys.argv[1]), sys.argv[2:])
