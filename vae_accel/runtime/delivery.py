"""Bringing frames to the host while the GPU goes on to the next ones."""

from functools import cache

import torch
from torch import Tensor


class Delivery:
    """Starts copying frames to pinned memory. `result()` waits for that copy alone."""

    def __init__(self, frames: Tensor) -> None:
        self._frames, self._done = frames, None
        if frames.is_cuda:
            stream = _side_stream(frames.device)
            stream.wait_stream(torch.cuda.current_stream(frames.device))
            with torch.cuda.stream(stream):
                self._frames = frames.to("cpu", non_blocking=True)
            frames.record_stream(stream)
            self._done = stream.record_event()

    def result(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._frames


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """From the pool of urgent streams, on which our builds never capture."""
    return torch.cuda.Stream(device, priority=-1)
