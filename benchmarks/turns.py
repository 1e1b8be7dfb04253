"""Building side by side, while each contender has the GPU to itself whenever it times anything."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import get_context
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import torch


class Turn:
    """Shared with one worker process."""

    def __init__(self) -> None:
        self.awaited, self.given = get_context("spawn").Event(), get_context("spawn").Event()

    def wait(self) -> None:
        if not self.given.is_set():
            release_memory()
            self.awaited.set()
            self.given.wait()

    @contextmanager
    def before(self, method: str) -> Iterator[None]:
        """Inside, a call of the named method first waits for the turn."""
        original = resolve_name(method)

        def waiting(*args: Any, **kwargs: Any) -> Any:
            self.wait()
            return original(*args, **kwargs)

        with patch(method, waiting):
            yield


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
