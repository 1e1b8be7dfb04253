"""Writing pieces of `[T,H,W,C]` bytes as pictures or video, without any channel past RGB."""

import os
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor


def _rgb(frames: Tensor) -> Tensor:
    colour = frames[..., :3] if frames.shape[-1] >= 3 else frames[..., [0, 0, 0]]
    return colour.contiguous().cpu()


def write_png(frame: Tensor, path: Path) -> None:
    Image.fromarray(_rgb(frame).numpy()).save(path, "PNG", compress_level=1)


def write_pngs(pieces: Iterable[Tensor], folder: Path, prefix: str) -> int:
    """Returns the number of frames, as `write_mp4` does."""
    paths, written = (folder / f"{prefix}{i:06}.png" for i in count()), 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for piece in pieces:
            written += len([*pool.map(write_png, piece, paths)])
    return written


def _pad_to_even_size(frames: Tensor) -> Tensor:
    """Repeat the last row and column, since hardware decoders need 4:2:0 and so even sizes."""
    for axis in (1, 2):
        if frames.shape[axis] % 2:
            frames = torch.cat([frames, frames.narrow(axis, -1, 1)], axis)
    return frames


def write_mp4(pieces: Iterable[Tensor], path: Path, fps: float) -> int:
    """Through our own pipe, since imageio's writer does not say when ffmpeg fails at the end."""
    import imageio_ffmpeg

    pieces, written = iter(pieces), 0
    first = next(pieces)
    height, width = _pad_to_even_size(first[:0]).shape[1:3]
    # The encoder takes its colour tags from the frames, so a filter sets them.
    colour_tags = "setparams=range=tv:colorspace=bt709:color_primaries=bt709:color_trc=bt709"
    options = f"""
        -v error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -
        -vf scale=out_color_matrix=bt709,{colour_tags} -pix_fmt yuv420p
        -c:v libx264 -preset veryfast -crf 15 -f mp4
    """
    command = [imageio_ffmpeg.get_ffmpeg_exe(), *options.split(), f"file:{path}"]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with (
            suppress(BrokenPipeError),
            subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log) as encoder,
        ):
            assert encoder.stdin is not None
            for piece in chain([first], pieces):
                encoder.stdin.write(_pad_to_even_size(_rgb(piece)).numpy().data)
                written += len(piece)
        if encoder.returncode:
            log.seek(0)
            raise OSError(f"ffmpeg ended with status {encoder.returncode}: {log.read()}")
    return written
