"""fp32 arithmetic around constants that are outside fp16's normal range, such as epsilons.

ONNX stores a constant in its operator's dtype, so in fp16 `y / (x + 1e-12)` would divide by zero.
Casting the sum back to fp16 would lose the epsilon too, so fp32 extends to the division.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from vae_accel.graph.program import (
    Program,
    arguments_of,
    aten,
    blank,
    constant,
    named_arguments,
    value,
)

_FP16 = torch.finfo(torch.float16)
_CASTS = (aten.to, aten._to_copy, aten.type_as)
_FILLS = (aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)
_FUSED_NORMS = (aten.group_norm, aten.layer_norm, aten.instance_norm)
_WITH_EPSILON = (
    *(aten.cosine_similarity, aten.pairwise_distance, aten.rms_norm, aten.batch_norm),
    *_FUSED_NORMS,
)
# Those without the `pointwise` tag through which a small value stays small.
_PROPAGATING = (
    *(aten.where, aten.masked_fill, aten.clip, aten.max, aten.min, aten.rsub, aten.square),
    *(aten.sum, aten.mean, aten.amax, aten.amin, aten.repeat, aten.repeat_interleave),
    *(aten.expand, aten.expand_as, aten.reshape, aten.squeeze, aten.unsqueeze, aten.flatten),
    *(aten.permute, aten.transpose, aten.slice, aten.select),
)


def upcast_epsilons(program: Program) -> None:
    """Run each operator with such a constant in fp32, and its elementwise consumers too."""
    # For each node that depends on such a constant: its fp32 form, and whether it is a reciprocal.
    upcast: dict[fx.Node, tuple[fx.Node, bool]] = {}
    for node in program.calls():
        dtype = getattr(value(node), "dtype", None)
        sources = [source for source in node.all_input_nodes if source in upcast]
        if _get_packet(node) in _CASTS:
            if arguments_of(node)[0] in sources and dtype in (torch.float16, torch.float32):
                upcast[node] = upcast[arguments_of(node)[0]]
            continue
        has_epsilon = _has_out_of_range_constant(node)
        if dtype is None or not (has_epsilon or (sources and _is_elementwise(node))):
            continue
        is_reciprocal = any(upcast[source][1] for source in sources)
        ends_region = _get_packet(node) in _WITH_EPSILON or (
            bool(sources) and _applies_normalization(node, sources, is_reciprocal)
        )
        is_reciprocal ^= _inverts_input(node)
        result = wide = node
        if any(_is_fp16(operand) for operand in (node, *node.all_input_nodes)):
            wide = _insert_fp32_copy(program, node, {s: upcast[s][0] for s in sources})
            result = _insert_cast(program, node, wide, dtype)
            program.replace(node, result, "fp32_epsilon" if has_epsilon else None)
        if not ends_region and value(wide).dtype == torch.float32:
            upcast[result] = (wide, is_reciprocal)


def _get_packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _is_fp16(node: fx.Node) -> bool:
    return getattr(value(node), "dtype", None) == torch.float16


def _is_elementwise(node: fx.Node) -> bool:
    """False for the sums of `expose_overflow`, which must read the fp16 value."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (is_pointwise or _get_packet(node) in _PROPAGATING) and "dtype" not in node.kwargs


def _has_out_of_range_constant(node: fx.Node) -> bool:
    if not (_is_elementwise(node) or _get_packet(node) in _FILLS + _WITH_EPSILON):
        return False
    arguments = named_arguments(node)
    if _get_packet(node) == aten.batch_norm:
        variance = constant(arguments["running_var"])
        return variance is None or _is_out_of_range(variance.min().item() + arguments["eps"])
    if _get_packet(node) in _FUSED_NORMS:
        # Runtimes choose these kernels' precision, and fp32 inputs are slow for the usual 1e-6.
        return bool(0 < arguments["eps"] < _FP16.tiny * _FP16.eps)
    if _get_packet(node) == aten.rms_norm and arguments["eps"] is None:
        return True  # the default is fp32's machine epsilon
    if _get_packet(node) in _FILLS:
        return _is_out_of_range(arguments.get("fill_value", arguments.get("s")))
    return any(map(_is_out_of_range, arguments.values()))


def _is_out_of_range(argument: object) -> bool:
    """A tensor is judged by its largest magnitude, so one small element of a bias is in range."""
    tensor = constant(argument)
    if tensor is not None and tensor.is_floating_point() and tensor.numel():
        argument = tensor.abs().max().item()
    if not isinstance(argument, float):
        return False
    return 0 < abs(argument) < _FP16.tiny or _FP16.max < abs(argument) < math.inf


def _inverts_input(node: fx.Node) -> bool:
    if node.target == aten.pow.Tensor_Scalar:
        return bool(arguments_of(node)[1] < 0)
    if _get_packet(node) == aten.div:
        return constant(arguments_of(node)[0]) is not None
    return _get_packet(node) in (aten.rsqrt, aten.reciprocal)


def _applies_normalization(node: fx.Node, sources: list[fx.Node], is_reciprocal: bool) -> bool:
    """Whether it divides an activation by one of `sources`, which gives a result within range."""
    activations = [x for x in node.all_input_nodes if constant(x) is None]
    if _get_packet(node) == aten.div:
        return arguments_of(node)[0] in activations and arguments_of(node)[1] in sources
    return _get_packet(node) == aten.mul and is_reciprocal and len(activations) > len(sources)


def _insert_fp32_copy(program: Program, node: fx.Node, inputs: dict[fx.Node, fx.Node]) -> fx.Node:
    """`inputs` maps some of `node`'s inputs to their fp32 forms."""

    def upcast_input(source: fx.Node) -> fx.Node:
        if source in inputs or not _is_fp16(source):
            return inputs.get(source, source)
        if (tensor := constant(source)) is not None:
            return program.insert_constant(node, tensor, torch.float32)
        return _insert_cast(program, node, source, torch.float32)

    operands = {source: upcast_input(source) for source in node.all_input_nodes}
    args, kwargs = map_arg((node.args, dict(node.kwargs)), operands.__getitem__)
    result: Tensor = value(node)
    if _is_fp16(node):
        result = blank(result.shape, torch.float32)
        kwargs = dict(kwargs) | ({"dtype": torch.float32} if "dtype" in kwargs else {})
    target: Any = node.target
    return program.insert(node, target, *args, val=result, **kwargs)


def _insert_cast(program: Program, before: fx.Node, source: fx.Node, dtype: torch.dtype) -> fx.Node:
    if value(source).dtype == dtype:
        return source
    return program.insert(before, aten._to_copy.default, source, dtype=dtype)
