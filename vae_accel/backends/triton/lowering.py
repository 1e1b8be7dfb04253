"""Replacing ATen operators with ours, one for one."""

import logging

import torch
from torch import fx

from vae_accel.backends.triton.attention import lower_attention
from vae_accel.backends.triton.blocks import lower_blocks
from vae_accel.backends.triton.frames import IN_PLACE, beside_previous, fold_time
from vae_accel.backends.triton.new_frames import lower_growth
from vae_accel.backends.triton.nodes import swap
from vae_accel.graph.nearest import FOLDED, undoubled
from vae_accel.graph.patterns import CONVOLUTIONS, as_bicubic, as_convolution
from vae_accel.graph.program import (
    Program,
    arguments_of,
    aten,
    channels_last,
    constant,
    full_precision,
    is_call,
    named_arguments,
    value,
)
from vae_accel.kernels import grouped, taps
from vae_accel.kernels.dense import Dense
from vae_accel.kernels.group_norm import GroupNorm
from vae_accel.kernels.pointwise import Pointwise
from vae_accel.kernels.upsample import Upsample

logger = logging.getLogger(__name__)

_MIN_HEAD_INPUTS, _MAX_HEAD_OUTPUTS = 16, 12


def lower(program: Program) -> None:
    fold_time(program)
    lower_growth(program)
    lower_blocks(program)
    lower_attention(program)
    for node in program.calls(aten.group_norm.default):
        _lower_group_norm(program, node)
    for node in program.calls(*CONVOLUTIONS):
        if (refusal := _lower_convolution(program, node)) is not None:
            logger.debug("%s stays on the general path: %s", node.name, refusal)
            node.meta["refusal"] = f" ({refusal})"
            if (weight := constant(arguments_of(node)[1])) is not None:
                program.set_weight(node, channels_last(weight))
    for node in program.calls(aten.conv3d.default):
        if (weight := constant(arguments_of(node)[1])) is not None:
            program.set_weight(node, channels_last(weight))
    for node in program.calls(aten.upsample_bicubic2d.vec):
        source = arguments_of(node)[0]
        if (resize := as_bicubic(node)) is not None and resize.doubles:
            swap(program, node, Upsample(), source, name="bicubic doubling as a kernel")
        else:  # PyTorch's kernel is very slow on channels-last tensors
            node.update_arg(0, program.insert(node, aten.contiguous.default, source))


def _lower_group_norm(program: Program, node: fx.Node) -> None:
    found = named_arguments(node)
    given = (found["weight"], found["bias"])
    if value(node).ndim == 4 and all(v is None or constant(v) is not None for v in given):
        weight, bias = (
            torch.full(value(node).shape[1:2], default, device=program.device)
            if vector is None
            else full_precision(vector.meta["constant"])
            for vector, default in zip(given, (1.0, 0.0), strict=True)
        )
        op = GroupNorm(weight, bias, found["num_groups"], found["eps"])
        swap(program, node, op, found["input"], name="GroupNorm as a kernel")


def _is_shortcut(node: fx.Node) -> bool:
    """One that is pixel-shuffled into a sum, which a later fusion takes whole."""
    shuffles = [user for user in node.users if is_call(user, aten.pixel_shuffle.default)]
    return bool(shuffles) and value(node).shape[1] > _MAX_HEAD_OUTPUTS


def _lower_convolution(program: Program, node: fx.Node) -> str | None:
    """Lower the node, or say why not."""
    conv = as_convolution(node)
    if conv is None or conv.size > 3 or (conv.size == 1 and conv.groups > 1):
        return "no kernel for its size, stride or padding"
    outputs, inputs = conv.weight.shape[:2]
    bias = conv.weight.new_zeros(outputs) if conv.bias is None else conv.bias
    if conv.size == 1:
        swap(program, node, Pointwise(conv.weight.flatten(1), conv.bias), conv.source, name=None)
    elif conv.groups == 1 and outputs <= taps.MAX_OUTPUTS and inputs >= _MIN_HEAD_INPUTS:
        products = program.insert(node, Pointwise(taps.tap_weights(conv.weight)), conv.source)
        swap(
            program, node, taps.SumTaps(bias), products, name="head as a product and a shifted sum"
        )
    elif conv.groups == 1 and not _is_shortcut(node):
        small = undoubled(conv.source)
        if (pair := beside_previous(conv.source)) is not None:
            weight = torch.stack(conv.weight.chunk(2, 1)[::-1], 2)
            swap(program, node, Dense(weight, conv.bias), *pair, name=IN_PLACE)
        else:
            dense = Dense(conv.weight, conv.bias, doubles=small is not None)
            swap(program, node, dense, small or conv.source, name=small and FOLDED)
    elif refusal := grouped.why_unsupported(conv.weight, conv.groups):
        return "dense 3x3, on cuDNN" if conv.groups == 1 else refusal
    else:
        op = grouped.GroupedConv(conv.weight, bias)
        swap(program, node, op, conv.source, name="grouped 3x3 as a kernel")
    return None
