"""Having a step write its state straight into the buffer that the next step reads."""

import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from vae_accel.backends.triton.history import Layout
from vae_accel.backends.triton.memory import aligned, lifetimes, strides
from vae_accel.backends.triton.nodes import inputs_of
from vae_accel.graph.matching import match
from vae_accel.graph.program import Program, arguments_of, aten, blank, is_call, value
from vae_accel.kernels.base import Operator

IN_HOME = "state written where the next step reads it"
_AS_CLIP = (aten.transpose.int, (aten.unsqueeze.default, "$frames", 0), 1, 2)
_LAST_FRAMES = (aten.slice.Tensor, "$frames", 0, "$start", sys.maxsize)


@dataclass
class _Home:
    """One tensor of the state, as frames."""

    frames: Tensor
    parts: list[fx.Node | int]
    """What its first frames are copied from. A number stands for that many of zeros."""
    writer: fx.Node | None
    """The operator whose last frames are the rest. Its earlier ones spill out before the home."""


def write_state_home(program: Program, layout: Layout | None) -> Layout:
    """The program gets a buffer as its last input, and gives only frames.

    Without a `layout` it chooses one, in which what spills out of a home lands on later ones.
    """
    frames, *results = program.results
    homes: list[_Home] = []
    for result in results:
        homes.append(_home(program, result, [home.writer for home in homes], layout is None))
    dtype, last = value(results[0]).dtype, program.inputs[-1]
    with program.graph.inserting_after(last):
        buffer = program.graph.placeholder("next_state")

    copied = [part for home in homes for part in home.parts if isinstance(part, fx.Node)]
    writers = [home.writer for home in homes if home.writer is not None]
    for writer in writers:
        _call_of(writer).kwargs = {"out": buffer}
    program.output.args = ((frames, *copied, *writers),)
    program.discard_unused()
    program.output.args = ((frames, *copied),)  # which stands for the copies, made at the end
    layout = layout or _lay_out(homes, program)
    buffer.meta["val"] = blank([layout.size], dtype)

    def view(before: fx.Node, like: Tensor, start: int) -> fx.Node:
        steps = strides(like, torch.channels_last)
        return program.insert(before, aten.as_strided.default, buffer, like.shape, steps, start)

    for home, start in zip(homes, layout.offsets, strict=True):
        end = start + home.frames.numel()
        for part in home.parts:
            target = view(program.output, like := home.frames[: _length(part)], start)
            if isinstance(part, int):
                program.insert(program.output, aten.zero_.default, target)
            else:
                program.insert(program.output, aten.copy_.default, target, part)
            start += like.numel()
        if home.writer is not None:
            node, written = _call_of(home.writer), value(home.writer)
            node.kwargs = {"out": view(node, written, end - written.numel())}
            program.rewrites[IN_HOME] += 1
    program.output.args = ((frames,),)
    return layout


def _home(program: Program, result: fx.Node, taken: list[Any], may_spill: bool) -> _Home:
    like = value(result)
    like = like[0].transpose(0, 1) if like.ndim == 5 else like
    *parts, last = _parts(program, result)
    if isinstance(last, fx.Node):
        source = (match(last, _LAST_FRAMES) or {}).get("$frames", last)
        op = _call_of(source).target
        if (
            isinstance(op, Operator)
            and (op.output_format, value(source).dtype) == (torch.channels_last, like.dtype)
            and like[0].nbytes % 16 == 0
            and source not in taken
            and (_length(source) == _length(last) or (may_spill and not parts))
        ):
            return _Home(like, parts, source)
    return _Home(like, [*parts, last], None)


def _parts(program: Program, node: fx.Node) -> Iterator[fx.Node | int]:
    """A clip, or frames, as runs of frames."""
    is_clip = value(node).ndim == 5
    if is_call(node, aten.new_zeros.default):
        yield value(node).shape[2 if is_clip else 0]
    elif is_clip and is_call(node, aten.pad.default) and (zeros := _leading_zeros(node)):
        yield zeros
        yield from _parts(program, arguments_of(node)[0])
    elif is_clip and (found := match(node, _AS_CLIP)):
        yield from _parts(program, found["$frames"])
    elif is_clip:
        only = program.insert(program.output, aten.select.int, node, 0, 0)
        yield program.insert(program.output, aten.transpose.int, only, 0, 1)
    elif is_call(node, aten.cat.default) and node.args[1:] == (0,):
        for part in arguments_of(node)[0]:
            yield from _parts(program, part)
    else:
        yield node


def _leading_zeros(pad: fx.Node) -> int:
    match pad.args[1:]:
        case [[0, 0, 0, 0, int(count), 0]] if count > 0 and not pad.kwargs:
            return count
    return 0


def _length(part: fx.Node | int) -> int:
    return part if isinstance(part, int) else len(value(part))


def _call_of(result: fx.Node) -> fx.Node:
    """The call whose first result this is."""
    is_first = result.target is operator.getitem and result.args[1] == 0
    return inputs_of(result)[0] if is_first else result


def _lay_out(homes: list[_Home], program: Program) -> Layout:
    """The last to be written come first, so that a spill is dead by the time that they are."""
    lives, last = lifetimes(program), len(program.graph.nodes) - 1
    at_the_end = range(last, last + 1)
    spans = [at_the_end if home.writer is None else lives[_call_of(home.writer)] for home in homes]
    offsets, ends, size = [0] * len(homes), dict[int, int](), 0
    for i in sorted(range(len(homes)), key=lambda i: -spans[i].start):
        home, unit = homes[i], homes[i].frames.itemsize
        spill = 0 if home.writer is None else value(home.writer).numel() - home.frames.numel()
        floor = max((end for j, end in ends.items() if spans[j].start in spans[i]), default=0)
        offsets[i] = aligned(max(size, floor + spill) * unit) // unit
        ends[i] = size = offsets[i] + home.frames.numel()
    return Layout(offsets, size)
