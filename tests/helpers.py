import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from vae_accel import get_decoder_only
from vae_accel.backends import get_backend
from vae_accel.graph.capture import capture
from vae_accel.graph.constants import fold_constants
from vae_accel.models.step import Step
from vae_accel.torch_state import without_tf32

TESTS = Path(__file__).parent
GOLDEN = TESTS / "golden"
GOLDENS = sorted(path.parent.name for path in GOLDEN.glob("*/config.yml"))
TOLERANCE = {"fp32": 2e-5, "fp16": 5e-3, "bf16": 3e-2}
CPU = torch.device("cpu")


def load_golden(name):
    """The decoder, and its latents and frames as one clip."""
    folder = GOLDEN / name
    decoder = get_decoder_only(None, folder / "config.yml", folder / "decoder.safetensors")
    recorded = load_file(folder / "io.safetensors")
    return decoder, recorded["latent"][None], recorded["frames"][None]


def error(found, expected):
    assert found.shape == expected.shape
    found, expected = found.double().cpu(), expected.double().cpu()
    return ((found - expected).norm() / expected.norm()).item()


def frames_of(decoder, latents):
    with torch.no_grad(), without_tf32():
        return decoder(latents.flatten(0, 1)).unflatten(0, latents.shape[:2])


def small_decoder():
    layers = [nn.Conv2d(4, 8, 3, padding=1), nn.LeakyReLU(), nn.Upsample(scale_factor=2)]
    return nn.Sequential(*layers, nn.Conv2d(8, 3, 3, padding=1)).eval()


def wide_decoder():
    layers = [nn.Conv2d(4, 32, 3, padding=1), nn.SiLU(), nn.Conv2d(32, 64, 3, padding=1), nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv2d(64, 32, 1), nn.Conv2d(32, 3, 3, padding=1)).eval()


class Function(nn.Module):
    """`function(self, *inputs)` as a module with the given parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def program_of(module, shape, dtype=torch.float64, batch=2, device=CPU):
    program = capture(Step(module, (shape,)), batch, dtype, device)
    fold_constants(program)
    return program


def require(backend, device=CPU):
    if reason := get_backend(backend).why_unavailable(torch.device(device)):
        pytest.skip(reason)


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=TESTS.parent, **options)


def warnings_in(caplog):
    return [r.message for r in caplog.records if r.levelname == "WARNING" and "vae_accel" in r.name]
