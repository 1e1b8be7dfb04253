"""ONNX Runtime, reading and writing PyTorch's memory in place, on CUDA or the CPU."""

import ctypes
import json
import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import torch
from onnx import TensorProto
from torch import Tensor

from vae_accel.backends.lanes import lease_stream
from vae_accel.backends.protocol import Backend, Job, Runner, why_not_importable
from vae_accel.backends.replay import Replay
from vae_accel.errors import BackendError
from vae_accel.onnx.export import export_onnx
from vae_accel.onnx.rewrites import rewrite_for_engine
from vae_accel.settings import Settings
from vae_accel.shapes import Shape, chunk_sizes
from vae_accel.torch_state import is_nvidia, on_device, rest_cpu_threads

_CUDA = "CUDAExecutionProvider"
_GRAPH, _REWRITES = "decoder.onnx", "rewrites.json"
_ELEMENTS = {
    "tensor(float)": (torch.float32, TensorProto.FLOAT),
    "tensor(float16)": (torch.float16, TensorProto.FLOAT16),
    "tensor(bfloat16)": (torch.bfloat16, TensorProto.BFLOAT16),
}


class OnnxRuntime(Backend):
    precisions = ("fp32", "fp16")  # it lacks bf16 kernels for common operators, on CUDA too

    @override
    def why_unavailable(self, device: torch.device) -> str | None:
        extra = "onnxruntime-gpu" if device.type == "cuda" else "onnxruntime"
        remedy = f"install the {extra} extra"
        if sys.version_info >= (3, 15):
            remedy = "it has no build for Python 3.15 yet; use 3.14"
        if reason := why_not_importable("onnxruntime", remedy):
            return reason
        import onnxruntime

        if device.type not in ("cpu", "cuda"):
            return f"it runs on CUDA or the CPU, and the decoder is on {device}"
        if device.type == "cuda" and not is_nvidia(device):
            return "it runs on CUDA or the CPU, and this is a ROCm build of torch"
        if device.type == "cuda" and _CUDA not in onnxruntime.get_available_providers():
            return f"this onnxruntime has no CUDA provider (remove it and {remedy})"
        return None

    @override
    def identity(self, settings: Settings) -> dict[str, str]:
        import onnxruntime

        return {"onnxruntime": onnxruntime.__version__}

    @override
    def build(self, job: Job, folder: Path) -> Runner:
        program = job.program()
        rewrite_for_engine(program, job.settings.rewrites)
        export_onnx(program, folder / _GRAPH)
        (folder / _REWRITES).write_text(json.dumps(program.rewrites))
        return self.load(job, folder)

    @override
    def load(self, job: Job, folder: Path) -> Runner:
        runner = Session(folder / _GRAPH, job.device).runner(job.step.shapes, job.batch)
        return replace(runner, rewrites=json.loads((folder / _REWRITES).read_text()))


class Session:
    def __init__(self, graph: Path, device: torch.device) -> None:
        import onnxruntime

        options, provider = onnxruntime.SessionOptions(), ("CPUExecutionProvider", dict[str, str]())
        options.log_severity_level = 3
        # Its fused int8 kernels would compute something other than what the graph says.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # Its idle threads would take the cores from PyTorch's, which run next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._device = device
        with on_device(device):
            self._stream = lease_stream(self) if device.type == "cuda" else None
        if self._stream is not None:
            onnxruntime.preload_dlls()  # the provider links cuRAND, which torch does not load
            stream = str(self._stream.cuda_stream)
            settings = {"device_id": str(device.index), "user_compute_stream": stream}
            # By default its arena doubles, with memory that PyTorch then cannot have.
            settings |= {"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"}
            provider = (_CUDA, settings)
        self._session = onnxruntime.InferenceSession(graph, options, [provider], enable_fallback=0)
        if provider[0] not in self._session.get_providers():
            raise BackendError(
                "ONNX Runtime could not load its CUDA provider, and has logged the missing library;"
                " install the onnxruntime-gpu extra"
            )
        _SESSIONS.add(self)
        if self._stream is not None:
            weakref.finalize(self, _release_session, self._session, self._stream)

    def runner(self, shapes: tuple[Shape, ...], batch: int) -> Runner:
        def blank(ports: list[Any], shapes: Iterable[Shape]) -> list[Tensor]:
            return [
                torch.zeros(batch, *shape, dtype=_ELEMENTS[port.type][0], device=self._device)
                for port, shape in zip(ports, shapes, strict=True)
            ]

        buffers = blank(self._session.get_inputs(), shapes)
        # Where a graph takes several sizes, only a run tells those of its outputs.
        first = self._run([buffer[:1] for buffer in buffers], None).get_outputs()
        outputs = blank(self._session.get_outputs(), (output.shape()[1:] for output in first))

        def step(*inputs: Tensor) -> list[Tensor]:
            results = [output[: len(inputs[0])] for output in outputs]
            self._run(inputs, results)
            return results

        sizes = chunk_sizes(batch)
        return Runner(Replay(step, buffers, sizes, graphs=False), sizes)

    def _run(self, inputs: Sequence[Tensor], outputs: list[Tensor] | None) -> Any:
        binding = self._session.io_binding()
        for port, tensor in zip(self._session.get_inputs(), inputs, strict=True):
            binding.bind_input(*_describe(port, tensor))
        for i, port in enumerate(self._session.get_outputs()):
            binding.bind_output(*([port.name] if outputs is None else _describe(port, outputs[i])))
        if self._stream is None:
            rest_cpu_threads()
        else:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        # It waits for its stream. An asynchronous run would leave its pinned buffers to the
        # session's destructor, whose callback then aborts as `_release_session` describes.
        self._session.run_with_iobinding(binding)
        return binding


def _release_session(session: object, stream: torch.cuda.Stream) -> None:
    """A run leaves a host callback on `stream`, which shares the session's pinned allocator.

    If the session were freed first, the callback would free that allocator. CUDA forbids
    `cudaFreeHost` in a callback, and ONNX Runtime then aborts the process.
    """
    stream.synchronize()


def _leak_sessions() -> None:
    """Freeing a session joins its threads, which a forked child does not have."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


_SESSIONS = weakref.WeakSet[Session]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_sessions)


def _describe(port: Any, tensor: Tensor) -> tuple[object, ...]:
    place = (tensor.device.type, tensor.device.index or 0)
    return (port.name, *place, _ELEMENTS[port.type][1], tuple(tensor.shape), tensor.data_ptr())


BACKEND = OnnxRuntime()
