"""Decode from four threads, with changing shapes and injected failures, checking every frame."""

import gc
import random
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import typer
from records import machine, memory, save
from torch import Tensor
from tqdm import trange

from vae_accel import InputError, make_batched_decode_fn
from vae_accel.backends.replay import Replay
from vae_accel.models.architectures import ARCHITECTURES, seeded_decoder
from vae_accel.runtime.inputs import pick_device
from vae_accel.torch_state import without_tf32

THREADS, ROUNDS = 4, 10
USUAL, RARE = [(2, 2), (3, 5), (4, 3)], [(5, 2), (2, 7), (3, 3)]
# In every round, at random moments.
FAULTS = ["new shape", "bad latents", "NaN latents", "out of memory"] * 2
# At the end of these rounds the back end crashes, and `compile` takes over.
CRASHES = (0, ROUNDS // 2)
_local = threading.local()


def failing(self: Replay, size: int, launch: Any = Replay._launch) -> Any:
    if (error := vars(_local).pop("error", None)) is not None:
        raise error
    return launch(self, size)


def _own_stream() -> torch.cuda.Stream | None:
    """One for each thread, since PyTorch keeps a workspace for each pair of thread and stream."""
    if not hasattr(_local, "stream"):
        _local.stream = torch.cuda.Stream() if torch.cuda.is_available() else None
    return _local.stream


class Soak:
    def __init__(self, cache: str) -> None:
        self.device, self._cache = pick_device(), cache
        width = 64 if self.device.type == "cuda" else 8
        config = replace(ARCHITECTURES["tiny"][0], ch_0=width, ch_max=2 * width, depths=(1, 1))
        self._decoder = seeded_decoder(config, 1, self.device)
        self._tolerance = 5e-3 if self.device.type == "cuda" else 1e-4
        self._latents = {s: torch.randn(16, 16, *s, device=self.device) for s in USUAL + RARE}
        self._decode = make_batched_decode_fn(self._decoder, 2, False, cache_dir=cache)

    def begin_round(self, number: int) -> None:
        """The weights change under the function, which is new only after a crash."""
        next(self._decoder.parameters()).data.neg_()
        with without_tf32():
            self._frames = {size: self._decoder(z) for size, z in self._latents.items()}
        if number - 1 in CRASHES:
            self._decode = make_batched_decode_fn(self._decoder, 2, False, cache_dir=self._cache)
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def work(self, seed: int, faults: list[str | None]) -> Counter[str]:
        pick, tally = random.Random(seed), Counter[str]()
        with torch.cuda.stream(_own_stream()):
            for fault in faults:
                size, start = (
                    pick.choice(RARE if fault == "new shape" else USUAL),
                    pick.randrange(13),
                )
                part = slice(start, start + pick.randint(1, 3))
                right = self._is_right(self._latents[size][part], self._frames[size][part], fault)
                tally.update(["right" if right else "wrong", *filter(None, [fault])])
                tally[f"on {self._decode.report.backend}"] += 1
        return tally

    def _is_right(self, latents: Tensor, expected: Tensor, fault: str | None) -> bool:
        if fault == "bad latents":
            with suppress(InputError):
                self._decode(latents[None, :, 1:])
                return False
        elif fault == "NaN latents":
            latents = torch.cat([latents, latents[:1] * torch.nan])
        elif fault in ("out of memory", "crash"):
            _local.error = (RuntimeError if fault == "crash" else torch.OutOfMemoryError)(fault)
        frames = self._decode(latents[None])[0, : len(expected)]
        off = (frames - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        return bool(off.max() < self._tolerance)


def main(decodes: int = 100_000, out: Path = Path("soak.json")) -> None:
    tally, rounds, each = Counter[str](), [], decodes // ROUNDS
    with (
        tempfile.TemporaryDirectory() as cache,
        ThreadPoolExecutor(THREADS) as pool,
        patch.object(Replay, "_launch", failing),
    ):
        soak = Soak(cache)
        for number in trange(ROUNDS):
            soak.begin_round(number)
            faults = [*FAULTS, *[None] * each][:each]
            random.Random(number).shuffle(faults)
            if number in CRASHES:
                faults[-1] = "crash"
            seeds = range(number * THREADS, (number + 1) * THREADS)
            tally = sum(
                pool.map(soak.work, seeds, (faults[i::THREADS] for i in range(THREADS))), tally
            )
            gc.collect()
            rounds.append(memory())
            save({"machine": machine(), "decodes": tally, "memory_by_round": rounds}, out)
    print(dict(tally), *rounds, sep="\n")
    raise typer.Exit(1 if tally["wrong"] else 0)


if __name__ == "__main__":
    typer.run(main)
