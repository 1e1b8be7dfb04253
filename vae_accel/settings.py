"""Arguments, environment variables and defaults, in that order, read once for each factory call."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch

from vae_accel.errors import InputError

BACKENDS = ("triton", "tensorrt", "onnxruntime", "compile", "eager")
QUANTIZED = ("fp8", "int8")
# What a precision computes in wherever it is not quantized.
DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.float16,
    "int8": torch.float16,
}
WIDER = {"int8": "fp16", "fp8": "fp16", "fp16": "bf16"}
DEFAULT_MIN_PSNR = 38.0
MAX_SIDE = 16384

_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True) | dict.fromkeys(
    ("0", "false", "f", "no", "n", "off"), False
)

type PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Rewrites:
    landscape: bool = True
    sana: bool = True
    attention: bool = True


@dataclass(frozen=True)
class Settings:
    batch_size: int
    backend: str | None
    use_tensorrt: bool | None
    """True to insist on it, False to leave it out, None to let it compete."""
    precision: str | None
    tensorrt_precision: str | None
    min_psnr: float
    guard: bool
    engine_path: Path | None
    cache_dir: Path
    max_cache_bytes: int
    rewrites: Rewrites

    @property
    def quantizes(self) -> bool:
        return self.precision in QUANTIZED or self.tensorrt_precision in QUANTIZED

    @classmethod
    def resolve(
        cls,
        batch_size: int = 8,
        use_tensorrt: bool | None = None,
        *,
        backend: str | None = None,
        precision: str | None = None,
        min_psnr: float = DEFAULT_MIN_PSNR,
        guard: bool = True,
        cache_dir: PathLike | None = None,
    ) -> "Settings":
        check_batch_size(batch_size)
        if use_tensorrt not in (None, True, False):
            raise InputError(f"use_tensorrt must be True, False or None, got {use_tensorrt!r}")
        if not isinstance(min_psnr, int | float) or not math.isfinite(min_psnr):
            raise InputError(f"min_psnr must be a number of decibels, got {min_psnr!r}")
        backend = choice("backend", backend, BACKENDS)
        precision = choice("precision", precision, DTYPES)
        if use_tensorrt is not None and backend and use_tensorrt != (backend == "tensorrt"):
            raise InputError(f"backend={backend!r} contradicts use_tensorrt={use_tensorrt}")
        if not guard and precision in WIDER:
            raise InputError(f"guard=False needs bf16 or fp32, since {precision} can overflow")

        named = _choice_variable("VAE_ACCEL_BACKEND", BACKENDS)
        if use_tensorrt is None or use_tensorrt == (named == "tensorrt"):
            backend = backend or named
        engine_path = _path_variable("TENSORRT_ENGINE_PATH")
        if not _flag("TENSORRT_ENABLED") and use_tensorrt is None:
            use_tensorrt = False
        if engine_path is not None and use_tensorrt is None:
            use_tensorrt = True
        general = _choice_variable("VAE_ACCEL_PRECISION", DTYPES)
        for_tensorrt = _choice_variable("TENSORRT_PRECISION", DTYPES)
        return cls(
            batch_size=batch_size,
            backend=backend,
            use_tensorrt=use_tensorrt,
            precision=precision or general,
            tensorrt_precision=precision or for_tensorrt or general,
            min_psnr=min_psnr,
            guard=bool(guard),
            engine_path=engine_path,
            cache_dir=cache_directory(cache_dir),
            max_cache_bytes=_mebibytes("TENSORRT_MAX_CACHE_SIZE_MB"),
            rewrites=Rewrites(
                landscape=_flag("REPLACE_LANDSCAPE"),
                sana=_flag("REPLACE_SANA"),
                attention=_flag("SIMPLIFY_ATTENTION"),
            ),
        )


def check_batch_size(batch_size: object) -> None:
    if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
        raise InputError(f"batch_size must be a positive integer, got {batch_size!r}")


def check_size(name: str, size: object) -> None:
    match size:
        case None:
            return
        case [int(height), int(width)] if 0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE:
            return
    raise InputError(f"{name} must be a height and a width from 1 to {MAX_SIDE}, got {size!r}")


def cache_directory(given: PathLike | None = None) -> Path:
    folder = given or _variable("VAE_ACCEL_CACHE_DIR") or _variable("TENSORRT_CACHE_DIR")
    return Path(folder or Path(torch.hub.get_dir()) / "vae_accel").expanduser().absolute()


def choice(name: str, value: object, allowed: Collection[str]) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or value.lower() not in allowed:
        raise InputError(f"{name} must be one of {', '.join(allowed)}, got {value!r}")
    return value.lower()


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _choice_variable(name: str, allowed: Collection[str]) -> str | None:
    return choice(name, _variable(name), allowed)


def _flag(name: str) -> bool:
    return _BOOLEANS[_choice_variable(name, _BOOLEANS) or "true"]


def _path_variable(name: str) -> Path | None:
    value = _variable(name)
    return None if value is None else Path(value).expanduser().absolute()


def _mebibytes(name: str) -> int:
    value = _variable(name) or "0"
    if not value.isdecimal():
        raise InputError(f"{name} must be a whole number of MiB, or 0 for no limit, got {value!r}")
    return int(value) << 20
