"""Folding activations and sums into the operator beside them, which always saves a pass."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from vae_accel.backends.triton.nodes import (
    inputs_of,
    operator_of,
    operators,
    private_operator,
    swap,
    with_second_result,
)
from vae_accel.graph.patterns import as_channel_repeat, as_convolution, as_sum
from vae_accel.graph.program import (
    Program,
    arguments_of,
    aten,
    blank,
    has_one_user,
    is_call,
    named_arguments,
    value,
)
from vae_accel.kernels.dense import Dense
from vae_accel.kernels.group_norm import GroupNorm
from vae_accel.kernels.grouped import GroupedConv
from vae_accel.kernels.moments import tile_count
from vae_accel.kernels.pointwise import Pointwise
from vae_accel.kernels.rms_norm import RmsNorm
from vae_accel.kernels.subpixels import SortSubpixels, sort_subpixels

# About what a GPU multiplies while it moves a byte.
_FLOPS_A_BYTE = 350
_LARGE_ELEMENTS = 1 << 27
_ACTIVATIONS: dict[object, str] = {aten.silu.default: "silu", aten.relu.default: "relu"}


def fuse(program: Program) -> None:
    fold_shortcuts_into_doublings(program)
    fuse_leaky_relus(program)
    fuse_repeated_shortcuts(program)
    fuse_residuals(program)
    fuse_sums(program)
    fuse_silus(program)
    fuse_activations(program)


def fold_shortcuts_into_doublings(program: Program) -> None:
    """A 1x1 on a doubling's result reads the small input instead, so the large one dies sooner."""
    for node, op in operators(program, Pointwise):
        source = inputs_of(node)[0]
        conv = operator_of(source, Dense)
        if not (conv and conv.doubles and op.is_plain) or has_one_user(source):
            continue
        outputs, middle = op.weight.shape
        flops, moved = 8 * conv.weight.shape[1] * outputs, 2 * (middle + outputs)
        large = value(source)[0].numel() > _LARGE_ELEMENTS
        if large and outputs < middle and flops <= _FLOPS_A_BYTE * moved:
            bias = op.bias if conv.bias is None else F.linear(conv.bias, op.weight, op.bias)
            weight = torch.tensordot(op.weight.double(), conv.weight.double(), 1).to(op.weight)
            folded = Dense(weight, bias, doubles=True)
            swap(program, node, folded, *inputs_of(source), name="1x1 folded into its doubling")


def fuse_leaky_relus(program: Program) -> None:
    """Into the store of the grouped convolution before, or else the load of the one after."""
    name = "LeakyReLU inside a grouped 3x3"
    for node in program.calls(aten.leaky_relu.default):
        source, slope = arguments_of(node)[0], _slope(node)
        op = private_operator(source, GroupedConv)
        if slope and op and op.slope_after is None:
            swap(program, node, replace(op, slope_after=slope), *inputs_of(source), name=name)
    for node, op in operators(program, GroupedConv):
        (source,) = inputs_of(node)
        if (slope := _slope(source)) and has_one_user(source):
            swap(program, node, replace(op, slope_before=slope), inputs_of(source)[0], name=name)


def _slope(node: fx.Node) -> float | None:
    """The slope of a LeakyReLU that equals `max(x, slope * x)`."""
    if not is_call(node, aten.leaky_relu.default):
        return None
    slope = float(named_arguments(node)["negative_slope"])
    return slope if 0 < slope <= 1 else None


def fuse_repeated_shortcuts(program: Program) -> None:
    """DC-AE's shortcut only picks channels, which the doubling beside it does for free."""
    for node in program.calls(aten.add.Tensor):
        for branch, addend in as_sum(node):
            op = private_operator(branch, Dense)
            if not (op and op.doubles and is_call(addend, aten.pixel_shuffle.default)):
                continue
            repeat, (x, *others) = as_channel_repeat(inputs_of(addend)[0]), inputs_of(branch)
            if repeat and repeat.interleaved and repeat.source is x and not (others or op.shortcut):
                name = "shortcut folded into a doubling"
                swap(program, node, replace(op, shortcut=True), x, name=name)
                break


def fuse_residuals(program: Program) -> None:
    for node in program.calls(aten.add.Tensor):
        for branch, addend in as_sum(node):
            op = private_operator(branch, Dense) or private_operator(branch, RmsNorm)
            if op is not None and not op.residual:
                fused = replace(op, residual=True)
                swap(
                    program, node, fused, *inputs_of(branch), addend, name="residual in an epilogue"
                )
                break


def fuse_activations(program: Program) -> None:
    for node in program.calls(*_ACTIVATIONS):
        (source,) = inputs_of(node)
        op = (
            private_operator(source, Dense)
            or private_operator(source, GroupNorm)
            or private_operator(source, RmsNorm)
        )
        if op is not None and op.activation is None:
            fused = replace(op, activation=_ACTIVATIONS[node.target])
            swap(program, node, fused, *inputs_of(source), name="activation in an epilogue")


def fuse_moments(program: Program) -> None:
    """A convolution hands a GroupNorm the moments of its result, and its bias if it can."""
    for node, norm in operators(program, GroupNorm):
        (source,) = inputs_of(node)
        if (conv := operator_of(source, Dense)) is None:
            continue
        if has_one_user(source) and not conv.residual and conv.activation is None:
            norm, conv = replace(norm, offset=conv.bias), replace(conv, bias=None)
        frames, channels = value(source).shape[:2]
        slots = tile_count(*value(inputs_of(source)[0]).shape[2:]) * (4 if conv.doubles else 1)
        extra = blank((frames, 3 * channels, slots, 1), torch.float32)
        result, moments = with_second_result(program, source, replace(conv, moments=True), extra)
        swap(program, node, norm, result, moments, name="GroupNorm's moments in an epilogue")


def fuse_sums(program: Program) -> None:
    """A residual or a pixel-shuffled shortcut joins the 1x1 convolution that it is added to."""
    for node in program.calls(aten.add.Tensor):
        for branch, addend in as_sum(node):
            op = private_operator(branch, Pointwise)
            if op is None or op.shortcut:
                continue
            if (shuffled := _shuffled_source(addend)) is not None:
                shortcut, bias = _sorted(program, shuffled, node)
                fused = replace(op, shortcut=True, shortcut_bias=bias)
                swap(
                    program,
                    node,
                    fused,
                    *inputs_of(branch),
                    shortcut,
                    name="shortcut in an epilogue",
                )
                break
            if not op.residual:
                fused = replace(op, residual=True)
                swap(
                    program, node, fused, *inputs_of(branch), addend, name="residual in an epilogue"
                )
                break


def _shuffled_source(node: fx.Node) -> Any:
    """`x`, if the node is `pixel_shuffle(x, 2)` or that repeated across the channels."""
    if (repeat := as_channel_repeat(node)) and not repeat.interleaved and has_one_user(node):
        node = repeat.source
    if is_call(node, aten.pixel_shuffle.default) and arguments_of(node)[1] == 2:
        return arguments_of(node)[0] if len(node.users) == 1 else None
    return None


def _sorted(program: Program, source: fx.Node, before: fx.Node) -> tuple[fx.Node, Tensor | None]:
    """`source` sorted by sub-pixel, less any bias that is left for its reader to add.

    A convolution sorts for free, through its weights, and cuDNN would spend a pass on the bias.
    """
    conv = as_convolution(source)
    if conv is None or conv.groups > 1 or not has_one_user(source):
        return program.insert(before, SortSubpixels(), source), None
    weight = sort_subpixels(conv.weight, 0).contiguous(memory_format=torch.channels_last)
    taps = program.insert_constant(source, weight, value(source).dtype)
    padding = [conv.size // 2] * 2
    node = program.insert(source, aten.conv2d.default, conv.source, taps, None, [1, 1], padding)
    node.meta = source.meta.copy()
    return node, None if conv.bias is None else sort_subpixels(conv.bias, 0)


def fuse_silus(program: Program) -> None:
    for node in program.calls(aten.silu.default):
        (source,) = inputs_of(node)
        if (op := private_operator(source, Pointwise)) and not op.silu:
            swap(
                program,
                node,
                replace(op, silu=True),
                *inputs_of(source),
                name="SiLU in an epilogue",
            )
