"""Running a serialised engine on PyTorch's memory and stream."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vae_accel.backends.protocol import Run, Runner
from vae_accel.backends.replay import Replay
from vae_accel.backends.tensorrt.bindings import (
    call_allocating,
    checked,
    create_instance,
    is_rtx,
    library,
    must_allocate_itself,
)
from vae_accel.backends.tensorrt.layers import count_precisions
from vae_accel.errors import BackendError
from vae_accel.shapes import Profile, Shape, chunk_sizes, why_not_taken

_DTYPES = {"FLOAT": torch.float32, "HALF": torch.float16, "BF16": torch.bfloat16}


class Engine:
    """Tensor names, dtypes and profiles are read from the engine itself."""

    def __init__(self, plan: Path, device: torch.device) -> None:
        trt, self._plan, self._device = library(), plan, device
        self._runtime = create_instance("Runtime")
        self._engine = engine = call_allocating(
            partial(self._runtime.deserialize_cuda_engine, plan.read_bytes()),
            f"load {plan}",
            hint=", which is damaged or was built for another version or GPU",
        )
        names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
        self.inputs = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self.dtypes = {name: self._dtype(name) for name in names}
        self.profiles = [
            Profile(*map(tuple, engine.get_tensor_profile_shape(self.inputs[0], i)[::2]))
            for i in range(engine.num_optimization_profiles)
        ]
        if must_allocate_itself(any(-1 in tuple(engine.get_tensor_shape(n)) for n in self.inputs)):
            # An engine with that flag gives no such context, which is the only way to tell.
            call_allocating(engine.create_execution_context, f"run {plan} on this GPU")
        # Contexts run one at a time, so they share their scratch memory.
        self._scratch = torch.empty(engine.device_memory_size_v2, dtype=torch.uint8, device=device)
        self._options: Any = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if is_rtx():
            config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(self._options)
            # By default it would start on slow kernels and compile the fast ones mid-run.
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            self._kernels = config.create_runtime_cache()
            config.set_runtime_cache(self._kernels)
            self._options = config

    def load_kernels(self, saved: bytes) -> None:
        """TensorRT-RTX compiles at run time, and can keep what it compiled."""
        if is_rtx() and saved:
            self._kernels.deserialize(saved)

    def saved_kernels(self) -> bytes:
        return bytes(self._kernels.serialize()) if is_rtx() else b""

    def layers(self) -> Counter[str]:
        inspector = self._engine.create_engine_inspector()
        described = inspector.get_engine_information(library().LayerInformationFormat.JSON)
        return count_precisions(json.loads(described))

    def runner(self, shapes: tuple[Shape, ...], batch: int, results: int = 1) -> Runner:
        """For a latent and its state. A chunk that is too short for every profile is padded."""
        if len(self.inputs) != len(shapes) or len(self.outputs) != results:
            raise BackendError(
                f"expected {self._plan} to have {len(shapes)} input(s) and {results} output(s),"
                f" got {self.inputs} and {self.outputs}"
            )
        if reason := why_not_taken(self.profiles, shapes[0]):
            raise BackendError(f"{self._plan} does not fit: {reason}")
        spans = {i: span for i, p in enumerate(self.profiles) if (span := p.batches(shapes[0]))}
        sizes = chunk_sizes(min(batch, max(span[-1] for span in spans.values())))
        # The least padding, then the profile that was tuned for the nearest size.
        fits = {
            size: min(
                (max(size, span[0]), torch.Size(self.profiles[i].high).numel(), i)
                for i, span in spans.items()
                if size <= span[-1]
            )
            for size in sizes
        }
        longest = max(length for length, _, _ in fits.values())
        buffers = [
            torch.zeros(longest, *shape, dtype=self.dtypes[name], device=self._device)
            for name, shape in zip(self.inputs, shapes, strict=True)
        ]
        contexts = {
            (length, profile): self._bind(profile, [buffer[:length] for buffer in buffers])
            for length, profile in {fit[::2] for fit in fits.values()}
        }

        def step(*inputs: Tensor) -> list[Tensor]:
            size = len(inputs[0])
            length, _, profile = fits[size]
            if length > size:  # what an earlier call left there may not be finite
                for buffer in buffers:
                    buffer[size:length].zero_()
            return [output[:size] for output in contexts[length, profile]()]

        return Runner(Replay(step, buffers, sizes), sizes, layers=self.layers())

    def _bind(self, profile: int, inputs: list[Tensor]) -> Run:
        """A context for each shape, since a CUDA graph freezes it."""
        create_context = partial(self._engine.create_execution_context, self._options)
        context = call_allocating(create_context, "create a context")
        stream = torch.cuda.current_stream(self._device).cuda_stream
        checked(context.set_optimization_profile_async(profile, stream), "choose a profile")
        for name, x in zip(self.inputs, inputs, strict=True):
            checked(
                context.set_input_shape(name, tuple(x.shape)), f"take {list(x.shape)} for {name}"
            )
        context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        outputs = [
            inputs[0].new_empty(tuple(context.get_tensor_shape(name)), dtype=self.dtypes[name])
            for name in self.outputs
        ]
        for name, tensor in zip(self.inputs + self.outputs, inputs + outputs, strict=True):
            checked(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")

        def run() -> list[Tensor]:
            stream = torch.cuda.current_stream(self._device).cuda_stream
            checked(context.execute_async_v3(stream), "run the engine")
            return outputs

        return run

    def _dtype(self, name: str) -> torch.dtype:
        dtype = self._engine.get_tensor_dtype(name).name
        layout = self._engine.get_tensor_format(name).name
        if dtype not in _DTYPES or layout != "LINEAR":
            raise BackendError(
                f"expected {name} of {self._plan} to be dense floating-point, got {layout} {dtype}"
            )
        return _DTYPES[dtype]


def by_batch(runners: dict[int, Runner]) -> Runner:
    """One runner from those of engines with a fixed batch each."""
    largest = runners[max(runners)]
    if len(runners) == 1:
        return largest
    return replace(largest, run=lambda z: runners[len(z)].run(z), batch_sizes=list(runners))
