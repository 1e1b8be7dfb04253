"""Lowering self-attention over a frame's normalised pixels, with one head.

Its four projections then fold into two: the keys' into the queries', the values' into the output's.
"""

import operator
from typing import Any, cast

import torch
from torch import Tensor, fx

from vae_accel.graph.matching import match
from vae_accel.graph.patterns import as_convolution
from vae_accel.graph.program import (
    Program,
    arguments_of,
    aten,
    constant,
    is_call,
    value,
)
from vae_accel.kernels.attention import Attention


def _swapped(pattern: object) -> tuple[Any, ...]:
    return (aten.transpose.int, pattern, 1, 2)


def _projected(pattern: object, name: str) -> tuple[Any, ...]:
    return (aten.linear.default, pattern, f"${name} weight", f"${name} bias")


_HEADS = (
    _swapped((aten.reshape.default, _projected(_swapped("$normed"), name), f"${name} shape"))
    for name in "qkv"
)
_MIXED = (aten.scaled_dot_product_attention.default, *_HEADS)
_OUTPUT = _projected((aten.reshape.default, _swapped(_MIXED), "$merged"), "o")
_ATTENDED = (aten.reshape.default, (aten.transpose.int, _OUTPUT, -1, -2), "$shape")
_FLATTENED = _swapped(_swapped((aten.reshape.default, "$x", "$shape")))
_PIXELS = (aten.permute.default, (aten.reshape.default, "$qkv", "$rows"), [0, 1, 3, 2])
_THIRDS = ((operator.getitem, (aten.chunk.default, _PIXELS, 3, -1), i) for i in range(3))
_SQUEEZED = (aten.squeeze.dim, (aten.scaled_dot_product_attention.default, *_THIRDS), 1)
_FROM_ONE_PROJECTION = (
    aten.reshape.default,
    (aten.permute.default, _SQUEEZED, [0, 2, 1]),
    "$shape",
)

type _Layer = tuple[Tensor, Tensor]


def lower_attention(program: Program) -> None:
    _lower_with_linear_layers(program)
    _lower_with_convolutions(program)


def _lower_with_linear_layers(program: Program) -> None:
    for node in program.calls(aten.reshape.default):
        found = match(node, _ATTENDED)
        if found is None or not is_call(normed := found["$normed"], aten.group_norm.default):
            continue
        flattened, *settings = arguments_of(normed)
        x = (match(flattened, _FLATTENED) or {}).get("$x")
        layers = [_layer(found, name) for name in "qkvo"]
        if x is None or None in layers or not _has_one_head(found, x, node):
            continue
        keys = program.insert(node, aten.group_norm.default, x, *settings, **normed.kwargs)
        _fold(program, node, keys, *filter(None, layers))


def _lower_with_convolutions(program: Program) -> None:
    for node in program.calls(aten.conv2d.default):
        last = as_convolution(node)
        found = last and match(last.source, _FROM_ONE_PROJECTION)
        if not (last and found and (first := as_convolution(found["$qkv"]))):
            continue
        if any((c.size, c.groups) != (1, 1) or c.bias is None for c in (first, last)):
            continue
        x, mixed = value(first.source), value(last.source)
        rows = [len(x), 1, 3 * x.shape[1]]
        if (x.shape, x.dtype, rows) == (mixed.shape, mixed.dtype, found["$rows"][:-1]):
            joint, output = (
                (conv.weight.flatten(1).double(), cast(Tensor, conv.bias).double())
                for conv in (first, last)
            )
            if len(joint[0]) == rows[2]:
                thirds = zip(joint[0].chunk(3), joint[1].chunk(3), strict=True)
                _fold(program, node, first.source, *thirds, output)


def _fold(program: Program, node: fx.Node, keys: fx.Node, *layers: _Layer) -> None:
    (wq, bq), (wk, _), (wv, bv), (wo, bo) = layers
    # The keys' bias shifts all of a query's scores alike, and its weights add up to one.
    wk = wk.T * len(wk) ** -0.5
    queries = _pointwise(program, node, keys, wk @ wq, wk @ bq)
    mixed = program.insert(node, Attention(), queries, keys, val=value(keys))
    result = _pointwise(program, node, mixed, wo @ wv, wo @ bv + bo)
    program.replace(node, result, "attention with its projections folded")


def _has_one_head(found: dict[str, Any], x: fx.Node, result: fx.Node) -> bool:
    frames = value(x)
    if frames.ndim != 4 or (frames.shape, frames.dtype) != (
        value(result).shape,
        value(result).dtype,
    ):
        return False
    count, channels, pixels = frames.flatten(2).shape

    def fits(name: str, *shape: int) -> bool:
        sizes = (value(size) if isinstance(size, fx.Node) else size for size in found[name])
        return bool(frames.reshape(*sizes).shape == shape)

    return (
        value(found["$normed"]).shape == (count, channels, pixels)
        and all(value(found[f"${name} weight"]).shape == (channels, channels) for name in "qkvo")
        and all(fits(f"${name} shape", count, pixels, 1, channels) for name in "qkv")
        and fits("$merged", count, pixels, channels)
    )


def _layer(found: dict[str, Any], name: str) -> _Layer | None:
    weight, bias = constant(found[f"${name} weight"]), constant(found[f"${name} bias"])
    return None if weight is None or bias is None else (weight.double(), bias.double())


def _pointwise(program: Program, at: fx.Node, x: fx.Node, weight: Tensor, bias: Tensor) -> fx.Node:
    dtype = torch.promote_types(value(x).dtype, torch.float32)
    weights = program.insert_weights(at, weight[..., None, None].to(dtype), bias.to(dtype))
    return program.insert(at, aten.conv2d.default, x, *weights)
