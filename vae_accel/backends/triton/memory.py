"""Placing our operators' results in one buffer, where those that never live together overlap."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from vae_accel.backends.triton.nodes import inputs_of, operator_nodes, results_of
from vae_accel.graph.patterns import CONVOLUTIONS
from vae_accel.graph.program import Program, aten, value
from vae_accel.kernels.base import Operator

_ALIGNMENT = 1024
# Any other ATen operator is taken to return a view of its inputs, which only costs memory.
_NEVER_VIEWS = (
    *CONVOLUTIONS,
    aten.conv3d.default,
    aten.cat.default,
    aten.add.Tensor,
    aten.mul.Tensor,
    aten.matmul.default,
    aten.sum.default,
)


@dataclass(eq=False)
class _Block:
    size: int
    born: int
    dies: int
    offset: int = 0
    elsewhere: bool = False
    """The call names its own `out`."""


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def strides(like: Tensor, layout: torch.memory_format) -> tuple[int, ...]:
    return torch.empty_like(like, memory_format=layout).stride()


def plan_memory(program: Program) -> dict[fx.Node, list[Tensor]]:
    """For each of our operators, the tensors that it writes, other than an `out` of its own.

    A flat one at the end is its scratch.
    """
    blocks = _find_blocks(program)
    placed: list[_Block] = []
    unplaced = dict.fromkeys(b for own in blocks.values() for b in own if not b.elsewhere)
    for block in sorted(unplaced, key=lambda b: -b.size):
        rivals = (
            other for other in placed if other.born <= block.dies and block.born <= other.dies
        )
        for other in sorted(rivals, key=lambda other: other.offset):
            if block.offset + block.size > other.offset:
                block.offset = max(block.offset, other.offset + other.size)
        placed.append(block)
    size = max((block.offset + block.size for block in placed), default=0)
    arena = torch.zeros(size, dtype=torch.uint8, device=program.device)

    def view(block: _Block, like: Tensor, op: Any) -> Tensor:
        layout = op.output_format if like.ndim > 1 else torch.contiguous_format
        return arena[block.offset :].view(like.dtype).as_strided(like.shape, strides(like, layout))

    return {
        node: [
            view(block, like, node.target)
            for block, like in zip(own, _written(node), strict=True)
            if not block.elsewhere
        ]
        for node, own in blocks.items()
    }


def lifetimes(program: Program) -> dict[fx.Node, range]:
    """The steps from each of our operators to the last one that reads its first result."""
    blocks = _find_blocks(program)
    return {node: range(own[0].born, own[0].dies + 1) for node, own in blocks.items()}


def shrink_early(program: Program) -> None:
    """A shortcut that narrows a value reads it first, so that its block may overwrite it."""
    order = {node: i for i, node in enumerate(program.graph.nodes)}
    for node in operator_nodes(program):
        source, *others = inputs_of(node)
        if not others and sum(y.nbytes for y in results_of(node)) < value(source).nbytes:
            first = min(source.users, key=order.__getitem__)
            if first is not node:
                first.prepend(node)


def _written(node: fx.Node) -> tuple[Tensor, ...]:
    op: Any = node.target
    size = op.scratch_elements((results := results_of(node))[0])
    return (*results, results[0].new_empty(size)) if size else results


def _find_blocks(program: Program) -> dict[fx.Node, list[_Block]]:
    blocks: dict[fx.Node, list[_Block]] = {}
    holds: dict[fx.Node, list[_Block]] = {}
    exact: dict[fx.Node, _Block] = {}
    order = {node: i for i, node in enumerate(program.graph.nodes)}
    for node, now in order.items():
        if isinstance(op := node.target, Operator):
            blocks[node] = [_Block(aligned(result.nbytes), now, now) for result in _written(node)]
            if "out" in node.kwargs:
                blocks[node][0].elsewhere = True
            elif op.overwritten_input is not None:
                others = list(inputs_of(node))
                reused = exact.get(others.pop(op.overwritten_input))
                is_free = reused and reused.dies == now and not reused.elsewhere
                if reused and is_free and all(reused not in holds[x] for x in others):
                    blocks[node][0] = reused
            holds[node], exact[node] = blocks[node][: len(results_of(node))], blocks[node][0]
        elif node.target is operator.getitem and (source := inputs_of(node)[0]) in blocks:
            exact[node] = blocks[source][node.args[1]]
            holds[node] = [exact[node]]
        elif node.target in _NEVER_VIEWS or not isinstance(
            node.meta.get("val"), Tensor | tuple | list
        ):
            holds[node] = []
        else:
            holds[node] = list({block for x in node.all_input_nodes for block in holds[x]})
        for block in holds[node]:
            block.dies = max(block.dies, *(order[user] for user in node.users), now)
    return blocks
