"""A short search among each operator's configurations, compiled in parallel."""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from vae_accel.backends.replay import Stopwatch
from vae_accel.backends.triton.nodes import inputs_of, results_of
from vae_accel.errors import BackendError, summarize
from vae_accel.graph.program import value
from vae_accel.kernels.base import Gpu, Launcher, Operator
from vae_accel.kernels.launch import compile_in_parallel

logger = logging.getLogger(__name__)


def call(launcher: Launcher, results: Iterable[Tensor], inputs: Iterable[Tensor]) -> None:
    out, *copies = results
    launcher(out, *inputs, **dict(zip(["copy"], copies, strict=False)))


class Tuner:
    """`timings` has the best configuration and its time for each kind of call, and is added to."""

    def __init__(self, device: torch.device, timings: dict[str, Any]) -> None:
        self.device, self.gpu, self._timings = device, Gpu.of(device), timings

    def measure(self, nodes: Iterable[fx.Node]) -> None:
        unknown = {key: node for node in nodes if (key := _signature(node)) not in self._timings}
        if self.device.type != "cuda":  # the interpreter's times mean nothing
            for key, node in unknown.items():
                self._timings[key] = {"config": repr(self._configs(node)[0]), "ms": 0.0}
            return
        with compile_in_parallel(self.device):
            for node in unknown.values():
                for _, trial in self._trials(node):
                    with suppress(Exception):  # it fails again below, where the reason is kept
                        trial()
        stopwatch = Stopwatch()
        for key, node in unknown.items():
            best: dict[str, Any] = {"ms": math.inf}
            for config, trial in self._trials(node):
                try:
                    trial()
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    best.setdefault("failure", summarize(error))
                    logger.debug("%s cannot run as %s: %s", key, config, summarize(error))
                    continue
                milliseconds = stopwatch.milliseconds(trial)
                logger.debug("%s as %s: %.3f ms", key, config, milliseconds)
                if milliseconds < best["ms"]:
                    best = {"config": repr(config), "ms": milliseconds}
            self._timings[key] = best

    def cost(self, nodes: Iterable[fx.Node]) -> float:
        return sum(float(self._timings[_signature(node)]["ms"]) for node in nodes)

    def launcher(self, node: fx.Node) -> Launcher:
        best = self._timings[_signature(node)]
        if "config" not in best:
            raise BackendError(f"{node.target} cannot run ({best['failure']})")
        return self._prepare(
            node, next(c for c in self._configs(node) if repr(c) == best["config"])
        )

    def _configs(self, node: fx.Node) -> list[object]:
        return list(_operator(node).configs(self.gpu, *_out_and_x(node)))

    def _prepare(self, node: fx.Node, config: object) -> Launcher:
        return _operator(node).prepare(config, self.gpu, *_out_and_x(node))

    def _trials(self, node: fx.Node) -> Iterable[tuple[object, Callable[[], None]]]:
        # Random values, since a GPU draws less power on zeros and runs faster than it would.
        generator = torch.Generator(self.device)

        def noise(like: Tensor) -> Tensor:
            layout = torch.channels_last
            tensor = torch.empty(
                like.shape, dtype=torch.half, device=self.device, memory_format=layout
            )
            return tensor.normal_(generator=generator).to(like.dtype)

        results = [noise(result) for result in results_of(node)]
        inputs = [noise(value(source)) for source in inputs_of(node)]
        if (overwritten := _operator(node).overwritten_input) is not None:
            inputs[overwritten] = results[0]
        for config in self._configs(node):
            yield config, partial(call, self._prepare(node, config), results, inputs)


def _operator(node: fx.Node) -> Operator:
    return node.target  # type: ignore[return-value]


def _out_and_x(node: fx.Node) -> tuple[Tensor, Tensor]:
    return results_of(node)[0], value(inputs_of(node)[0])


def _signature(node: fx.Node) -> str:
    tensors = (*map(value, inputs_of(node)), *results_of(node))
    return f"{node.target} {' '.join(f'{t.dtype}{list(t.shape)}' for t in tensors)}"
