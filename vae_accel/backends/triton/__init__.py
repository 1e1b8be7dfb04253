"""Our own kernels, with every other operator running as it is inside the same CUDA graph."""

from pathlib import Path
from typing import override

import torch

from vae_accel.backends.protocol import Backend, Job, Runner, why_not_importable
from vae_accel.settings import Settings
from vae_accel.torch_state import get_non_nvidia_reason


class Triton(Backend):
    precisions = ("fp32", "fp16", "bf16", "fp8")

    @override
    def why_unavailable(self, device: torch.device) -> str | None:
        if reason := why_not_importable("triton", "it comes with CUDA builds of torch on Linux"):
            return reason
        import triton

        if device.type == "cpu" and triton.knobs.runtime.interpret:
            return None
        if reason := get_non_nvidia_reason(device):  # the kernels contain PTX
            return reason
        if (found := torch.cuda.get_device_capability(device)) < (8, 0):
            return f"it needs compute capability 8.0, got {found[0]}.{found[1]}"
        return None

    @override
    def identity(self, settings: Settings) -> dict[str, str]:
        import triton

        return {"triton": triton.__version__}

    @override
    def load(self, job: Job, folder: Path) -> Runner:
        from vae_accel.backends.triton.assemble import assemble

        return assemble(job, folder)


BACKEND = Triton()
