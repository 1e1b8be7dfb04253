"""The last convolution's few channels, and what turns them into frames."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vae_accel.backends.protocol import Shuffle
from vae_accel.backends.triton.nodes import (
    inputs_of,
    operator_of,
    operators,
    private_operator,
    swap,
)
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
from vae_accel.kernels.base import Gpu
from vae_accel.kernels.dense import MIN_OUTPUTS, Dense
from vae_accel.kernels.unpatch import MAX_CHANNELS, Unpatch


def fuse_unpatching(program: Program) -> None:
    for node in program.calls(aten.clamp.default):
        found = named_arguments(node)
        shuffle, bounds = found["self"], (found["min"], found["max"])
        if not (is_call(shuffle, aten.pixel_shuffle.default) and has_one_user(shuffle)):
            continue
        (source, patch), channels = arguments_of(shuffle), value(node).shape[-3]
        plain = all(isinstance(bound, int | float) for bound in bounds)
        if plain and operator_of(source, Dense) and channels <= MAX_CHANNELS:
            op = Unpatch(channels, patch, (float(bounds[0]), float(bounds[1])))
            swap(program, node, op, source, name="pixel shuffle and clamp in one pass")


def leave_shuffle(program: Program, gpu: Gpu) -> Shuffle | None:
    """Take a last `Unpatch` out of a step that makes several frames."""
    frames = program.results[0]
    last = arguments_of(frames)[0] if is_call(frames, aten.unsqueeze.default) else None
    op = last and private_operator(last, Unpatch)
    if not (last and op and frames.args[1] == 0 and operator_of(inputs_of(last)[0], Dense)):
        return None
    (source,), shape = inputs_of(last), value(last).shape[1:]
    launcher = op.prepare(None, gpu, value(last), value(source))

    def run(x: Tensor) -> Tensor:
        launcher(out := x.new_empty(len(x), *shape), x)
        return out

    unshuffled = program.insert(frames, aten.unsqueeze.default, source, 0)
    program.replace(frames, unshuffled, "pixel shuffle left to the last pass")
    return Shuffle(op.channels, op.patch, op.bounds, run)


def widen_heads(program: Program) -> None:
    """cuDNN is several times slower on a few channels than our kernels are on a whole tile."""
    for node, op in operators(program, Dense):
        (frames, channels, *size), weight = value(node).shape, op.weight
        if channels >= MIN_OUTPUTS or op.residual or op.shortcut or value(node).itemsize > 2:
            continue
        weight = torch.cat([weight, weight.new_zeros(MIN_OUTPUTS - channels, *weight.shape[1:])])
        bias = None if op.bias is None else F.pad(op.bias, (0, MIN_OUTPUTS - channels))
        if (wide := replace(op, weight=weight, bias=bias)).fits_windows():
            like = blank((frames, MIN_OUTPUTS, *size), value(node).dtype)
            result = program.insert(node, wide, *inputs_of(node), val=like)
            if not all(operator_of(user, Unpatch) for user in node.users):
                result = program.insert(node, Unpatch(channels), result, val=value(node))
            program.replace(node, result, "head widened to a whole tile")
