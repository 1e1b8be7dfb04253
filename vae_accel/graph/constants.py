"""Operators whose inputs are all weights, weight norm above all, run once and in full precision."""

from torch import Tensor
from torch.fx.node import map_arg

from vae_accel.graph.program import Program, aten, constant, full_precision, value

_SMALL = 4096


def fold_constants(program: Program) -> None:
    for node in program.calls():
        inputs = [constant(source) for source in node.all_input_nodes]
        if any(tensor is None for tensor in inputs) or not isinstance(value(node), Tensor):
            continue
        # A broadcast is cheaper to repeat than to store.
        if value(node).numel() > max(_SMALL, sum(t.numel() for t in inputs if t is not None)):
            continue
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda source: full_precision(source.meta["constant"])
        )
        folded = program.insert_constant(node, node.target(*args, **kwargs), value(node).dtype)  # type: ignore[operator]
        is_weight_norm = node.target == aten._weight_norm.default
        program.replace(node, folded, "weight norm folded" if is_weight_norm else None)
