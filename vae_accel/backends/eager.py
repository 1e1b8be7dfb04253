"""A copy of the decoder. In the decoder's own dtype it is only timed, and the original runs."""

from functools import cache
from pathlib import Path
from typing import override

import torch
from torch import Tensor

from vae_accel.backends.protocol import Backend, Job, Runner
from vae_accel.models.cloning import clone_module
from vae_accel.models.step import as_outputs, placement


def runs_original(job: Job) -> bool:
    return placement(job.step.module, torch.empty(0, dtype=job.dtype))[1] == job.dtype


class Eager(Backend):
    @override
    def why_unavailable(self, device: torch.device) -> None:
        return None

    @override
    def load(self, job: Job, folder: Path) -> Runner:
        dtype = None if runs_original(job) else job.dtype

        @cache  # a decoder that is not timed may be impossible to copy
        def get_runner() -> Runner:
            return eager_runner(
                clone_module(job.step.module, dtype), job.dtype, job.device, job.batch
            )

        return Runner(lambda *inputs: get_runner().run(*inputs), range(1, job.batch + 1))


def eager_runner(
    module: torch.nn.Module, dtype: torch.dtype, device: torch.device, batch: int
) -> Runner:
    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        # Copies, since a decoder may write to its input.
        dense = torch.contiguous_format
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return as_outputs(
                module(*(x.to(device, dtype, copy=True, memory_format=dense) for x in inputs))
            )

    return Runner(run, range(1, batch + 1))


BACKEND = Eager()
