"""Graph nodes that call our operators."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from vae_accel.graph.program import Program, has_one_user, value
from vae_accel.kernels.base import Operator


def operator_of[T: Operator](node: object, kind: type[T]) -> T | None:
    return node.target if isinstance(node, fx.Node) and isinstance(node.target, kind) else None


def private_operator[T: Operator](node: Any, kind: type[T]) -> T | None:
    """The node's operator, if nothing but the node's one user needs its result."""
    found = operator_of(node, kind)
    return found if found is not None and has_one_user(node) else None


def operators[T: Operator](program: Program, kind: type[T]) -> Iterator[tuple[fx.Node, T]]:
    for node in program.calls():
        if isinstance(node.target, kind) and not node.meta.get("proposed"):
            yield node, node.target


def operator_nodes(program: Program) -> list[fx.Node]:
    return [node for node in program.calls() if isinstance(node.target, Operator)]


def inputs_of(node: fx.Node) -> tuple[fx.Node, ...]:
    return node.args  # type: ignore[return-value]


def results_of(node: fx.Node) -> tuple[Tensor, ...]:
    """Meta tensors for the result, and for the second one if there is one."""
    found = value(node)
    return (found,) if isinstance(found, Tensor) else tuple(found)


def with_second_result(
    program: Program, node: fx.Node, op: Operator, like: Tensor
) -> tuple[fx.Node, fx.Node]:
    """Compute the node's value with `op`, which also gives a tensor like `like`."""
    both = program.insert(node, op, *inputs_of(node), val=(value(node), like))
    first, second = (program.insert(node, operator.getitem, both, i) for i in range(2))
    program.replace(node, first)
    return first, second


def swap(program: Program, node: fx.Node, op: Operator, *inputs: fx.Node, name: str | None) -> None:
    """Compute the node's value with `op` instead."""
    program.replace(node, program.insert(node, op, *inputs, val=value(node)), name)
