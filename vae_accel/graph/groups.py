"""Narrow groups leave most of a matrix tile empty. Merged block-diagonally, they fill it."""

import torch
from torch import Tensor

from vae_accel.graph.patterns import as_convolution
from vae_accel.graph.program import Program, aten


def merge_groups(weight: Tensor, width: int) -> Tensor:
    """The same convolution in fewer groups of up to `width` channels. Groups keep their width."""
    channels, group = weight.shape[:2]
    count = channels // group
    merged = max(n for n in range(1, max(1, width // group) + 1) if count % n == 0)
    blocks = weight.reshape(count // merged, merged, group, 1, group, -1)
    diagonal = torch.eye(merged, device=weight.device, dtype=weight.dtype)[:, None, :, None, None]
    return (blocks * diagonal).view(channels, merged * group, *weight.shape[2:])


def widen_groups(program: Program, width: int) -> None:
    """Depthwise convolutions are left, since they have kernels of their own."""
    for node in program.calls():
        conv = as_convolution(node)
        if conv is None or not 1 < conv.weight.shape[1] == len(conv.weight) / conv.groups:
            continue
        weight = merge_groups(conv.weight, width)
        if weight.shape != conv.weight.shape:
            taps, bias = program.insert_weights(node, weight, conv.bias)
            layout = ([1, 1], [conv.size // 2] * 2, [1, 1], len(weight) // weight.shape[1])
            wide = program.insert(node, aten.conv2d.default, conv.source, taps, bias, *layout)
            program.replace(node, wide, f"groups merged up to {width} channels")
