"""The processes that `torchrun` started, or this one alone."""

import heapq
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from vae_accel.errors import BackendError, summarize

# A rank that is done waits for the slowest. One that dies is noticed at once.
_PATIENCE = timedelta(days=20)


def share[T](sizes: Mapping[T, int], count: int) -> list[list[T]]:
    """Each item, largest first, goes to the rank that has the least so far."""
    shares, loads = [list[T]() for _ in range(count)], [(0, rank) for rank in range(count)]
    for item in sorted(sizes, key=lambda item: -sizes[item]):
        load, rank = loads[0]
        shares[rank].append(item)
        heapq.heapreplace(loads, (load + sizes[item], rank))
    return shares


class Ranks:
    def __init__(self) -> None:
        # A scheduler may set RANK and WORLD_SIZE for its own ends.
        launched = os.environ if "LOCAL_RANK" in os.environ else {}
        self.rank, self.count = int(launched.get("RANK", 0)), int(launched.get("WORLD_SIZE", 1))
        self._local_rank, self._progress = int(launched.get("LOCAL_RANK", 0)), 0
        self._store: Any = None

    def device(self, name: str | None) -> str | None:
        if self.count > 1 and name in (None, "cuda") and torch.cuda.is_available():
            torch.cuda.set_device(self._local_rank % torch.cuda.device_count())
            return "cuda"
        return name

    @contextmanager
    def joined(self) -> Iterator[None]:
        if self.count == 1:
            yield
            return
        from torch.distributed.rendezvous import rendezvous  # which some builds of torch lack

        store, _, _ = next(rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"vae_accel/{attempt}", store)  # type: ignore[attr-defined]
        dist.init_process_group(
            "gloo", timeout=_PATIENCE, store=self._store, rank=self.rank, world_size=self.count
        )
        try:
            yield
        finally:
            dist.destroy_process_group()

    def advance(self, amount: int) -> int:
        """Add to the progress of all ranks, and return it."""
        if self.count == 1:
            self._progress += amount
            return self._progress
        with _blaming_ranks():
            return int(self._store.add("progress", amount))

    def gather[T](self, own: T, meanwhile: Callable[[], object] = lambda: None) -> list[T]:
        """Wait for every rank. None may leave early, or `torchrun` could end the others."""
        found = [own] * self.count
        if self.count > 1:
            with _blaming_ranks():
                arrival: Any = dist.barrier(async_op=True)
                while not arrival.is_completed():
                    meanwhile()
                    time.sleep(0.1)
                arrival.wait()
                dist.all_gather_object(found, own)
        return found


@contextmanager
def _blaming_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise BackendError(
            f"another rank has gone; run the command again for what is missing ({summarize(error)})"
        ) from error
