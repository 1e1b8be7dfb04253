"""Time each interface on small and large inputs, beside what it can be held to."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from comparisons import timed
from contender import load_model, seeded_latents
from peers import through_diffusers
from records import machine, save
from tabulate import tabulate

from vae_accel import accelerate, export_bundle, load_engine, make_batched_decode_fn
from vae_accel.runtime.inputs import pick_device

type Row = tuple[str, float, str | None, float | None]
"""What was timed, its milliseconds, and the same for what it is held to."""


def calls(spec: str, scratch: Path) -> Iterator[Row]:
    decoder, shape = load_model(spec)
    dtype = next(decoder.parameters()).dtype
    decode = make_batched_decode_fn(decoder, use_tensorrt=False, example=shape)
    export_bundle(decoder, scratch / spec.replace(":", " "), [shape])
    interfaces = {"function": decode, "stream": decode.stream().push}
    interfaces["load_engine"] = load_engine(scratch / spec.replace(":", " "))
    for length in (1, 11):
        latents = seeded_latents(1, length, shape).to(dtype)
        eager, *times = timed(
            lambda z=latents: [decoder(chunk) for chunk in z[0].split(8)],
            *(partial(run, latents) for run in interfaces.values()),
        )
        for name, ours in zip(interfaces, times, strict=True):
            yield f"{spec}, {name}, {length} frame(s)", ours, "eager", eager
    one, runner = latents[:, :1].contiguous(), decode.dispatcher.plans[shape].build.runner
    graphs = getattr(runner.run, "_graphs", None)
    bare = graphs[1][0].replay if graphs else partial(runner.run, one[0])
    ours, least = timed(partial(decode, one), bare)
    yield f"{spec}, a call", ours, "its bare step", least
    if vae := getattr(decoder, "vae", None):
        accelerate(fast := deepcopy(vae), use_tensorrt=False)
        ours, eager = timed(partial(fast.decode, one[0]), partial(vae.decode, one[0]))
        yield f"{spec}, accelerate", ours, "eager", eager


def one_layer() -> Iterator[Row]:
    """Too little work to hide any of a call's own cost."""
    decoder = torch.nn.Conv2d(4, 3, 3, device=pick_device())
    decode, latents = make_batched_decode_fn(decoder), seeded_latents(1, 1, (4, 8, 8)).float()
    ours, eager = timed(partial(decode, latents), partial(decoder, latents[0]))
    yield "one convolution, function, 1 frame(s)", ours, "eager", eager


def clips(spec: str) -> Iterator[Row]:
    decoder, shape = load_model(spec)
    decode, fast = make_batched_decode_fn(decoder.vae, use_tensorrt=False), deepcopy(decoder)
    accelerate(fast.vae, use_tensorrt=False)
    interfaces = {"function": decode, "stream": lambda z: decode.stream().push(z)}
    interfaces["accelerate"] = through_diffusers(fast)
    for length in (1, 3):
        latents = seeded_latents(1, length, shape).to(decoder.vae.dtype)
        runs = [through_diffusers(decoder), *interfaces.values()]
        eager, *times = timed(*(partial(run, latents) for run in runs), rounds=3)
        for name, ours in zip(interfaces, times, strict=True):
            yield f"{spec}, {name}, {length} latent(s)", ours, "eager", eager


def growth(spec: str) -> Iterator[Row]:
    """Ten times the job, beside ten times its time."""
    decoder, (channels, height, width) = load_model(spec)
    decode = make_batched_decode_fn(decoder, use_tensorrt=False)

    jobs = [(8, height, width), (80, height, width), (8, 2 * height, 5 * width)]
    usual, longer, larger = timed(
        *(partial(decode, seeded_latents(1, length, (channels, *size))) for length, *size in jobs)
    )
    yield f"{spec}, ten times the frames", longer, "ten calls", 10 * usual
    yield f"{spec}, ten times the pixels", larger, "ten calls", 10 * usual


def commands(scratch: Path) -> Iterator[Row]:
    """From a cache that an untimed run has filled. All but help import torch."""
    torch.save(torch.randn(1, 3, 16, 3, 5), scratch / "latents.pt")

    def python(*words: str) -> None:
        if "export" in words:
            shutil.rmtree(scratch / "bundle", ignore_errors=True)
        subprocess.run([sys.executable, *words], cwd=scratch, check=True, capture_output=True)

    yield "vae-accel --help", *timed(partial(python, "-m", "vae_accel", "--help")), None, None
    (least,) = timed(partial(python, "-c", "import torch"), rounds=3)
    for name, options in {
        "cache list": "",
        "doctor": "",
        "decode": "latents.pt --model tiny --out frames.pt --overwrite",
        "export": "--model tiny --shape 16x3x5 --out bundle",
        "check": "bundle",
        "bench": "--model tiny --latent-size 3 5",
    }.items():
        run = partial(python, "-m", "vae_accel", *name.split(), *options.split())
        yield f"vae-accel {name}", *timed(run, rounds=1), "import torch", least


def main(
    model: Annotated[list[str] | None, typer.Option(help="NAME[:HxW]; may repeat.")] = None,
    out: Path = Path("interfaces.json"),
) -> None:
    on_gpu = pick_device().type == "cuda"
    usual = ["cod_yt_v2_dec_dist", "tiny:3x5"] if on_gpu else ["tiny:6x7", "tiny:1x2"]
    models, rows = model or [*usual, "taesd:9x13"], list[Row]()
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        parts = [*(calls(spec, Path(name)) for spec in models), one_layer()]
        parts.append(clips("wan_2_1:9x13" if on_gpu else "wan_2_1:3x5"))
        for part in [*parts, growth(models[0]), commands(Path(name))]:
            rows += part
            save({"machine": machine(), "interfaces": rows}, out)
    print(tabulate(rows, ("what", "ms", "beside", "ms"), floatfmt=".3f"))


if __name__ == "__main__":
    typer.run(main)
