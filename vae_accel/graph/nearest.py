"""After a nearest doubling, a 3x3 window sees only 2x2 of the source's pixels.

Adding up the taps that share a pixel gives a transposed convolution with 4/9 of the work.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from vae_accel.graph.matching import uncast
from vae_accel.graph.patterns import Convolution, as_convolution, whole_factors
from vae_accel.graph.program import Program, arguments_of, aten, is_call, value

FOLDED = "nearest doubling folded into its convolution"
_RESIZES = (aten.upsample_nearest2d.vec, aten._upsample_nearest_exact2d.vec)
_SHARED_TAPS = [[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]]


def _combined(weight: Tensor) -> Tensor:
    shared = weight.new_tensor(_SHARED_TAPS)
    return shared @ weight @ shared.T


def subpixel_weights(weight: Tensor) -> Tensor:
    """The same as four 2x2 convolutions, stacked: one for each sub-pixel, in reading order."""
    flipped = _combined(weight).flip(2, 3)
    return torch.cat([flipped[..., a::2, b::2] for a in (0, 1) for b in (0, 1)])


def undoubled(node: fx.Node) -> Any:
    """`x`, if the node is its nearest doubling."""
    doubles = is_call(node, *_RESIZES) and whole_factors(node) == [2, 2]
    return arguments_of(node)[0] if doubles else None


def uncast_nearest(program: Program) -> None:
    """It only copies values, so a trip through fp32 changes nothing."""
    for node in program.calls():
        if (resize := uncast(node)) is not node and is_call(resize, *_RESIZES):
            wide, *settings = arguments_of(resize)
            x = uncast(wide)
            direct = node.args[0] is resize and x is not wide and wide.args[0] is x
            if (
                direct
                and value(x).dtype == value(node).dtype
                and value(wide).itemsize > value(x).itemsize
            ):
                program.replace(node, program.insert(node, resize.target, x, *settings))


def fold_nearest_into_convolutions(program: Program, by_subpixel: bool = False) -> None:
    """TensorRT is faster `by_subpixel`, unless it then quantizes the input four times."""
    for node in program.calls():
        conv = as_convolution(node)
        if conv and (conv.size, conv.groups) == (3, 1) and (x := undoubled(conv.source)):
            if by_subpixel and not program.any_size:
                folded = _by_subpixel(program, node, conv, x)
            else:
                weights = program.insert_weights(
                    node, _combined(conv.weight).transpose(0, 1), conv.bias
                )
                folded = program.insert(
                    node, aten.conv_transpose2d.input, x, *weights, [2, 2], [1, 1]
                )
            program.replace(node, folded, FOLDED)


def _by_subpixel(program: Program, node: fx.Node, conv: Convolution, x: fx.Node) -> fx.Node:
    insert, parts = partial(program.insert, node), []
    for phase, weight in enumerate(subpixel_weights(conv.weight).chunk(4)):
        down, right = divmod(phase, 2)
        padded = insert(aten.constant_pad_nd.default, x, [1 - right, right, 1 - down, down])
        parts.append(
            insert(aten.conv2d.default, padded, *program.insert_weights(node, weight, conv.bias))
        )
    # With the channels last, these two concatenations already lie in the pixels' order.
    rows = [insert(aten.cat.default, parts[i : i + 2], 1) for i in (0, 2)]
    y = insert(aten.permute.default, insert(aten.cat.default, rows, 3), [0, 2, 3, 1])
    _, channels, height, width = value(node).shape
    y = insert(aten.reshape.default, y, [-1, height, width, channels])
    return insert(aten.permute.default, y, [0, 3, 1, 2])
