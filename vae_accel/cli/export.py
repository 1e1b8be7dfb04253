"""`vae-accel export` and `vae-accel check`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from vae_accel.cli.latents import LatentFormat
from vae_accel.errors import InputError
from vae_accel.runtime.export import export_bundle, export_onnx
from vae_accel.runtime.loaded import load_engine


def run_export(
    load: Callable[[], nn.Module],
    out: Path | None,
    onnx: Path | None,
    calibration: Path | None,
    latents: LatentFormat,
    engine: bool,
    **options: Any,
) -> None:
    if (out is None) == (onnx is None):
        raise InputError("expected either --out for a bundle, or --onnx for the graph alone")
    decoder = load()
    example = None if calibration is None else latents.read(calibration, decoder)
    if out is not None:
        report = export_bundle(decoder, out, example=example, engine=engine, **options)
    elif onnx is not None:
        report = export_onnx(decoder, onnx, example=example, **options)
    print(f"{report}\n\nWrote {out or onnx}")


def run_check(folder: Path, **options: Any) -> None:
    if not folder.is_dir():
        raise InputError(f"expected a bundle's folder at {folder}, found none")
    decode = load_engine(folder, **options)
    print(f"{decode.report}\n\nProfiles: {', '.join(map(str, decode.profiles))}")
    print(f"{folder} is whole, and reproduces its samples")
