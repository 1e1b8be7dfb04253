"""`vae-accel doctor`."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch
from tabulate import tabulate

from vae_accel.backends import get_backend
from vae_accel.runtime.inputs import pick_device
from vae_accel.settings import BACKENDS, Settings

_PACKAGES = """
    vae-accel torch triton onnx onnxscript onnxruntime onnxruntime-gpu tensorrt tensorrt-rtx
    diffusers
"""


def diagnose() -> str:
    device, settings = pick_device(), Settings.resolve()
    found = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        found[package] = "not installed"
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    found["device"] = "cpu (PyTorch finds no CUDA GPU)"
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        found["device"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda}"
    found["cache"] = str(settings.cache_dir)
    states = [(name, get_backend(name).why_unavailable(device)) for name in BACKENDS]
    rows = [(name, f"unavailable: {why}" if why else "available") for name, why in states]
    installed = tabulate(found.items(), tablefmt="plain", disable_numparse=True)
    return f"{installed}\n\n{tabulate(rows, ('back end', 'state'))}"
