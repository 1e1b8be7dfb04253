"""The ways in which video decoders spell making several frames of one."""

from typing import Any

from torch import Tensor, fx

from vae_accel.backends.triton.nodes import swap
from vae_accel.graph.matching import match
from vae_accel.graph.patterns import as_convolution
from vae_accel.graph.program import Program, arguments_of, aten, has_one_user, is_call, value
from vae_accel.kernels.duplicate import Duplicate
from vae_accel.kernels.growth import Growth

GROWN = "frames upsampled in time where they belong"
_SPLIT = (aten.permute.default, (aten.reshape.default, "$wide", "$split"), [0, 1, 3, 4, 2])
_REGROUPED = (aten.permute.default, (aten.reshape.default, _SPLIT, "$joined"), [0, 3, 1, 2])
_REPEATED = (aten.reshape.default, (aten.repeat_interleave.self_int, "$x", "$repeats", 1), "$split")
_DUPLICATED = (
    aten.reshape.default,
    (aten.permute.default, _REPEATED, [0, 1, 5, 2, 6, 3, 7, 4]),
    "$shape",
)


def is_clip(node: object) -> bool:
    found = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(found, Tensor) and found.ndim == 5 and len(found) == 1


def as_duplicate(node: fx.Node) -> tuple[Duplicate, fx.Node] | None:
    if (found := match(node, _DUPLICATED)) is None or not is_clip(x := found["$x"]):
        return None
    (_, channels, *grown), (_, _, *size) = value(node).shape, value(x).shape
    time, space = grown[0] // size[0], grown[1] // size[1]
    fits = found["$split"] == [1, channels, time, space, space, *size]
    fits = fits and grown == [time * size[0], space * size[1], space * size[2]]
    fits = fits and value(x).dtype == value(node).dtype
    return (Duplicate(found["$repeats"], time, space), x) if fits else None


def split_in_time(node: fx.Node) -> Any:
    """The clip whose channels the node halves, to make two frames of each."""
    if not is_call(node, aten.reshape.default):
        return None
    stack = arguments_of(node)[0]
    if not is_call(stack, aten.stack.default) or stack.args[1:] != (3,) or len(stack.args[0]) != 2:
        return None
    pairs, other = (
        (match(half, (aten.select.int, "$pairs", 1, i)) or {}).get("$pairs")
        for i, half in enumerate(stack.args[0])
    )
    if pairs is not other or not isinstance(pairs, fx.Node) or pairs.target != aten.reshape.default:
        return None
    source, (_, channels, length, *size) = arguments_of(pairs)[0], value(node).shape
    fits = value(pairs).shape == (1, 2, channels, length // 2, *size)
    fits = fits and value(source).shape == (1, 2 * channels, length // 2, *size)
    return source if fits and value(source).dtype == value(node).dtype else None


def lower_growth(program: Program) -> None:
    """A 1x1 on frames, whose channels are regrouped into new frames."""
    for node in program.calls(aten.permute.default):
        found = match(node, _REGROUPED)
        conv = found and as_convolution(wide := found["$wide"])
        if not (found and conv and (conv.size, conv.groups) == (1, 1) and has_one_user(wide)):
            continue
        (count, _, *size), (total, channels, *_) = value(wide).shape, value(node).shape
        factor = total // count
        shapes = ([count, factor, channels, *size], [total, *size, channels])
        if (found["$split"], found["$joined"]) == shapes and value(wide).dtype == value(node).dtype:
            op = Growth(conv.weight.flatten(2), conv.bias, factor)
            swap(program, node, op, conv.source, name=GROWN)
