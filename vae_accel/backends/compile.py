"""`torch.compile` on the captured graph, channels-last, in a CUDA graph on NVIDIA GPUs."""

from pathlib import Path
from typing import Any, override

import torch

from vae_accel.backends.protocol import Backend, Job, Runner
from vae_accel.backends.replay import Replay
from vae_accel.graph.program import channels_last
from vae_accel.settings import Settings
from vae_accel.torch_state import uses_async_allocator


def inductor_options(settings: Settings) -> dict[str, Any]:
    """Without Inductor's CUDA graphs, which belong to one thread; `Replay` makes its own."""
    # In a tile with fewer values than threads, one warp could overwrite what another has to read.
    options: dict[str, Any] = {"conv_1x1_as_mm": True, "inplace_buffers": False}
    if settings.use_tensorrt:  # the fallback that owl-wms asks for
        from torch._inductor import list_mode_options

        options |= list_mode_options("max-autotune-no-cudagraphs")
    return options


class Compile(Backend):
    @override
    def why_unavailable(self, device: torch.device) -> str | None:
        from torch._dynamo.eval_frame import is_dynamo_supported

        if not is_dynamo_supported():
            return f"torch {torch.__version__} cannot compile on this version of Python"
        return None

    @override
    def identity(self, settings: Settings) -> dict[str, str]:
        return {"options": str(inductor_options(settings))}

    @override
    def load(self, job: Job, folder: Path) -> Runner:
        program = job.program()
        module = program.module()
        for name, weight in module.named_buffers():
            setattr(module, name, channels_last(weight))
        options = inductor_options(job.settings)
        compiled = torch.compile(module, fullgraph=True, dynamic=False, options=options)
        sizes = sorted({1, job.batch})  # each costs a compilation
        # Inductor's launchers reject the tensors that a capture allocates under that allocator.
        replay = Replay(compiled, job.blank_inputs(), sizes, graphs=not uses_async_allocator())
        return Runner(replay, sizes, program.rewrites)


BACKEND = Compile()
