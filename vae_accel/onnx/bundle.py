"""A bundle's manifest: what the folder holds, and how to know that it is whole and right."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any

import onnx_ir as ir

from vae_accel.errors import InputError, summarize
from vae_accel.files import checksum
from vae_accel.settings import DTYPES
from vae_accel.shapes import Profile
from vae_accel.verify import Limits

FORMAT = 1
MANIFEST, SAMPLES = "manifest.json", "samples.safetensors"
GRAPH, ENGINE = "decoder.onnx", "decoder.engine"
MAX_MANIFEST_BYTES = 1 << 20

_PLAIN_NAME = re.compile(r"\w[\w.-]{0,100}", re.ASCII)
_FRAME_DTYPES = ("float16", "bfloat16", "float32", "float64")
_NUMBER = (int, float)
_CALIBRATION_KEYS = ("strength", "peak")


@dataclass(frozen=True)
class Manifest:
    precision: str
    frames_dtype: str
    profiles: list[Profile]
    limits: list[Limits]
    """For sample `i`, whose tensors are `latent.i` and `frames.i`."""
    calibrated: tuple[float, float] | None
    """The largest root mean square and magnitude of the latents of a quantized graph."""
    rewrites: dict[str, int]
    notes: list[str]
    libraries: dict[str, str]

    def write(self, folder: Path) -> None:
        """Last, since it has the checksum of every other file."""
        files = {
            path.name: {"bytes": path.stat().st_size, "xxh3_128": checksum(path)}
            for path in sorted(folder.iterdir())
            if path.name != MANIFEST
        }
        fields = self._serialize_fields() | {"files": files}
        (folder / MANIFEST).write_text(json.dumps(fields, indent=1) + "\n")

    def _serialize_fields(self) -> dict[str, Any]:
        """The keys are the stored format, and do not follow the names of our fields."""
        calibration = None
        if self.calibrated is not None:
            calibration = dict(zip(_CALIBRATION_KEYS, self.calibrated, strict=True))
        return {
            "format": FORMAT,
            "precision": self.precision,
            "frames_dtype": self.frames_dtype,
            "profiles": [*map(str, self.profiles)],
            "limits": [
                {"frame": each.frame, "patch": each.patch, "in_decibels": each.in_decibels}
                for each in self.limits
            ],
            "calibrated": calibration,
            "rewrites": self.rewrites,
            "notes": self.notes,
            "libraries": self.libraries,
        }


def open_bundle(folder: Path) -> tuple[Manifest, dict[str, str]]:
    """The manifest and each file's checksum, once every file has been found whole."""
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{path} is missing, so {folder} is not a bundle")
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise InputError(f"it is larger than {MAX_MANIFEST_BYTES} bytes")
        manifest, files = _parse(json.loads(path.read_bytes()))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {summarize(error)}") from error
    for name, (size, digest) in files.items():
        _check_file(folder / name, size, digest)
    if outside := _weight_files(folder / GRAPH) - set(files):
        raise InputError(f"{folder / GRAPH} needs {min(outside)!r}, which is not in the manifest")
    return manifest, {name: digest for name, (_, digest) in files.items()}


def _parse(saved: Any) -> tuple[Manifest, dict[str, tuple[int, str]]]:
    if (found := _field(saved, "format", int)) != FORMAT:
        raise InputError(
            f"it has format {found}, and this release reads format {FORMAT}"
            + "; upgrade vae-accel" * (found > FORMAT)
        )
    calibrated = _field(saved, "calibrated", dict, NoneType)
    if calibrated is not None:
        calibrated = tuple(_field(calibrated, key, *_NUMBER) for key in _CALIBRATION_KEYS)
    manifest = Manifest(
        precision=_one_of(saved, "precision", tuple(DTYPES)),
        frames_dtype=_one_of(saved, "frames_dtype", _FRAME_DTYPES),
        profiles=[Profile.parse(text, 1) for text in _field(saved, "profiles", list)],
        limits=[
            Limits(
                _field(limits, "frame", *_NUMBER),
                _field(limits, "patch", *_NUMBER),
                _field(limits, "in_decibels", bool),
            )
            for limits in _field(saved, "limits", list)
        ],
        calibrated=calibrated,
        rewrites={
            name: _field(saved["rewrites"], name, int) for name in _field(saved, "rewrites", dict)
        },
        notes=[*map(str, _field(saved, "notes", list))],
        libraries=_field(saved, "libraries", dict),
    )
    files = {
        name: (_field(entry, "bytes", int), _field(entry, "xxh3_128", str))
        for name, entry in _field(saved, "files", dict).items()
    }
    for name in files:
        if not _PLAIN_NAME.fullmatch(name):
            raise InputError(f"expected plain names of files in its own folder, got {name!r}")
    if not (manifest.profiles and manifest.limits and {GRAPH, SAMPLES} <= set(files)):
        raise InputError(f"expected it to list a profile, a sample, {GRAPH} and {SAMPLES}")
    return manifest, files


def _field(saved: object, key: str, *kinds: type) -> Any:
    found = saved.get(key) if isinstance(saved, dict) else None
    if type(found) not in kinds:
        raise InputError(f"expected {key!r} to be of type {kinds[0].__name__}, got {found!r}")
    return found


def _one_of(saved: object, key: str, allowed: tuple[str, ...]) -> str:
    if (found := str(_field(saved, key, str))) not in allowed:
        raise InputError(f"expected {key!r} to be one of {', '.join(allowed)}, got {found!r}")
    return found


def _check_file(path: Path, size: int, digest: str) -> None:
    if not path.is_file():
        raise InputError(f"{path} is missing")
    if path.resolve().parent != path.parent.resolve():
        raise InputError(f"{path} is a link that leaves the bundle; copy the file in its place")
    if (found := path.stat().st_size) != size:
        cause = "truncated" if found < size else "damaged"
        raise InputError(f"{path} is {cause}: it has {found} bytes, expected {size}")
    if checksum(path) != digest:
        raise InputError(f"{path} is damaged: its checksum differs from the manifest's")


def _weight_files(graph: Path) -> set[str]:
    try:
        model = ir.load(graph)
    except Exception as error:
        raise InputError(f"cannot read {graph} as ONNX: {summarize(error)}") from error
    tensors = (value.const_value for part in model.graphs() for value in part.initializers.values())
    return {str(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
