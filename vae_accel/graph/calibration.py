"""Finding value ranges, and the layers that can be quantized within a PSNR floor."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx

from vae_accel.errors import RangeError
from vae_accel.graph.program import Program, arguments_of, cast_constant, value
from vae_accel.verify import distance

# Other latents will fare a little worse than the calibration's.
_MARGIN_DB = 1.0
_TRIAL_FRAMES = 2

type Ranges = list[float | None]
"""For each layer of a scheme, its largest input, or None if it is to stay in fp16."""


class Emulator(fx.Interpreter):
    """Runs each operator as PyTorch would, rounding its result to the node's dtype."""

    def __init__(self, program: Program, see: Callable[[fx.Node, Any], None] | None = None) -> None:
        super().__init__(torch.nn.Module(), graph=program.graph)
        self.extra_traceback, self._see = False, see

    def run_node(self, n: fx.Node) -> Any:
        result = cast_constant(n) if n.op == "get_attr" else super().run_node(n)
        if isinstance(result, Tensor):
            result = result.to(value(n).dtype)
        if self._see is not None:
            self._see(n, result)
        return result

    def frames(self, latents: Tensor, state: Sequence[Tensor] = ()) -> Tensor:
        """With a state, each latent goes on from the one before, whose errors it inherits."""
        parts = []
        for latent in latents:
            frames, *following = self.run(latent[None], *state)
            state = following if state else ()
            parts.append(frames)
        return torch.cat(parts)


@dataclass(frozen=True)
class Scheme(ABC):
    """A way to quantize some of a program's layers."""

    precision: str

    @abstractmethod
    def layers(self, program: Program) -> list[fx.Node]:
        """Those that it can take. Each one's first argument is its input."""

    @abstractmethod
    def quantize_layers(self, program: Program, ranges: Mapping[fx.Node, float]) -> None: ...

    def quantize(self, program: Program, ranges: Ranges) -> str:
        """Returns a line for the report."""
        layers = zip(self.layers(program), ranges, strict=True)
        chosen = {node: largest for node, largest in layers if largest is not None}
        if not chosen:
            return "A clip's first step stays in fp16"
        self.quantize_layers(program, chosen)
        return (
            f"{len(chosen)} of the {len(ranges)} layers that could run in {self.precision} do;"
            " the rest are fp16"
        )

    def calibrate(
        self, program: Program, latents: Tensor, min_psnr: float, state: Sequence[Tensor] = ()
    ) -> Ranges:
        """All the layers if that keeps the floor, or else the least harmful ones that do."""
        if len(program.results) > 1 and not state:  # every later step would inherit its errors
            return [None] * len(self.layers(program))
        largest = _largest_inputs(program, self.layers(program), latents, state)
        if not largest:
            raise RangeError(f"the decoder has no layer that can run in {self.precision}")
        if not state:  # errors grow with the signal, so the strongest latents decide
            strongest = latents.flatten(1).norm(dim=1).argsort(descending=True)
            latents = latents[strongest[:_TRIAL_FRAMES]]
        expected = Emulator(program).frames(latents, state)

        def only(*layers: int) -> Ranges:
            return [peak if i in layers else None for i, peak in enumerate(largest)]

        def noise(*layers: int) -> float:
            """The error's power, as a share of what the floor allows."""
            self.quantize(trial := program.copy(), only(*layers))
            psnr = distance(Emulator(trial).frames(latents, state), expected).psnr
            return float(10 ** ((min_psnr + _MARGIN_DB - psnr) / 10))

        everything = range(len(largest))
        if noise(*everything) <= 1:
            return only(*everything)
        if state:  # a trial is a whole clip, and the last layers' errors fade soonest
            first = bisect_left(everything, True, 1, key=lambda i: noise(*everything[i:]) <= 1)
            chosen = [*everything[first:]]
        else:  # rounding errors of different layers are independent, so their powers add
            ranked = sorted((noise(i), i) for i in everything)
            totals = accumulate(harm for harm, _ in ranked)
            chosen = [i for (_, i), total in zip(ranked, totals, strict=True) if total <= 1]
        if not chosen:
            raise RangeError(f"no layer can be quantized within a PSNR of {min_psnr:g} dB")
        return only(*chosen)


def _largest_inputs(
    program: Program, layers: list[fx.Node], latents: Tensor, state: Sequence[Tensor]
) -> list[float]:
    seen: dict[fx.Node, list[Tensor]] = {arguments_of(layer)[0]: [] for layer in layers}

    def see(node: fx.Node, result: Any) -> None:
        if node in seen:
            seen[node].append(result.abs().max())

    if not Emulator(program, see).frames(latents, state).isfinite().all():
        raise RangeError("the calibration latents overflow fp16")
    return [torch.stack(seen[arguments_of(layer)[0]]).max().item() for layer in layers]
