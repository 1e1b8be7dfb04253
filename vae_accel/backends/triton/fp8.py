"""Dense 3x3s, and the 1x1s on either side of a grouped 3x3, with fp8 inputs and weights.

The residual stream stays in fp16. Scales fold into weights, since LeakyReLU commutes with them.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import override

import torch
from torch import fx

from vae_accel.backends.triton.nodes import (
    inputs_of,
    operator_of,
    operators,
    private_operator,
    with_second_result,
)
from vae_accel.graph.calibration import Scheme
from vae_accel.graph.program import Program, blank, has_one_user, value
from vae_accel.kernels.base import FP8, FP8_MAX
from vae_accel.kernels.dense import Dense
from vae_accel.kernels.group_norm import GroupNorm
from vae_accel.kernels.grouped import GroupedConv
from vae_accel.kernels.pointwise import Pointwise
from vae_accel.kernels.quantize import Quantize
from vae_accel.kernels.rms_norm import RmsNorm
from vae_accel.kernels.upsample import Upsample

# fp8 is floating-point, so room above the calibrated range costs next to no accuracy.
_HEADROOM = 4.0


class Fp8Products(Scheme):
    @override
    def layers(self, program: Program) -> list[fx.Node]:
        dense = [node for node, op in operators(program, Dense) if op.fits_windows()]
        return dense + [
            node
            for node, op in operators(program, Pointwise)
            if op.fits_tiles()
            and (
                private_operator(inputs_of(node)[0], GroupedConv)
                or (has_one_user(node) and operator_of(next(iter(node.users)), GroupedConv))
            )
        ]

    @override
    def quantize_layers(self, program: Program, ranges: Mapping[fx.Node, float]) -> None:
        for node, largest in ranges.items():
            op: Pointwise | Dense = node.target  # type: ignore[assignment]
            source, gain = inputs_of(node)[0], FP8_MAX / (_HEADROOM * max(largest, 1e-6))
            narrow = blank(value(source).shape, FP8)
            has_history = isinstance(op, Dense) and op.past > 0
            if not has_history and (grouped := private_operator(source, GroupedConv)):
                weight, bias = grouped.weight * gain, grouped.bias * gain
                source.target = replace(grouped, weight=weight, bias=bias, fp8_output=True)
                source.meta["val"] = narrow
            elif not has_history and (norm := private_operator(source, GroupNorm)):
                source.target = replace(norm, fp8_gain=torch.tensor(gain, device=program.device))
                source.meta["val"] = narrow
            else:
                cast = Quantize(torch.tensor(gain, device=program.device))
                for i, x in enumerate(inputs_of(node)[: 2 if has_history else 1]):
                    like = blank(value(x).shape, FP8)
                    node.update_arg(i, program.insert(node, cast, x, val=like))
            node.target = replace(op, weight=op.weight / gain)


def fuse_copies(program: Program) -> None:
    """The operator that writes a value writes its fp8 copy too, which saves reading it again."""
    for node, cast in operators(program, Quantize):
        (source,) = inputs_of(node)
        writer = source.target
        if not isinstance(writer, Pointwise | Upsample | RmsNorm):
            continue
        if isinstance(writer, Pointwise) and not writer.can_copy():
            continue
        op = replace(writer, copy_gain=cast.gain)
        _, copy = with_second_result(program, source, op, value(node))
        program.replace(node, copy, "fp8 copy written by an epilogue")
