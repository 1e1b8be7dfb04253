"""The command line. Each command imports its own work, so that help is instant."""

import logging
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from vae_accel.errors import summarize

app = typer.Typer(
    help="Fast, verified VAE decoding.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
cache_app = typer.Typer(help="List or remove cached builds.", no_args_is_help=True)
app.add_typer(cache_app, name="cache")

Model = Annotated[
    str | None,
    typer.Option(
        help="A diffusers VAE's Hugging Face name or folder, or a built-in architecture, whose"
        " weights are seeded unless --checkpoint is given."
    ),
]
Config = Annotated[Path | None, typer.Option(help="An owl-vaes YAML config.")]
Checkpoint = Annotated[Path | None, typer.Option(help="A .pt or .safetensors file of weights.")]
Device = Annotated[str | None, typer.Option(help="By default cuda if there is one, else cpu.")]
Precision = Annotated[str | None, typer.Option(help="fp32, fp16, bf16, fp8 or int8.")]
BatchSize = Annotated[int, typer.Option(help="The most frames in flight at once.")]
CacheDir = Annotated[Path | None, typer.Option(help="Where builds are kept.")]
Key = Annotated[str | None, typer.Option(help="Which tensor of a dict holds the latents.")]
Layout = Annotated[str | None, typer.Option(help="The latents' axes, such as BTCHW or CTHW.")]
Scale = Annotated[
    float | None,
    typer.Option(help="A factor for the latents. Without --latent-space, the only conversion."),
]
LatentSpace = Annotated[
    str | None,
    typer.Option(
        metavar="pipeline|vae",
        help="pipeline: normalized latents, as a diffusion pipeline returns them."
        " vae: latents as vae.decode takes them.",
    ),
]


@app.command()
def decode(
    latents: Annotated[
        Path, typer.Argument(help="A .safetensors, .pt, .npy or .latent file, or a directory.")
    ],
    out: Annotated[Path, typer.Option(help="A .pt, .mp4 or .png file, or a directory.")],
    kind: Annotated[str | None, typer.Option("--format", help="mp4, png or pt.")] = None,
    key: Key = None,
    layout: Layout = None,
    scale: Scale = None,
    latent_space: LatentSpace = None,
    model: Model = None,
    config: Config = None,
    checkpoint: Checkpoint = None,
    device: Device = None,
    backend: Annotated[str | None, typer.Option(help="By default the fastest.")] = None,
    precision: Precision = None,
    batch_size: BatchSize = 8,
    fps: Annotated[float, typer.Option(min=0.001, help="For .mp4.")] = 60,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace other outputs of the same name.")
    ] = False,
    cache_dir: CacheDir = None,
) -> None:
    """Decode a file of latents, or the files of a directory that have no output yet."""
    from vae_accel.cli.decode import run_decode
    from vae_accel.cli.latents import LatentFormat
    from vae_accel.cli.models import load_model
    from vae_accel.cli.renderer import Recipe

    latent_format = LatentFormat(key, layout, scale, latent_space)
    recipe = Recipe(latent_format, fps, batch_size, backend, precision, cache_dir)
    load = partial(load_model, model, config, checkpoint)
    run_decode(latents, out, load, device, kind, recipe, overwrite)


@app.command()
def bench(
    model: Model = None,
    config: Config = None,
    checkpoint: Checkpoint = None,
    device: Device = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(help="Repeat it for several. By default all that are available."),
    ] = None,
    precision: Precision = None,
    batch_size: BatchSize = 8,
    frames: Annotated[int, typer.Option(min=1, help="Latents in each call.")] = 1,
    latent_size: Annotated[
        tuple[int, int] | None, typer.Option(help="Height and width. By default the config's.")
    ] = None,
    profile: Annotated[
        bool,
        typer.Option(
            "--profile", help="Time each kernel of the triton back end, beside its floor."
        ),
    ] = False,
    cache_dir: CacheDir = None,
) -> None:
    """Time the back ends on a decoder."""
    from vae_accel.cli.bench import run_bench
    from vae_accel.cli.models import load_model

    run_bench(
        load_model(model, config, checkpoint, device),
        backends=backend,
        frames=frames,
        latent_size=latent_size,
        profile=profile,
        precision=precision,
        batch_size=batch_size,
        cache_dir=cache_dir,
    )


@app.command()
def export(
    out: Annotated[Path | None, typer.Option(help="A new folder for a bundle.")] = None,
    onnx: Annotated[Path | None, typer.Option(help="A new file for the graph alone.")] = None,
    model: Model = None,
    config: Config = None,
    checkpoint: Checkpoint = None,
    device: Device = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="CxHxW, or ranges like 1-4x128x8-16x8-16. Repeat it for more profiles."),
    ] = None,
    precision: Precision = None,
    calibration: Annotated[Path | None, typer.Option(help="Latents for fp8 and int8.")] = None,
    key: Key = None,
    layout: Layout = None,
    scale: Scale = None,
    latent_space: LatentSpace = None,
    min_psnr: Annotated[float, typer.Option(help="The floor for fp8 and int8, in dB.")] = 38,
    batch_size: BatchSize = 8,
    engine: Annotated[bool, typer.Option(help="Add an engine if one can be built.")] = True,
) -> None:
    """Write a decoder as a bundle that needs no model code, or as an ONNX graph."""
    from vae_accel.cli.export import run_export
    from vae_accel.cli.latents import LatentFormat
    from vae_accel.cli.models import load_model

    run_export(
        lambda: load_model(model, config, checkpoint, device),
        out,
        onnx,
        calibration,
        LatentFormat(key, layout, scale, latent_space),
        engine,
        shapes=shape,
        precision=precision,
        min_psnr=min_psnr,
        batch_size=batch_size,
    )


@app.command()
def check(
    bundle: Annotated[Path, typer.Argument(help="A folder that export wrote.")],
    device: Device = None,
    backend: Annotated[str | None, typer.Option(help="tensorrt or onnxruntime.")] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Verify a bundle's checksums, and that it reproduces its samples."""
    from vae_accel.cli.export import run_check

    run_check(bundle, device=device, backend=backend, cache_dir=cache_dir)


@app.command()
def doctor() -> None:
    """Show what is installed, and why a back end is unavailable."""
    from vae_accel.cli.doctor import diagnose

    print(diagnose())


@cache_app.command("list")
def list_cache(cache_dir: CacheDir = None) -> None:
    """Show each entry, least recently used first."""
    from vae_accel.cli.cache import describe

    print(describe(cache_dir))


@cache_app.command()
def prune(
    max_mb: Annotated[int, typer.Option(min=0, help="The size to get down to, in MiB.")],
    cache_dir: CacheDir = None,
) -> None:
    """Remove the least recently used entries."""
    from vae_accel.cli.cache import shrink

    print(shrink(cache_dir, max_mb << 20))


@cache_app.command()
def clear(cache_dir: CacheDir = None) -> None:
    """Remove every entry, and no other file."""
    prune(0, cache_dir)


def show_progress() -> None:
    logger = logging.getLogger("vae_accel")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def main() -> None:
    show_progress()
    try:
        app(prog_name="vae-accel")
    except Exception as error:  # a model's own code can raise any type
        sys.exit(f"error: {summarize(error)}")
