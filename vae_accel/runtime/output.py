"""The form in which callers get their frames."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vae_accel.backends.protocol import Shuffle
from vae_accel.runtime.guard import Guard, runs_kernels
from vae_accel.runtime.inputs import is_transformed
from vae_accel.torch_state import on_device
from vae_accel.verify import FRAME_RANGE

# The kernels index in 32 bits, have a row of their grid for each frame, and unroll the channels.
_MAX_ELEMENTS, _MAX_FRAMES, _MAX_CHANNELS = 1 << 30, 65535, 16


class Output(NamedTuple):
    """As `uint8`, frames are scaled from their range and have their channels last."""

    dtype: torch.dtype
    size: tuple[int, int] | None = None
    frame_range: tuple[float, float] = FRAME_RANGE

    def for_decoder_in(self, dtype: torch.dtype) -> "Output":
        return self if self.dtype == torch.uint8 else Output(dtype, *self[1:])

    def blank(self, frames: Tensor, *leading: int, shuffle: Shuffle | None = None) -> Tensor:
        channels, *size = frames.shape[-3:]
        if shuffle is not None:
            channels, size = shuffle.channels, [shuffle.patch * side for side in size]
        size = [*(self.size or size)]
        shape = (*size, channels) if self.dtype == torch.uint8 else (channels, *size)
        return frames.new_empty((*leading, *shape), dtype=self.dtype)

    def write(
        self,
        target: Tensor,
        frames: Tensor,
        guard: Guard | None = None,
        shuffle: Shuffle | None = None,
    ) -> None:
        """Leading axes may differ in shape. The guard sees frames before any cast or clamp."""
        if guard is not None:
            guard.launch_deferred_check()
        if shuffle is not None:
            fuses = self.dtype == torch.uint8 and shuffle.bounds == self.frame_range
            if fuses and self._by_kernel(target, frames, guard, shuffle.patch):
                return
            with on_device(frames.device):
                frames = shuffle.run(frames)
        if guard is not None or not is_transformed():
            if not torch.compiler.is_compiling() and self._by_kernel(target, frames, guard):
                return
            frames = frames.detach()  # even without autograd, a parameter's view asks for gradients
        if guard is not None:
            guard.see_frames(frames)
        if self.dtype != torch.uint8 and self.size is None:
            target.view_as(frames).copy_(frames)
        else:
            target.flatten(0, -4).copy_(self.reference(frames.flatten(0, -4)))

    def _by_kernel(
        self, target: Tensor, frames: Tensor, guard: Guard | None, patch: int | None = None
    ) -> bool:
        if self.dtype == torch.uint8:
            target, frames = target.flatten(0, -4), frames.flatten(0, -4)
            fits = len(frames) <= _MAX_FRAMES and target.shape[3] <= _MAX_CHANNELS
        else:
            narrow = max(frames.itemsize, target.itemsize) <= 4
            fits = guard is not None and self.size is None and narrow and frames.is_contiguous()
        fits = fits and 0 < max(frames.numel(), target.numel()) < _MAX_ELEMENTS
        if not (fits and runs_kernels(frames.device)):
            return False
        from vae_accel.kernels.present import copy_frames, present

        with on_device(frames.device):
            if guard is None:
                present(target, frames, None, *self.frame_range, patch)
            elif self.dtype != torch.uint8:
                copy_frames(target, frames, guard.overflowed)
            else:
                present(target, frames, guard.overflowed, *self.frame_range, patch)
                if any(target.shape[i] < (patch or 1) * frames.shape[i + 1] for i in (1, 2)):
                    guard.see_frames(frames)  # of which a smaller size might skip pixels
        return True

    def reference(self, frames: Tensor) -> Tensor:
        frames = frames.to(torch.promote_types(frames.dtype, torch.float32))
        if self.size is not None:
            frames = F.interpolate(frames, self.size, mode="bilinear")
        if self.dtype != torch.uint8:
            return frames
        low, high = self.frame_range
        levels = (frames - low).mul_(255 / (high - low)).nan_to_num_().clamp_(0, 255).round_()
        return levels.permute(0, 2, 3, 1)
