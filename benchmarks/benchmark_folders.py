"""Time a folder's decoding beside its two halves."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from comparisons import timed
from contender import load_model, seeded_latents
from records import machine, save
from tabulate import tabulate

from vae_accel.cli.dataset import THREADS, decode_directory
from vae_accel.cli.latents import LatentFormat
from vae_accel.cli.ranks import Ranks
from vae_accel.cli.renderer import FORMATS, Recipe, Renderer
from vae_accel.cli.writers import write_mp4, write_pngs
from vae_accel.files import staged
from vae_accel.runtime.inputs import pick_device


def folder(spec: str, kind: str, files: int, length: int) -> tuple[str, float, float, float]:
    """The job, and the milliseconds of all of it, of decoding alone and of writing alone."""
    decoder, shape = load_model(spec)
    latents = seeded_latents(1, length, shape).cpu()
    recipe = Recipe(LatentFormat(layout="BTCHW", space="vae"), 60, 8, None, None, None)
    renderer = Renderer(decoder, kind, recipe)
    renderer.build(latents)
    renderer.build = lambda _: None  # a long job's one build does not count
    frames, on_device = renderer.decode(latents)[0].cpu(), latents.to(pick_device())

    def write_all(threads: int) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(partial(write, kind, frames, out), range(files)))

    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        source, out = Path(scratch, "in"), Path(scratch, "out")
        source.mkdir()
        for i in range(files):
            torch.save(latents, source / f"{i}.pt")
        whole, decoding, *writing = timed(
            lambda: decode_directory(source, out, lambda: renderer, False, Ranks()),
            lambda: [renderer.decode(on_device).numel() for _ in range(files)],
            *(partial(write_all, threads) for threads in (8, THREADS)),
            rounds=3,
            fills=out,
        )
    return f"{spec}, {files} files of {length} frames to {kind}", whole, decoding, min(writing)


def write(kind: str, frames: torch.Tensor, out: Path, i: int) -> None:
    """Through to the disk, as the command does."""
    with staged(out / f"{i}.{kind}") as path:
        if kind == "mp4":
            write_mp4(frames.split(8), path, 60)
        elif kind == "png":
            path.mkdir()
            write_pngs(frames.split(8), path, "")
        else:
            torch.save(frames, path)


def main(
    model: Annotated[str | None, typer.Option(help="NAME[:HxW].")] = None,
    out: Path = Path("folders.json"),
) -> None:
    usual, files, length = (
        ("cod_yt_v2_dec_dist", 48, 32) if pick_device().type == "cuda" else ("tiny:6x7", 8, 16)
    )
    jobs = [(kind, files, length) for kind in FORMATS]
    jobs += [("pt", 4 * files, length), ("pt", files, 6 * length + 1)]
    rows = []
    with torch.no_grad():
        for job in jobs:
            rows.append(folder(model or usual, *job))
            save({"machine": machine(), "folders": rows}, out)
    print(tabulate(rows, ("what", "ms", "decoding alone", "writing alone"), floatfmt=".0f"))


if __name__ == "__main__":
    typer.run(main)
