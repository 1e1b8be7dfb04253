"""`vae-accel decode`, of one file or of a directory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import nn
from tqdm import tqdm

from vae_accel.cli.dataset import decode_directory
from vae_accel.cli.ranks import Ranks
from vae_accel.cli.renderer import FORMATS, Recipe, Renderer
from vae_accel.errors import InputError
from vae_accel.files import is_empty_directory, staged
from vae_accel.settings import choice

type Load = Callable[[str | None], nn.Module]


def run_decode(
    source: Path,
    out: Path,
    load: Load,
    device: str | None,
    kind: str | None,
    recipe: Recipe,
    overwrite: bool,
) -> None:
    kind, ranks = choice("--format", kind, FORMATS), Ranks()

    def renderer(kind: str) -> Renderer:
        return Renderer(load(ranks.device(device)), kind, recipe)

    if source.is_dir():
        if kind is None:
            raise InputError(
                f"expected --format {' or '.join(FORMATS)}, since {source} is a directory"
            )
        decode_directory(source, out, partial(renderer, kind), overwrite, ranks)
    elif not source.is_file():
        raise InputError(f"expected a file or a directory of latents at {source}, found none")
    elif ranks.rank == 0:
        output_format, is_directory = _get_output_format(out, kind)
        check_output = partial(_check_output, source, out, is_directory, overwrite)
        check_output()
        _decode_file(source, out, renderer(output_format), is_directory, check_output)


def _decode_file(
    source: Path,
    out: Path,
    renderer: Renderer,
    is_directory: bool,
    check_output: Callable[[], None],
) -> None:
    latents = renderer.read(source)
    latent_count, is_image = latents.shape[:2].numel(), renderer.kind == "png" and not is_directory
    if renderer.kind == "mp4" and len(latents) != 1:
        raise InputError(f"expected one clip for a video, got {list(latents.shape)}")
    if is_image and latent_count != 1:
        raise InputError(
            f"expected 1 latent for a .png file, got {latent_count}; pass a directory as --out"
        )
    with staged(out) as path:  # first, so that an unwritable --out fails before the build
        renderer.build(latents)
        with tqdm(total=latent_count, unit="latent") as progress:
            write = renderer.write_image if is_image else renderer.write
            frame_count = write(latents, path, progress.update)
        check_output()  # another process may have written there meanwhile
    print(f"{renderer.decode.report}\n\nWrote {frame_count} frame(s) to {out}")


def _get_output_format(out: Path, requested_format: str | None) -> tuple[str, bool]:
    """Return the format, and whether `out` is a directory of PNG files."""
    suffix = out.suffix.lower().removeprefix(".")
    if out.is_dir() and suffix not in ("mp4", "pt"):
        suffix = ""
    if suffix in FORMATS and requested_format in (None, suffix):
        return suffix, False
    if suffix not in FORMATS and (requested_format == "png" or not (suffix or requested_format)):
        return "png", True
    expected = (
        f"a path that matches --format {requested_format}"
        if requested_format
        else "a .pt, .mp4 or .png file, or a directory"
    )
    raise InputError(f"expected --out to be {expected}, got {out}")


def _check_output(source: Path, out: Path, is_directory: bool, overwrite: bool) -> None:
    if not out.exists():
        return
    if is_directory:
        if not is_empty_directory(out):
            raise InputError(
                f"expected a new or empty directory for the PNGs, but {out} is neither"
            )
    elif not out.is_file() or out.resolve().is_mount():
        raise InputError(f"expected --out to be a regular file that can be replaced, got {out}")
    elif out.samefile(source):
        raise InputError(f"expected --out to differ from the input, got {out}")
    elif not overwrite:
        raise InputError(f"{out} exists; pass --overwrite to replace it")
