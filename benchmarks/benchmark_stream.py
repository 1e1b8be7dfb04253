"""Time pushes of TAEHV 1.5, each to four frames of bytes, beside torch.compile in a CUDA graph."""

import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import typer
from records import machine, memory, save
from torch import Tensor

from vae_accel import make_batched_decode_fn
from vae_accel.backends.replay import Replay
from vae_accel.cli.bench import profile_table
from vae_accel.models.taehv import VARIANTS, Taehv
from vae_accel.runtime.inputs import pick_device
from vae_accel.runtime.output import Output
from vae_accel.timing import synchronize
from vae_accel.torch_state import without_tf32

type Push = Callable[[Tensor], Tensor]

_CHECKED = 4


def seeded_taehv() -> Taehv:
    torch.manual_seed(0)
    decoder = Taehv(VARIANTS["taehv1_5"]).eval().requires_grad_(False)
    for layer in decoder.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight *= 1.7  # which keeps activations near 1
    decoder.layers[-1].bias += 0.5
    return decoder


def peer(decoder: Taehv, latent: Tensor, size: tuple[int, int], compiled: bool) -> Push:
    """Its state is updated in place, and its frames are left in its own buffer."""
    decoder = copy.deepcopy(decoder).to(memory_format=torch.channels_last)
    state = [*map(torch.zeros_like, decoder.step(latent[0])[1:])]
    output = Output(torch.uint8, size, decoder.frame_range)

    def step(z: Tensor) -> list[Tensor]:
        frames, *new = decoder.step(z, *state)
        torch._foreach_copy_(state, new)
        return [output.reference(frames[0]).to(torch.uint8, memory_format=torch.contiguous_format)]

    if compiled:
        tuned = torch.compile(step, fullgraph=True, dynamic=False, options={"conv_1x1_as_mm": True})
        step = Replay(tuned, [latent[0].clone()], [1])
        torch._foreach_zero_(state)
    return lambda z: step(z[0])[0][None]


def measure(push: Push, latents: Tensor, expected: Tensor, pushes: int) -> dict[str, object]:
    frames = [push(latent).clone() for latent in latents][-1]
    times, before = [], memory()
    for i in range(pushes):
        start = time.perf_counter()
        push(latents[i % len(latents)])
        synchronize(latents.device)
        times.append(1e3 * (time.perf_counter() - start))
    return {
        "median_ms": statistics.median(times),
        "p99_ms": statistics.quantiles(times, n=100)[-1],
        "levels_off": (frames.float() - expected).square().mean().sqrt().item(),
        "memory_before": before,
        "memory_after": memory(),
    }


def main(
    pushes: int = 5000,
    latent_size: tuple[int, int] = (32, 64),
    size: tuple[int, int] = (720, 1280),
    out: Path = Path("stream.json"),
) -> None:
    device, decoder = pick_device(), seeded_taehv()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    decoder.to(device, dtype)
    latents = torch.randn(_CHECKED, 1, 1, 32, *latent_size).to(device, dtype)
    with without_tf32():
        exact = peer(copy.deepcopy(decoder).float(), latents[0].float(), size, compiled=False)
        expected = [exact(latent.float()) for latent in latents][-1]
    decode = make_batched_decode_fn(decoder, use_tensorrt=False, output="uint8", output_size=size)
    rows = {
        "vae_accel": measure(decode.stream().push, latents, expected, pushes),
        "eager-peer": measure(peer(decoder, latents[0], size, False), latents, expected, 20),
        "tuned-compile": measure(peer(decoder, latents[0], size, True), latents, expected, pushes),
    }
    report = str(decode.report)
    if decode.report.backend == "triton":
        report += f"\n\n{profile_table(decode.profile(), device)}"
    save({"machine": machine(), "pushes": rows, "report": report.splitlines()}, out)
    print(report, *(f"{name}: {row}" for name, row in rows.items()), sep="\n")


if __name__ == "__main__":
    typer.run(main)
