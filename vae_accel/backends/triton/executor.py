"""Running a lowered program. On a GPU this happens only while its CUDA graphs are recorded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate
from torch.utils.flop_counter import FlopCounterMode

from vae_accel.backends.protocol import Timing
from vae_accel.backends.replay import Stopwatch
from vae_accel.backends.triton.memory import plan_memory
from vae_accel.backends.triton.nodes import inputs_of, results_of
from vae_accel.backends.triton.tuning import Tuner, call
from vae_accel.graph.program import Program, cast_constant, value
from vae_accel.kernels.base import Launcher, Operator
from vae_accel.kernels.launch import compile_in_parallel


@dataclass(frozen=True, eq=False)
class _Kernel:
    """An operator once its weights are packed, so that the full-precision ones can be freed."""

    launcher: Launcher
    results: list[Tensor]
    most_frames: int
    name: str
    weight_count: int
    flops: int

    def __call__(self, *inputs: Tensor, out: Tensor | None = None) -> Tensor | list[Tensor]:
        results = [y[: len(y) * len(inputs[0]) // self.most_frames] for y in self.results]
        results = results if out is None else [out, *results]
        call(self.launcher, results, map(_channels_last, inputs))
        return results if len(results) > 1 else results[0]


def _channels_last(x: Tensor) -> Tensor:
    """Also aligned, which a slice of another tensor need not be."""
    x = x.contiguous(memory_format=torch.channels_last)
    return x.clone() if x.data_ptr() % 16 else x


class Executor:
    """Takes the program over: its operators become kernels, and its constants are cast."""

    def __init__(self, program: Program, tuner: Tuner) -> None:
        self._device = program.device
        self._constants = torch.nn.Module()
        results = plan_memory(program)
        for node in program.graph.nodes:
            if node.op == "get_attr":
                self._constants.register_buffer(node.name, cast_constant(node))
                del node.meta["constant"]
            elif isinstance(op := node.target, Operator):
                weights, flops = sum(map(torch.numel, op.weights())), op.flops(results_of(node)[0])
                launcher, frames = tuner.launcher(node), len(value(inputs_of(node)[0]))
                if op.scratch_elements(results_of(node)[0]):
                    launcher = partial(launcher, scratch=results[node].pop())
                node.target = _Kernel(launcher, results[node], frames, repr(op), weights, flops)
        self._graph = program.copy().graph  # a graph remembers every operator that it ever had

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self._run(fx.Interpreter(self._constants, graph=self._graph), inputs)

    def compile(self, examples: list[list[Tensor]]) -> None:
        if self._device.type == "cuda":
            with compile_in_parallel(self._device):
                for inputs in examples:
                    self(*inputs)

    def profile(self, *inputs: Tensor) -> list[Timing]:
        profiler = _Profiler(self._constants, self._graph)
        self._run(profiler, [torch.randn_like(x) for x in inputs])
        return profiler.timings

    @staticmethod
    def _run(interpreter: fx.Interpreter, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        interpreter.extra_traceback = False
        return interpreter.run(*inputs, enable_io_processing=False)  # type: ignore[no-any-return]


class _Profiler(fx.Interpreter):
    def __init__(self, constants: torch.nn.Module, graph: fx.Graph) -> None:
        super().__init__(constants, graph=graph)
        self.timings: list[Timing] = []
        self._stopwatch = Stopwatch()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        work = partial(target, *args, **kwargs)
        with FlopCounterMode(display=False) as counter:
            result = work()
        tensors: list[Any] = []
        map_aggregate((args, result), tensors.append)
        moved = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))
        if isinstance(target, _Kernel):
            name, flops = target.name, target.flops
            moved += target.weight_count * args[0].element_size()
        elif isinstance(result, Tensor) and hasattr(target, "is_view") and not target.is_view:
            name, flops = target.overloadpacket.__name__, counter.get_total_flops()
        else:
            return result
        size = "x".join(map(str, (result if isinstance(result, Tensor) else result[0]).shape))
        self.timings.append(
            Timing(f"{name} -> {size}", self._stopwatch.milliseconds(work), moved, flops)
        )
        return result
