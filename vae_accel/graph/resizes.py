"""A resize is linear along each axis: `A_H @ x @ A_W.T`, with two constant matrices."""

from typing import Any

import torch
from torch import Tensor, fx

from vae_accel.graph.patterns import as_bicubic, whole_factors
from vae_accel.graph.program import Program, arguments_of, aten, named_arguments, value

_ANTIALIASED = (aten._upsample_bilinear2d_aa.vec, aten._upsample_bicubic2d_aa.vec)
# The products' work grows with the side, so past this a direct resize is cheaper.
_MAX_DOUBLED_SIDE = 1024


def landscape_by_matrices(program: Program) -> None:
    """Bicubic resizes other than doublings, for which back ends have faster forms."""
    for node in program.calls():
        if (resize := as_bicubic(node)) is not None and not resize.doubles:
            _multiply(program, node, "landscape resize as two products")


def antialias_by_matrices(program: Program) -> None:
    for node in program.calls(*_ANTIALIASED):
        _multiply(program, node, "antialiased resize as two products")


def double_by_matrices(program: Program) -> None:
    """Channels last, where both products read memory as it lies."""
    for node in program.calls():
        resize = as_bicubic(node)
        if resize is None or not resize.doubles or program.any_size:
            continue
        _, channels, height, width = value(node).shape
        if max(height, width) <= 2 * _MAX_DOUBLED_SIDE:
            down, across = program.insert_weights(node, _matrix(node, 0), _matrix(node, 1))
            x = program.insert(node, aten.permute.default, resize.source, [0, 2, 3, 1])
            x = program.insert(node, aten.matmul.default, across, x)
            x = program.insert(node, aten.reshape.default, x, [-1, height // 2, width * channels])
            x = program.insert(node, aten.matmul.default, down, x)
            x = program.insert(node, aten.reshape.default, x, [-1, height, width, channels])
            x = program.insert(node, aten.permute.default, x, [0, 3, 1, 2])
            program.replace(node, x, "bicubic doubling as two products")


def plain_nearest(program: Program) -> None:
    """`nearest-exact` exports as a gather of every element in fp32."""
    for node in program.calls(aten._upsample_nearest_exact2d.vec):
        x = arguments_of(node)[0]
        if whole_factors(node):  # the two modes then agree
            x = program.insert(node, aten.upsample_nearest2d.vec, *node.args, **node.kwargs)
        elif program.any_size:
            continue
        else:
            for axis in (0, 1):
                sources = _matrix(node, axis).argmax(1).to(program.device)
                index = program.insert_constant(node, sources, torch.int64)
                x = program.insert(node, aten.index_select.default, x, 2 + axis, index)
        program.replace(node, x, "nearest-exact resize as nearest or a gather")


def _multiply(program: Program, node: fx.Node, name: str) -> None:
    if not program.any_size:
        down, across = program.insert_weights(node, _matrix(node, 0), _matrix(node, 1).T)
        wide = program.insert(node, aten.matmul.default, arguments_of(node)[0], across)
        program.replace(node, program.insert(node, aten.matmul.default, down, wide), name)


def _matrix(node: fx.Node, axis: int) -> Tensor:
    """What the node's own operator makes of an identity, resizing only its rows."""
    found = named_arguments(node)
    side = value(found.pop("input")).shape[2 + axis]
    if found["scale_factors"] is None:
        found["output_size"] = [value(node).shape[2 + axis], side]
    else:
        found["scale_factors"] = [found["scale_factors"][axis], 1.0]
    resize: Any = node.target
    identity = torch.eye(side, dtype=torch.float64, device="cpu")
    return resize(identity[None, None], **found)[0, 0]  # type: ignore[no-any-return]
