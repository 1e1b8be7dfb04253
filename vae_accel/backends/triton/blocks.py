"""Lowering what takes many ATen operators to spell: RMSNorm, gates and linear attention."""

import operator
import sys
from typing import Any

import torch
from torch import Tensor, fx

from vae_accel.backends.triton.nodes import swap
from vae_accel.graph.matching import match, uncast
from vae_accel.graph.patterns import as_convolution
from vae_accel.graph.program import (
    Program,
    arguments_of,
    aten,
    constant,
    full_precision,
    is_call,
    named_arguments,
    value,
)
from vae_accel.kernels import linear_attention, rms_norm
from vae_accel.kernels.gated import GatedDepthwise
from vae_accel.shapes import Shape

_LAST, _FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def _chunk(index: int, chunks: int, axis: int) -> tuple[Any, ...]:
    return (operator.getitem, (aten.chunk.default, "$whole", chunks, axis), index)


_GATE = (aten.mul.Tensor, _chunk(0, 2, 1), (aten.silu.default, _chunk(1, 2, 1)))
_MEAN_SQUARE = (aten.mean.dim, (aten.pow.Tensor_Scalar, "$x", 2), [-1], True)
_NORMALISED = (aten.mul.Tensor, "$x", (aten.rsqrt.default, (aten.add.Tensor, _MEAN_SQUARE, "$eps")))
_LENGTH = (aten.clamp_min.default, (aten.linalg_vector_norm.default, "$x", 2, [1], True), "$floor")
_UNIT = (aten.div.Tensor, "$x", (aten.expand_as.default, _LENGTH, "$x"))
_VALUES = (aten.pad.default, _chunk(2, 3, 2), [0, 0, 0, 1], "constant", 1)
_KEYS = (aten.transpose.int, (aten.relu.default, _chunk(1, 3, 2)), -1, -2)
_MIXED = (
    aten.matmul.default,
    (aten.matmul.default, _VALUES, _KEYS),
    (aten.relu.default, _chunk(0, 3, 2)),
)
_TOTAL = (aten.add.Tensor, (aten.slice.Tensor, _MIXED, 2, -1, sys.maxsize), "$eps")
_ATTENDED = (
    aten.reshape.default,
    (aten.div.Tensor, (aten.slice.Tensor, _MIXED, 2, 0, -1), _TOTAL),
    "$shape",
)


def lower_blocks(program: Program) -> None:
    """In graph order, so that each rule sees its input with the channels' moves cancelled."""
    for node in program.calls():
        for rule in (
            _cancel_moves,
            _linear,
            _concatenation,
            _rms_norm,
            _unit_norm,
            _gate,
            _linear_attention,
        ):
            if node.users:
                rule(program, node)


def _order(node: Any) -> list[int] | None:
    """The axes of a permutation of four."""
    if not is_call(node, aten.movedim.int, aten.permute.default):
        return None
    source, *axes = arguments_of(node)
    if value(source).ndim != 4:
        return None
    moved = node.target(torch.empty(0, 1, 2, 3, device="meta"), *axes)
    return list(moved.shape)


def _unmoved(node: Any) -> Any:
    """`x`, if the node is `x` with its channels moved last."""
    return arguments_of(node)[0] if _order(node) == _LAST else None


def _replace_moved(program: Program, node: fx.Node, result: fx.Node, name: str | None) -> None:
    program.replace(node, program.insert(node, aten.permute.default, result, _LAST), name)


def _cancel_moves(program: Program, node: fx.Node) -> None:
    if _order(node) == _FIRST and (x := _unmoved(arguments_of(node)[0])):
        program.replace(node, x)


def _linear(program: Program, node: fx.Node) -> None:
    if is_call(node, aten.linear.default):
        found = named_arguments(node)
        x, weight, bias = (
            _unmoved(found["input"]),
            constant(found["weight"]),
            constant(found["bias"]),
        )
        if (
            x
            and weight is not None
            and weight.ndim == 2
            and (bias is None) == (found["bias"] is None)
        ):
            weights = program.insert_weights(node, weight[..., None, None], bias)
            conv = program.insert(node, aten.conv2d.default, x, *weights)
            _replace_moved(program, node, conv, "linear layer as a 1x1")


def _concatenation(program: Program, node: fx.Node) -> None:
    """Queries, keys and values from one product."""
    if not is_call(node, aten.cat.default) or named_arguments(node)["dim"] not in (3, -1):
        return
    parts = [_unmoved(part) for part in arguments_of(node)[0]]
    convs = [conv for part in parts if part and (conv := as_convolution(part))]
    if len(convs) == len(parts) and all(
        conv.bias is None and (conv.source, conv.size, conv.groups) == (convs[0].source, 1, 1)
        for conv in convs
    ):
        (weight,) = program.insert_weights(node, torch.cat([conv.weight for conv in convs]))
        merged = program.insert(node, aten.conv2d.default, convs[0].source, weight)
        _replace_moved(program, node, merged, "1x1s of one input merged")


def _rms_norm(program: Program, node: fx.Node) -> None:
    if is_call(node, aten.rms_norm.default):
        found = named_arguments(node)
        if len(found["normalized_shape"]) != 1 or found["eps"] is None:
            return
        moved, eps, scale = found["input"], found["eps"], found["weight"]
    elif node.target == aten.mul.Tensor and (found := match(node, _NORMALISED) or {}):
        moved, eps, scale = found["$x"], found["$eps"], None
    else:
        return
    x = _unmoved(moved)
    if not x or not isinstance(eps, float) or value(x).shape[1] > rms_norm.MAX_CHANNELS:
        return
    shape = value(x).shape[1:2]
    weight = torch.ones(shape, dtype=torch.float64, device=program.device)
    if scale is not None:
        if (vector := _vector(scale, shape)) is None:
            return
        weight = weight * vector
    node, weight, bias = _through_affine(node, weight, shape)
    if value(node).dtype == value(x).dtype:
        normed = program.insert(node, rms_norm.RmsNorm(weight, bias, eps), x, val=value(x))
        _replace_moved(program, node, normed, "RMSNorm as a kernel")


def _unit_norm(program: Program, node: fx.Node) -> None:
    """`F.normalize` across the channels, whose floor only matters for a pixel of zeros."""
    if node.target != aten.div.Tensor or not (found := match(node, _UNIT)):
        return
    x, floor = found["$x"], found["$floor"]
    if value(x).ndim != 4 or not (isinstance(floor, float) and floor <= 1e-12):
        return
    channels = value(x).shape[1]
    weight = torch.full((channels,), channels**-0.5, dtype=torch.float64, device=program.device)
    node, weight, bias = _through_affine(node, weight, (channels, 1, 1))
    if value(node).dtype == value(x).dtype and channels <= rms_norm.MAX_CHANNELS:
        op = rms_norm.RmsNorm(weight, bias, floor**2 / channels)
        swap(program, node, op, x, name="RMSNorm as a kernel")


def _through_affine(node: fx.Node, weight: Tensor, shape: Shape) -> tuple[fx.Node, Tensor, Tensor]:
    """Past casts, and a scale and shift in any spelling, whose constants have `shape`."""
    bias = torch.zeros_like(weight)
    while len(node.users) == 1:
        (user,) = node.users
        if is_call(user, aten.mul.Tensor, aten.add.Tensor) and not user.kwargs:
            others = [_vector(other, shape) for other in user.args if other is not node]
            if len(others) != 1 or (vector := others[0]) is None:
                break
            if user.target == aten.mul.Tensor:
                weight, bias = weight * vector, bias * vector
            else:
                bias = bias + vector
        elif uncast(user) is user:
            break
        node = user
    return node, weight, bias


def _vector(node: object, shape: Shape) -> Tensor | float | None:
    if isinstance(node, int | float):
        return node
    found = constant(node)
    if found is None or found.shape not in (shape, (1, *shape)):
        return None
    return full_precision(found).flatten()


def _gate(program: Program, node: fx.Node) -> None:
    if node.target != aten.mul.Tensor or not (found := match(node, _GATE)):
        return
    conv = as_convolution(found["$whole"])
    if conv is None or value(conv.source).dtype != value(node).dtype:
        return
    if conv.weight.shape == (conv.groups, 1, 3, 3) == (2 * value(node).shape[1], 1, 3, 3):
        bias = conv.weight.new_zeros(conv.groups) if conv.bias is None else conv.bias
        op = GatedDepthwise(conv.weight, bias)
        swap(program, node, op, conv.source, name="gated depthwise 3x3 as a kernel")


def _linear_attention(program: Program, node: fx.Node) -> None:
    if node.target != aten.reshape.default or not (found := match(node, _ATTENDED)):
        return
    if not (split := match(found["$whole"], (aten.reshape.default, "$x", "$shape"))):
        return
    x, heads, result = split["$x"], value(found["$whole"]), value(node)
    if value(x).ndim != 4 or heads.ndim != 4 or value(x).dtype != result.dtype:
        return
    frames, channels, height, width = value(x).shape
    if (
        heads.shape[2] / 3 in linear_attention.HEAD_SIZES
        and heads.shape[::3] == (frames, height * width)
        and result.shape == (frames, channels // 3, height, width)
        and isinstance(found["$eps"], float)
    ):
        op = linear_attention.LinearAttention(heads.shape[2] // 3, found["$eps"])
        swap(program, node, op, x, name="linear attention as a kernel")
