"""Recognising operators, however a module happened to spell them."""

from dataclasses import dataclass
from operator import add

from torch import Tensor, fx

from vae_accel.graph.program import (
    arguments_of,
    aten,
    constant,
    full_precision,
    is_call,
    named_arguments,
    value,
)

CONVOLUTIONS = (aten.conv2d.default, aten.conv2d.padding)
RESHAPES = (aten.reshape.default, aten.unsqueeze.default, aten.flatten.using_ints)


@dataclass(frozen=True)
class Convolution:
    """With a square kernel, stride 1 and the zero padding that keeps the size."""

    source: fx.Node
    weight: Tensor
    bias: Tensor | None
    groups: int

    @property
    def size(self) -> int:
        return self.weight.shape[-1]


def as_convolution(node: fx.Node) -> Convolution | None:
    if not is_call(node, *CONVOLUTIONS) or value(node).ndim != 4:
        return None
    found = named_arguments(node)
    weight, bias = constant(found["weight"]), constant(found["bias"])
    if weight is None or (bias is None and found["bias"] is not None):
        return None
    height, width = weight.shape[2:]
    if height != width or height % 2 == 0 or {*found["stride"], *found["dilation"]} != {1}:
        return None
    if value(node).shape[2:] != value(found["input"]).shape[2:]:
        return None
    bias = None if bias is None else full_precision(bias)
    return Convolution(found["input"], full_precision(weight), bias, found["groups"])


@dataclass(frozen=True)
class CausalConvolution:
    """A dense 3-D one that keeps the frames' size, with `zeros` frames of padding before them."""

    source: fx.Node
    weight: Tensor
    bias: Tensor | None
    zeros: int

    @property
    def size(self) -> int:
        return self.weight.shape[-1]


def as_causal_convolution(node: fx.Node) -> CausalConvolution | None:
    if not is_call(node, aten.conv3d.default) or value(node).ndim != 5:
        return None
    found = named_arguments(node)
    source, weight, bias = found["input"], constant(found["weight"]), constant(found["bias"])
    if weight is None or (bias is None and found["bias"] is not None):
        return None
    padding = [side for side in reversed(found["padding"]) for _ in range(2)]
    if is_call(source, aten.pad.default):
        pad = named_arguments(source)
        plain = all(isinstance(side, int) and side >= 0 for side in pad["pad"])
        if plain and len(pad["pad"]) == 6 and pad["mode"] == "constant" and not pad["value"]:
            source, padding = arguments_of(source)[0], [*map(add, pad["pad"], padding)]
    height, width = weight.shape[3:]
    if {*found["stride"], *found["dilation"], found["groups"], height % 2} != {1}:
        return None
    if height != width or padding[:4] != [height // 2] * 4 or padding[5:] != [0]:
        return None
    bias = None if bias is None else full_precision(bias)
    return CausalConvolution(source, full_precision(weight), bias, padding[4])


@dataclass(frozen=True)
class Resize:
    """Bicubic, with corners unaligned and positions that follow from the two sizes alone."""

    source: fx.Node
    doubles: bool


def as_bicubic(node: fx.Node) -> Resize | None:
    if not is_call(node, aten.upsample_bicubic2d.vec):
        return None
    found, factors = named_arguments(node), _factors(node)
    if found["align_corners"] or list(found["scale_factors"] or factors) != factors:
        return None
    return Resize(found["input"], factors == [2, 2])


def whole_factors(resize: fx.Node) -> list[float] | None:
    """What a resize multiplies each side by, if that is a whole number at any size."""
    given = named_arguments(resize)["scale_factors"]
    if given is None and resize.all_input_nodes == [resize.args[0]]:
        given = _factors(resize)
    return list(given) if given and all(float(factor).is_integer() for factor in given) else None


def _factors(resize: fx.Node) -> list[float]:
    before, after = value(arguments_of(resize)[0]).shape[2:], value(resize).shape[2:]
    return [new / old for old, new in zip(before, after, strict=True)]


@dataclass(frozen=True)
class ChannelRepeat:
    """Channels `a b a b`, or `a a b b` if interleaved."""

    source: fx.Node
    copies: int
    interleaved: bool

    def sources(self) -> list[int]:
        """The source's channel behind each of the result's."""
        channels = value(self.source).shape[1]
        outputs = range(channels * self.copies)
        return [j // self.copies if self.interleaved else j % channels for j in outputs]


def as_channel_repeat(node: fx.Node) -> ChannelRepeat | None:
    interleaved = False
    if is_call(node, aten.repeat.default, aten.tile.default):
        source = arguments_of(node)[0]
    elif is_call(node, aten.repeat_interleave.self_int):
        source, interleaved = arguments_of(node)[0], True
    elif is_call(node, aten.cat.default) and len(set(arguments_of(node)[0])) == 1:
        source = arguments_of(node)[0][0]
    elif is_call(node, *RESHAPES) and (broadcast := _broadcast_beside_channels(node)):
        source, interleaved = broadcast
    else:
        return None
    before, after = value(source).shape, value(node).shape
    if len(before) != 4 or (before[0], *before[2:]) != (after[0], *after[2:]):
        return None
    return ChannelRepeat(source, after[1] // before[1], interleaved)


def _broadcast_beside_channels(node: fx.Node) -> tuple[fx.Node, bool] | None:
    """The spelling of einops: a new axis before or after the channels, expanded and merged."""
    expanded = arguments_of(node)[0]
    if not is_call(expanded, aten.expand.default):
        return None
    source = unexpanded = arguments_of(expanded)[0]
    while is_call(source, *RESHAPES) and value(source).ndim != 4:
        source = arguments_of(source)[0]
    shape = list(value(source).shape)
    for axis in (1, 2):
        copies = value(expanded).shape[axis : axis + 1]
        if list(value(unexpanded).shape) == [*shape[:axis], 1, *shape[axis:]] and list(
            value(expanded).shape
        ) == [*shape[:axis], *copies, *shape[axis:]]:
            return source, axis == 2
    return None


def as_sum(node: fx.Node) -> list[tuple[fx.Node, fx.Node]]:
    """Both orders of the operands of a plain sum of like tensors, or nothing."""
    if not is_call(node, aten.add.Tensor) or named_arguments(node)["alpha"] != 1:
        return []
    a, b = arguments_of(node)[:2]
    for operand in (a, b):
        if not isinstance(operand, fx.Node) or not isinstance(found := value(operand), Tensor):
            return []
        if (found.shape, found.dtype) != (value(node).shape, value(node).dtype):
            return []
    return [(a, b), (b, a)]


def as_scaled(node: fx.Node) -> tuple[fx.Node, float]:
    """A node as another times a number, which may be itself times one."""
    if is_call(node, aten.mul.Tensor, aten.div.Tensor):
        source, factor = arguments_of(node)
        if isinstance(factor, int | float) and factor:
            return source, factor if node.target == aten.mul.Tensor else 1 / factor
    return node, 1.0
