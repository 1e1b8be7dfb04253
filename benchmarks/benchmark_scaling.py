"""Measure what a frame of a folder job costs the host, from which scaling is worked out."""

import resource
import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import skimage.data
import torch
import typer
from benchmark_folders import write
from records import machine, save
from torch import Tensor

from vae_accel.cli.renderer import FORMATS
from vae_accel.files import checksum

FRAMES, HEIGHT, WIDTH = 96, 360, 640


def pan() -> Tensor:
    """Over a photograph, since a seeded decoder's frames are noise, which compresses badly."""
    photo = torch.from_numpy(skimage.data.stereo_motorcycle()[0])
    return torch.stack([photo[i : i + HEIGHT, i : i + WIDTH] for i in range(FRAMES)])


def core_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def cost(kind: str, frames: Tensor) -> tuple[float, float]:
    """A frame's core milliseconds and bytes."""
    with tempfile.TemporaryDirectory() as name:
        start = core_seconds()
        write(kind, frames, Path(name), 0)
        files = [*filter(Path.is_file, Path(name).rglob("*"))]
        for file in files:
            checksum(file)
        seconds = core_seconds() - start
        return 1e3 * seconds / FRAMES, sum(file.stat().st_size for file in files) / FRAMES


def main(
    gpu: Annotated[str, typer.Option(help="What decodes, and on which GPU.")],
    ms_a_frame: Annotated[float, typer.Option(help="Its time, from benchmark_decoder.py.")],
    out: Path = Path("scaling.json"),
) -> None:
    pictures, formats = pan(), {}
    for kind in FORMATS:
        frames = pictures.permute(0, 3, 1, 2).contiguous().bfloat16() if kind == "pt" else pictures
        times, sizes = zip(*(cost(kind, frames) for _ in range(5)), strict=True)
        formats[kind] = {"core_ms": statistics.median(times), "bytes": sizes[0]}
    scaling = {"gpu": gpu, "ms_a_frame": ms_a_frame, "formats": formats}
    save({"machine": machine(), "scaling": scaling}, out)
    print(scaling)


if __name__ == "__main__":
    typer.run(main)
