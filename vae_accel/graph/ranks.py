"""TensorRT takes up to eight axes. Any permutation is a series of swaps among four."""

from math import prod

from vae_accel.graph.program import Program, arguments_of, aten, is_call, value

_MAX_RANK = 8


def lower_ranks(program: Program) -> None:
    """For `reshape(permute(reshape(x)))`, as einops writes it, with the batch staying first."""
    for node in program.calls(aten.reshape.default):
        permuted = arguments_of(node)[0]
        if not is_call(permuted, aten.permute.default) or value(permuted).ndim <= _MAX_RANK:
            continue
        split, axes = arguments_of(permuted)
        if program.any_size or axes[0] != 0 or not is_call(split, aten.reshape.default):
            continue
        x, sizes = arguments_of(split)[0], value(split).shape
        waiting = list(range(1, len(sizes)))
        for axis in axes[1:]:
            index = waiting.index(axis % len(sizes))
            size = sizes[waiting.pop(index)]
            passed, rest = (
                prod(sizes[i] for i in part) for part in (waiting[:index], waiting[index:])
            )
            if size > 1 and passed > 1:
                x = program.insert(node, aten.reshape.default, x, [-1, passed, size, rest])
                x = program.insert(node, aten.transpose.int, x, 1, 2)
        node.update_arg(0, x)
        program.discard(permuted)
        program.rewrites["rearrangement of many axes as swaps of four"] += 1
