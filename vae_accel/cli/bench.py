"""`vae-accel bench`."""

import time
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from vae_accel.backends import get_backend
from vae_accel.backends.protocol import Timing
from vae_accel.backends.replay import Stopwatch
from vae_accel.errors import BackendError, InputError, summarize
from vae_accel.models.step import placement
from vae_accel.runtime.decode import make_batched_decode_fn
from vae_accel.runtime.inputs import as_decoder, example_shape
from vae_accel.settings import BACKENDS
from vae_accel.timing import median_ms


def run_bench(
    decoder: nn.Module,
    backends: list[str] | None,
    frames: int,
    latent_size: tuple[int, int] | None,
    profile: bool,
    **options: Any,
) -> None:
    device, dtype = placement(decoder)
    channels, *nominal = example_shape(as_decoder(decoder), None) or (0, 0, 0)
    shape = (channels, *(latent_size or nominal))
    if min(shape) < 1:
        raise InputError(
            f"expected a latent shape from the config or --latent-size, got {list(shape)}"
        )
    latents = torch.randn(1, frames, *shape, generator=torch.Generator().manual_seed(1))
    latents = latents.to(device, dtype)
    available = [name for name in BACKENDS if get_backend(name).why_unavailable(device) is None]
    rows: list[tuple[object, ...]] = []
    details, failures = [], []
    for name in backends or (["triton"] if profile else available):
        start = time.perf_counter()
        try:
            decode = make_batched_decode_fn(decoder, backend=name, example=latents.shape, **options)
            count = decode(latents).shape[1]
        except BackendError as error:
            failures.append(summarize(error))
            continue
        ready, report = time.perf_counter() - start, decode.report
        each = median_ms(partial(decode, latents), device, seconds=2) / count
        rows.append(
            (name, report.precision, each, 1e3 / each, report.error, ready, report.from_cache)
        )
        if profile and name == "triton":
            details += [str(report), profile_table(decode.profile(), device)]
        decode.close()
    if not rows:
        raise BackendError("; ".join(failures))
    headers = ("back end", "precision", "ms a frame", "frames/s", "error", "ready, s", "cached")
    table = tabulate(rows, headers, floatfmt=("", "", ".2f", ".1f", ".1e", ".1f"))
    print(table, *failures, *details, sep="\n\n")


def profile_table(timings: list[Timing], device: torch.device) -> str:
    """A kernel's floors are its bytes and its operations, at the rates that this GPU reaches."""
    stopwatch, side = Stopwatch(), 8192
    a, b, c = torch.randn(3, side, side, device=device, dtype=torch.half)
    bytes_per_ms = 2 * a.nbytes / stopwatch.milliseconds(lambda: c.copy_(a))
    flops_per_ms = 2 * side**3 / stopwatch.milliseconds(lambda: torch.mm(a, b, out=c))
    kinds = defaultdict(list)
    for timing in timings:
        kinds[timing.name].append(timing)

    def row(name: str, group: list[Timing]) -> tuple[Any, ...]:
        moved, flops = sum(t.bytes for t in group), sum(t.flops for t in group)
        times = (sum(t.milliseconds for t in group), moved / bytes_per_ms, flops / flops_per_ms)
        return (len(group), *(1e3 * ms for ms in times), moved / 1e6, flops / 1e9, name)

    rows = sorted((row(*kind) for kind in kinds.items()), key=lambda row: -row[1])
    headers = ("calls", "µs", "byte floor, µs", "FLOP floor, µs", "MB", "GFLOP", "kernel")
    return (
        f"{tabulate([*rows, row('total', timings)], headers, floatfmt='.0f')}\n\n"
        f"Floors are at this GPU's measured {bytes_per_ms / 1e9:.2f} TB/s and"
        f" {flops_per_ms / 1e9:.0f} TFLOP/s in fp16."
    )
