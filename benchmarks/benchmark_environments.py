"""Time the weight checksum, another allocator, a memory limit and ONNX Runtime on CUDA."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from comparisons import timed
from contender import load_model, seeded_latents
from peers import through_diffusers
from records import machine, save
from tabulate import tabulate
from torch import Tensor, nn
from turns import release_memory

from vae_accel import accelerate, make_batched_decode_fn
from vae_accel.models.clips import ClipDecoder
from vae_accel.torch_state import without_tf32
from vae_accel.verify import distance

type Row = dict[str, Any]
type Decode = Callable[[Tensor], Tensor]

_WAN = "wan_2_1:60x104"
_ALLOCATOR_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"


def get_eager_function(decoder: nn.Module) -> Decode:
    return through_diffusers(decoder) if hasattr(decoder, "vae") else lambda z: decoder(z[0])[None]


@torch.no_grad()
def measure_model(spec: str, limit_gib: float | None = None, **options: Any) -> Row:
    """Through `vae.decode` where there is one. The eager module is timed before acceleration."""
    decoder, shape = load_model(spec)
    latents = seeded_latents(1, 5 if isinstance(decoder, ClipDecoder) else 1, shape)
    with without_tf32():
        expected = get_eager_function(deepcopy(decoder).float())(latents.float()).cpu()
    release_memory()
    if limit_gib is not None:
        total_bytes = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(limit_gib * 2**30 / total_bytes)
    decode = get_eager_function(decoder)
    (eager_ms,) = timed(partial(decode, latents), rounds=3)
    if hasattr(decoder, "vae"):
        handle = accelerate(decoder.vae, **options)
    else:
        handle = decode = make_batched_decode_fn(decoder, **options)
    start = time.perf_counter()
    frames = decode(latents).cpu()
    first_call_s = time.perf_counter() - start
    (milliseconds,) = timed(partial(decode, latents))
    row = {"model": spec, "backend": handle.report.backend, "ms": milliseconds}
    row |= {"baseline": "eager", "baseline_ms": eager_ms, "first_call_s": first_call_s}
    return row | {"error": distance(frames, expected).error, "notes": handle.report.notes}


def measure_onnxruntime() -> list[Row]:
    specs = ("cod_yt_v2_dec_dist", "sd_vae", _WAN)
    return [measure_model(spec, backend="onnxruntime", batch_size=1) for spec in specs]


def run_in_process[T](function: Callable[[], T], allocator_config: str = "") -> T:
    os.environ[_ALLOCATOR_VARIABLE] = allocator_config
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function).result()


def list_allocator_rows() -> list[Row]:
    measure = partial(measure_model, "flux_vae", use_tensorrt=False)
    default, row = (run_in_process(measure, config) for config in ("", "backend:cudaMallocAsync"))
    baseline = {"baseline": "default allocator", "baseline_ms": default["ms"]}
    return [{"environment": "cudaMallocAsync"} | row | baseline]


def list_memory_rows() -> list[Row]:
    measure = partial(measure_model, _WAN, 8, use_tensorrt=False)
    return [{"environment": "8 GiB allowed"} | run_in_process(measure)]


def list_onnxruntime_rows() -> list[Row]:
    return [{"environment": "one process"} | row for row in run_in_process(measure_onnxruntime)]


def measure_checksum(spec: str) -> Row:
    decoder, shape = load_model(spec)
    latents = seeded_latents(1, 1, shape)
    guarded, unguarded = (
        make_batched_decode_fn(decoder, use_tensorrt=False, example=shape) for _ in range(2)
    )
    unguarded.dispatcher.plans[shape].behavior.module_guard._weight_guard._comparisons.clear()
    times = timed(partial(guarded, latents), partial(unguarded, latents), rounds=15)
    row = {"model": spec, "backend": guarded.report.backend, "ms": times[0]}
    return row | {"baseline": "no weight checksum", "baseline_ms": times[1]}


def list_checksum_rows() -> list[Row]:
    specs = ("cod_yt_v2", "cod_yt_v2_dec_dist", "taesd")
    return [{"environment": "default"} | measure_checksum(spec) for spec in specs]


SUITES = {
    "checksum": list_checksum_rows,
    "allocator": list_allocator_rows,
    "memory": list_memory_rows,
    "onnxruntime": list_onnxruntime_rows,
}


def main(
    suite: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(SUITES)}.")] = None,
    out: Path = Path("benchmark.json"),
) -> None:
    """Time the weight checksum, another allocator, a memory limit and ONNX Runtime on CUDA."""
    if unknown := set(suite or ()) - SUITES.keys():
        raise typer.BadParameter(f"--suite takes {', '.join(SUITES)}, got {', '.join(unknown)}")
    results: dict[str, Any] = {"machine": machine(), "environments": []}
    for name in suite or SUITES:
        results["environments"] += SUITES[name]()
        save(results, out)
    print(tabulate(results["environments"], "keys"))


if __name__ == "__main__":
    typer.run(main)
