"""SANA's shortcuts repeat channels. These forms of that need no arithmetic on shapes."""

import torch

from vae_accel.graph.patterns import as_channel_repeat, as_convolution, as_scaled, as_sum
from vae_accel.graph.program import Program, aten, has_one_user


def fold_repeats_into_convolutions(program: Program) -> None:
    """`conv(z) + k * repeat(z)` is one convolution, with `k` added to some central taps."""
    for node in program.calls():
        for branch, shortcut in as_sum(node):
            repeated, factor = as_scaled(shortcut)
            conv, repeat = as_convolution(branch), as_channel_repeat(repeated)
            if not conv or not repeat or conv.source is not repeat.source:
                continue
            if conv.groups != 1 or not has_one_user(branch):
                continue
            weight, centre = conv.weight.clone(), conv.size // 2
            weight[list(range(len(weight))), repeat.sources(), centre, centre] += factor
            program.set_weight(branch, weight)
            program.replace(node, branch, "SANA shortcut folded into its convolution")
            break


def repeat_by_gathering(program: Program) -> None:
    for node in program.calls():
        repeat = as_channel_repeat(node)
        if repeat is None or node.target == aten.cat.default:
            continue
        if repeat.interleaved:
            sources = torch.tensor(repeat.sources(), device=program.device)
            index = program.insert_constant(node, sources, torch.int64)
            plain = program.insert(node, aten.index_select.default, repeat.source, 1, index)
        else:
            plain = program.insert(node, aten.cat.default, [repeat.source] * repeat.copies, 1)
        program.replace(node, plain, "SANA shortcut as a concatenation or gather")
