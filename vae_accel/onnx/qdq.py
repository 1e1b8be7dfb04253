"""fp8 and int8 as explicit QuantizeLinear and DequantizeLinear pairs around a layer's operands."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20
from torch import Tensor, fx

from vae_accel.graph.calibration import Scheme
from vae_accel.graph.patterns import CONVOLUTIONS
from vae_accel.graph.program import Program, arguments_of, aten, constant, named_arguments, value

_LARGEST = {"fp8": 448.0, "int8": 127.0}
# Room above the calibrated range is next to free in fp8, and costs int8 a bit for each doubling.
HEADROOM = {"fp8": 4.0, "int8": 2.0}
_MIN_CHANNELS = 32


@torch.library.custom_op("vae_accel::rounded", mutates_args=())
def rounded(x: Tensor, scale: Tensor, precision: str) -> Tensor:
    """What a pair computes. `scale` is one number, or one for each index of the first axis."""
    scale = scale.float().view(-1, *[1] * (x.ndim - 1))
    if precision == "int8":
        return ((x / scale).round().clamp(-128, 127) * scale).to(x.dtype)
    levels = (x / scale).clamp(-_LARGEST["fp8"], _LARGEST["fp8"]).to(torch.float8_e4m3fn)
    return (levels.float() * scale).to(x.dtype)


rounded.register_fake(lambda x, scale, precision: torch.empty_like(x))


def _pair(x: Any, scale: Any, precision: str) -> Any:
    dtype = torch.int8 if precision == "int8" else torch.float8_e4m3fn
    op: Any = opset20
    zero = op.Constant(value=ir.tensor(torch.zeros(tuple(scale.shape), dtype=dtype)))
    return op.DequantizeLinear(op.QuantizeLinear(x, scale, zero, axis=0), scale, zero, axis=0)


TRANSLATIONS: dict[Any, Any] = {torch.ops.vae_accel.rounded.default: _pair}


class Pairs(Scheme):
    """Dense convolutions. Narrow and grouped ones have no fast kernels.

    With pairs on its linear layers, TensorRT-RTX gives Stable Diffusion's VAE frames of NaNs.
    """

    def layers(self, program: Program) -> list[fx.Node]:
        return [
            node
            for node in program.calls(*CONVOLUTIONS, aten.conv3d.default)
            if (weight := constant(arguments_of(node)[1])) is not None
            and value(node).dtype == torch.float16
            and named_arguments(node)["groups"] == 1
            and all(size >= _MIN_CHANNELS and size % 16 == 0 for size in weight.shape[:2])
        ]

    def quantize_layers(self, program: Program, ranges: Mapping[fx.Node, float]) -> None:
        def pair(x: fx.Node, largest: Tensor, before: fx.Node) -> fx.Node:
            scale = (largest / _LARGEST[self.precision]).clamp_min(torch.finfo(torch.half).tiny)
            (stored,) = program.insert_weights(before, scale)
            target = torch.ops.vae_accel.rounded.default
            return program.insert(before, target, x, stored, self.precision, val=value(x))

        inputs: dict[fx.Node, fx.Node] = {}
        for node, largest in ranges.items():
            x, weight = arguments_of(node)[:2]
            if x not in inputs:
                inputs[x] = pair(x, torch.tensor(HEADROOM[self.precision] * largest), node)
            node.update_arg(0, inputs[x])
            node.update_arg(
                1, pair(weight, weight.meta["constant"].flatten(1).abs().amax(1).float(), node)
            )
