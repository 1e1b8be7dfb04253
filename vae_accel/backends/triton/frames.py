"""Running one clip's `[1,C,T,H,W]` as frames of `[T,C,H,W]`, on which every other rule works."""

from typing import Any

from torch import Tensor, fx

from vae_accel.backends.triton.new_frames import GROWN, as_duplicate, is_clip, split_in_time
from vae_accel.graph.patterns import as_causal_convolution
from vae_accel.graph.program import (
    Program,
    arguments_of,
    aten,
    blank,
    constant,
    is_call,
    named_arguments,
    value,
)
from vae_accel.kernels.base import Operator
from vae_accel.kernels.dense import Dense
from vae_accel.kernels.growth import Growth

IN_PLACE = "history read where it lies"
_ELEMENTWISE = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.expand_as.default),
    *(aten.silu.default, aten.relu.default, aten.clamp.default, aten.clamp_min.default),
    *(aten.to.dtype, aten._to_copy.default),
)
_TIME_FIRST = [0, 2, 1, 3, 4]


def fold_time(program: Program) -> None:
    folding = _Folding(program)
    for node in program.calls():
        folding.visit(node)
    program.discard_unused()


def beside_previous(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """Frames and the one before them, if the node has each frame's channels, then its previous."""
    if not (pair := _joined(node, 1)) or value(pair[0]).shape != value(pair[1]).shape:
        return None
    x, earlier = pair
    if not (parts := _joined(earlier, 0)):
        return pair if len(value(x)) == 1 else None
    previous, rest = parts
    shifted = is_call(rest, aten.slice.Tensor) and rest.args == (x, 0, 0, -1)
    return (x, previous) if shifted else None


def _joined(node: fx.Node, axis: int) -> tuple[fx.Node, fx.Node] | None:
    if not is_call(node, aten.cat.default):
        return None
    found = named_arguments(node)
    parts = found["tensors"]
    alike = all(value(part).dtype == value(node).dtype for part in parts)
    return (parts[0], parts[1]) if alike and (len(parts), found["dim"]) == (2, axis) else None


def _with_history(frames: fx.Node, weight: Tensor) -> tuple[fx.Node, fx.Node] | None:
    """The new frames and the earlier ones, if just as many come first as a 3-D weight needs."""
    parts = _joined(frames, 0)
    return (parts[1], parts[0]) if parts and len(value(parts[0])) == weight.shape[2] - 1 else None


class _Folding:
    """Each clip that a rule takes becomes a view of frames, which the next rule looks through."""

    def __init__(self, program: Program) -> None:
        self._program, self._frames = program, dict[fx.Node, fx.Node]()

    def visit(self, node: fx.Node) -> None:
        if not is_clip(node):
            if (clip := self._split_clip(node)) is not None:
                self._program.replace(node, self._as_frames(clip, node))
        elif (frames := self._on_frames(node)) is not None:
            stacked = self._program.insert(node, aten.unsqueeze.default, frames, 0)
            clip = self._program.insert(node, aten.transpose.int, stacked, 1, 2)
            self._frames[clip] = frames
            self._program.replace(node, clip)

    def _split_clip(self, node: fx.Node) -> Any:
        """The clip whose frames the node is."""
        source: Any = arguments_of(node)[0] if node.args else None
        if is_call(node, aten.reshape.default) and _puts_time_first(source):
            source = arguments_of(source)[0]
        elif not (is_call(node, aten.select.int) and node.args[1] == 2):
            return None
        fits = is_clip(source) and value(source)[0].transpose(0, 1).shape == value(node).shape
        return source if fits else None

    def _as_frames(self, clip: Any, before: fx.Node) -> Any:
        if not isinstance(clip, fx.Node) or clip in self._frames:
            return self._frames.get(clip, clip)
        if (weight := constant(clip)) is not None:
            weight = weight[(None,) * (5 - weight.ndim)][0].transpose(0, 1)
            return self._program.insert_constant(before, weight, value(clip).dtype)
        only = self._program.insert(before, aten.select.int, clip, 0, 0)
        self._frames[clip] = frames = self._program.insert(before, aten.transpose.int, only, 0, 1)
        return frames

    def _on_frames(self, node: fx.Node) -> fx.Node | None:
        def insert(*args: Any) -> fx.Node:
            return self._program.insert(node, node.target, *args, **node.kwargs)  # type: ignore[arg-type]

        def frames(clip: Any) -> Any:
            return self._as_frames(clip, node)

        first, *rest = arguments_of(node) or (None,)
        if node.target == aten.conv3d.default:
            return self._convolution(node)
        if (conv := split_in_time(node)) is not None:
            return self._growth(conv, node)
        if (duplicate := as_duplicate(node)) is not None:
            self._program.rewrites["repeated shortcut in one pass"] += 1
            return self._operator(node, duplicate[0], frames(duplicate[1]))
        if node.target == aten.unsqueeze.default:
            return first if rest == [2] else None
        if _puts_time_first(node) and is_call(first, aten.reshape.default):
            source = arguments_of(first)[0]
            return source if value(source).shape == value(first).shape[1:] else None
        if node.target in _ELEMENTWISE:
            given = node.all_input_nodes
            if all(is_clip(x) or _is_vector(x) for x in given) and not node.kwargs.keys() - {
                "dtype"
            }:
                return insert(*(frames(x) if isinstance(x, fx.Node) else x for x in node.args))
        elif node.target == aten.linalg_vector_norm.default and rest[1:] == [[1], True]:
            return insert(frames(first), *rest)
        elif node.target == aten.slice.Tensor and rest[:1] == [2]:
            return insert(frames(first), 0, *rest[1:])
        elif node.target == aten.cat.default and rest == [2] and all(map(is_clip, first)):
            return insert([*map(frames, first)], 0)
        return None

    def _convolution(self, node: fx.Node) -> fx.Node | None:
        program, conv = self._program, as_causal_convolution(node)
        if conv is None or conv.zeros:
            return None
        source = self._as_frames(conv.source, node)
        if conv.weight.shape[2] == 1:
            weights = program.insert_weights(node, conv.weight[:, :, 0], conv.bias)
            layout = ([1, 1], [conv.size // 2] * 2)
            return program.insert(node, aten.conv2d.default, source, *weights, *layout)
        if conv.size != 3 or not (parts := _with_history(source, conv.weight)):
            return None
        program.rewrites[IN_PLACE] += 1
        return self._operator(node, Dense(conv.weight, conv.bias), *parts)

    def _growth(self, node: fx.Node, result: fx.Node) -> fx.Node | None:
        conv = as_causal_convolution(node)
        if conv is None or conv.zeros or conv.size > 1:
            return None
        if not (parts := _with_history(self._as_frames(conv.source, node), conv.weight)):
            return None
        self._program.rewrites[GROWN] += 1
        return self._operator(result, Growth(conv.weight.flatten(2), conv.bias, 2), *parts)

    def _operator(self, clip: fx.Node, op: Operator, *inputs: fx.Node) -> fx.Node:
        """A call that gives the clip's frames."""
        like = blank(value(clip)[0].transpose(0, 1).shape, value(clip).dtype)
        return self._program.insert(clip, op, *inputs, val=like)


def _puts_time_first(node: Any) -> bool:
    return is_call(node, aten.permute.default) and list(node.args[1]) == _TIME_FIRST


def _is_vector(node: fx.Node) -> bool:
    """A constant that broadcasts, and takes part in choosing the dtype as it did before."""
    return (found := constant(node)) is not None and found.ndim > 0
