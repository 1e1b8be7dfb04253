"""One way of decoding, in a process of its own, so that its caches and its memory are its own."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import peers
import torch
from torch import Tensor, nn
from turns import Turn, release_memory
from vaes import VAES, seeded_vae

from vae_accel import accelerate, make_batched_decode_fn
from vae_accel.cli.bench import profile_table
from vae_accel.models.architectures import ARCHITECTURES, seeded_decoder
from vae_accel.models.clips import ClipDecoder
from vae_accel.models.diffusers import VaeDecoder
from vae_accel.runtime.inputs import pick_device
from vae_accel.timing import median_ms, synchronize
from vae_accel.verify import distance

OUR_TIMING = "vae_accel.backends.replay.Stopwatch.__init__"
INDUCTORS_TIMING = "torch._inductor.output_code.CompiledFxGraph.__call__"

_state: dict[str, Any] = {}


@dataclass(frozen=True)
class Contender:
    peer: str | None = None
    chunk: int = 8
    """A compiled peer takes this many frames at once, and no other number."""
    options: dict[str, Any] = field(default_factory=dict)
    first_timing: str | None = OUR_TIMING
    """The method at which its build starts to time kernels, if it does."""
    one_engine: bool = False
    """Keeps a quantized engine from giving way to a faster fp16 one."""

    def takes(self, frames: int) -> bool:
        return self.peer in (None, "eager") or frames % self.chunk == 0


def load_model(spec: str) -> tuple[nn.Module, tuple[int, ...]]:
    """`name`, `name:HxW` for another latent size, or `name:HxW:width` for another last width."""
    name, *changes = spec.split(":")
    device = pick_device()
    if name in VAES:
        decoder, side = seeded_vae(name)
        channels = decoder.latent_shape[0]
    else:
        config, version = ARCHITECTURES[name]
        if len(changes) > 1:
            width = int(changes[1])
            config = replace(config, ch_0=width, ch_max=config.ch_max * width // config.ch_0)
        decoder = seeded_decoder(config, version, device)
        channels, side = config.latent_channels, config.latent_size
    size = map(int, changes[0].split("x")) if changes else (side, side)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return decoder.requires_grad_(False).to(device, dtype), (channels, *size)


def seeded_latents(clips: int, frames: int, shape: tuple[int, ...]) -> Tensor:
    """The first frames are the same in every case, and are not those that builds are checked on."""
    generator = torch.Generator().manual_seed(1)
    latents = torch.stack([torch.randn(shape, generator=generator) for _ in range(clips * frames)])
    return latents.bfloat16().unflatten(0, (clips, frames)).to(pick_device())


def warm_up(spec: str, scratch: Path, turn: Turn) -> None:
    """Leaves the GPU alone, so that many processes can wait for their turn."""
    os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
    os.environ["VAE_ACCEL_CACHE_DIR"] = str(scratch / "vae_accel")
    torch.set_grad_enabled(False)
    _state.update(spec=spec, scratch=scratch, turn=turn)
    if (name := spec.partition(":")[0]) in VAES:
        getattr(import_module("diffusers"), VAES[name][0])


def prepare(contender: Contender, length: int, alone: bool) -> dict[str, Any]:
    """Build, and decode once. A video decoder gets a clip of `length` latents."""
    (decoder, shape), turn = load_model(_state["spec"]), _state["turn"]
    build = partial(_build, contender, decoder, shape, length)
    if alone:
        turn.wait()
        return build()
    is_video = isinstance(decoder, ClipDecoder)
    if is_video and contender.first_timing == OUR_TIMING:
        turn.wait()  # several fp32 references of a clip do not fit on a GPU at once
    if is_video and contender.first_timing == INDUCTORS_TIMING:
        # It compiles three times over, too slow for a turn. Each thread repeats cuDNN's search.
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(torch.no_grad()(build)).result()
            # After a break in its graph, the next call compiles the first frame's blocks.
            again = seeded_latents(1, length, shape).to(_state["dtype"])
            thread.submit(torch.no_grad()(_state["decode"]), again).result()
        release_memory()
    else:
        with turn.before(contender.first_timing) if contender.first_timing else nullcontext():
            found = build()
    return found | {"ready_s": None}


def _build(
    contender: Contender, decoder: nn.Module, shape: tuple[int, ...], length: int
) -> dict[str, Any]:
    if contender.one_engine:
        os.environ["TENSORRT_ENGINE_PATH"] = str(_state["scratch"] / "only.engine")
    _state["shape"] = shape
    _state["dtype"] = next(decoder.parameters()).dtype
    frames = 1 if contender.takes(1) else contender.chunk
    latents = seeded_latents(1, length if isinstance(decoder, ClipDecoder) else frames, shape).to(
        _state["dtype"]
    )
    began = time.perf_counter()
    if contender.peer is not None:
        decode = getattr(peers, contender.peer)(decoder, shape, contender.chunk, _state["scratch"])
    elif isinstance(decoder, VaeDecoder | ClipDecoder):
        ours = accelerate(decoder.vae, **contender.options)
        decode = peers.through_diffusers(decoder)
    else:
        decode = ours = make_batched_decode_fn(decoder, example=shape, **contender.options)
    decode(latents)
    synchronize(latents.device)
    found: dict[str, Any] = {"ready_s": time.perf_counter() - began}
    if contender.peer is None:
        report = ours.report
        found |= {"backend": report.backend, "precision": report.precision}
        found |= {"from_cache": report.from_cache, "layers": report.layers}
        _state["ours"] = ours
    _state["decode"] = decode
    release_memory()
    return found


def measure(frames: int, clips: int, reference: Tensor) -> dict[str, Any]:
    decode = _state["decode"]
    latents = seeded_latents(clips, frames, _state["shape"]).to(_state["dtype"])
    for _ in range(3 if latents.is_cuda else 1):
        checked = decode(latents).flatten(0, 1)
    count, checked = len(checked), checked[: len(reference)].cpu()
    found = distance(checked, reference[: len(checked)])
    milliseconds = median_ms(lambda: decode(latents), latents.device, runs=20, seconds=1)
    each = milliseconds / count
    result = {"ms": milliseconds, "ms_a_frame": each, "frames_a_second": 1e3 / each}
    result |= {"error": found.error, "psnr": found.psnr}
    if latents.is_cuda:
        release_memory()
        torch.cuda.reset_peak_memory_stats()
        output = decode(latents).nbytes
        # A CUDA graph's own pool is held for good, although little of it counts as allocated.
        pools = (s for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"]))
        peak = torch.cuda.max_memory_allocated() + sum(
            s["total_size"] - s["allocated_size"] for s in pools
        )
        result |= {"peak_mib": peak / 2**20, "peak_without_output_mib": (peak - output) / 2**20}
        result["reserved_mib"] = torch.cuda.max_memory_reserved() / 2**20
        release_memory()
    return result


def describe() -> dict[str, list[str]]:
    """The report, and the time of each kernel."""
    ours, device = _state["ours"], pick_device()
    found = {"report": str(ours.report).splitlines()}
    if ours.report.backend == "triton" and device.type == "cuda":
        found["profile"] = profile_table(ours.profile(), device).splitlines()
    elif device.type == "cuda":
        latents = seeded_latents(1, 1, _state["shape"]).to(_state["dtype"])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            _state["decode"](latents)
            synchronize(device)
        events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
        found["profile"] = [
            f"{e.count} {e.device_time_total:.0f} µs {e.key:.100}" for e in events[:15]
        ]
    return found
