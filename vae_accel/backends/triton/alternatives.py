"""Exact rewrites that pay on some shapes only. Each is proposed, timed, and kept if faster."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import fx

from vae_accel.backends.triton.nodes import (
    inputs_of,
    operator_of,
    operators,
    private_operator,
)
from vae_accel.backends.triton.tuning import Tuner
from vae_accel.graph.program import Program, blank, value
from vae_accel.kernels.base import Gpu, Operator
from vae_accel.kernels.expand_grouped import ExpandGrouped
from vae_accel.kernels.grouped import GroupedConv
from vae_accel.kernels.pointwise import Pointwise
from vae_accel.kernels.quantize import Quantize
from vae_accel.kernels.subpixels import SortSubpixels, sort_subpixels
from vae_accel.kernels.upsample import Upsample


@dataclass(frozen=True)
class Proposal:
    """`new` nodes, not yet in use, that would do the work of the `old` ones."""

    name: str
    old: list[fx.Node]
    new: list[fx.Node]
    successors: dict[fx.Node, fx.Node]


type Rule = Callable[[Program, Gpu], Iterator[Proposal]]


def fuse_expand_and_grouped(program: Program, gpu: Gpu) -> Iterator[Proposal]:
    for node, grouped in operators(program, GroupedConv):
        (source,) = inputs_of(node)
        expand = private_operator(source, Pointwise)
        if expand is not None and expand.is_plain:
            op, (x,) = ExpandGrouped(expand, grouped), inputs_of(source)
            if op.fits(gpu, value(x)):
                fused = _propose(program, node, op, x, like=node)
                yield Proposal(
                    "expand and grouped 3x3 in one kernel", [source, node], [fused], {node: fused}
                )


def expand_before_upsampling(program: Program, gpu: Gpu) -> Iterator[Proposal]:
    """A 1x1 commutes with a resize, bias and all, since the resize's weights sum to one."""
    for node, op in operators(program, Pointwise):
        source, old, new = inputs_of(node)[0], [node], []
        if quantize := private_operator(source, Quantize):
            old.append(source)
            (source,) = inputs_of(source)
        if op.is_plain and operator_of(source, Upsample):
            (small,) = inputs_of(source)
            frames, _, height, width = value(small).shape
            if quantize:
                small = _propose(program, node, quantize, small, like=small)
                small.meta["val"] = blank(value(small).shape, value(old[1]).dtype)
                new.append(small)
            early = _propose(program, node, op, small, like=node)
            early.meta["val"] = blank((frames, len(op.weight), height, width), value(node).dtype)
            late = _propose(program, node, Upsample(), early, like=node)
            yield Proposal("1x1 moved before its resize", old, [*new, early, late], {node: late})


def chain_pointwise(program: Program, gpu: Gpu) -> Iterator[Proposal]:
    """A narrow 1x1 runs on the tile that the one before it has just finished."""
    for node, second in operators(program, Pointwise):
        source = inputs_of(node)[0]
        first = private_operator(source, Pointwise)
        if first and second.is_plain and second.bias is None and len(second.weight) <= 64:
            op = replace(first, projection=second.weight)
            if op.fits_tiles():
                fused = _propose(program, node, op, *inputs_of(source), like=node)
                yield Proposal(
                    "head's product in an epilogue", [source, node], [fused], {node: fused}
                )


def sort_in_epilogue(program: Program, gpu: Gpu) -> Iterator[Proposal]:
    """A stage writes its result sorted for the shortcut; 1x1s that read it sort their weights."""
    for node, _ in operators(program, SortSubpixels):
        (source,) = inputs_of(node)
        writer = operator_of(source, Pointwise)
        readers = [
            user for user in source.users if user is not node and not user.meta.get("proposed")
        ]
        ops = [read for user in readers if (read := operator_of(user, Pointwise)) and read.is_plain]
        if writer and len(ops) == len(readers) and (op := replace(writer, sort=True)).fits_tiles():
            written = _propose(program, source, op, *inputs_of(source), like=source)
            successors = {node: written}
            for reader, old in zip(readers, ops, strict=True):
                new = replace(old, weight=sort_subpixels(old.weight))
                successors[reader] = _propose(program, reader, new, written, like=reader)
            before, after = [source, *successors], list(successors.values())
            yield Proposal(
                "shortcut's channel order written by an epilogue", before, after, successors
            )


RULES: tuple[Rule, ...] = (
    fuse_expand_and_grouped,
    expand_before_upsampling,
    chain_pointwise,
    sort_in_epilogue,
)


def choose_alternatives(program: Program, tuner: Tuner, rules: tuple[Rule, ...] = RULES) -> None:
    proposals = [proposal for rule in rules for proposal in rule(program, tuner.gpu)]
    tuner.measure([node for node in program.graph.nodes if isinstance(node.target, Operator)])
    gains = [tuner.cost(proposal.old) - tuner.cost(proposal.new) for proposal in proposals]
    taken: set[fx.Node] = set()
    accepted = []
    for gain, proposal in sorted(zip(gains, proposals, strict=True), key=lambda pair: -pair[0]):
        if gain >= 0 and taken.isdisjoint(proposal.old):
            taken.update(proposal.old)
            accepted.append(proposal)
    for proposal in accepted:
        for old, new in proposal.successors.items():
            old.replace_all_uses_with(new)
        for node in proposal.new:
            del node.meta["proposed"]
        program.rewrites[proposal.name] += 1
    program.discard_unused()


def _propose(
    program: Program, before: fx.Node, op: Operator, *inputs: fx.Node, like: fx.Node
) -> fx.Node:
    node = program.insert(before, op, *inputs, val=value(like))
    node.meta["proposed"] = True
    return node
