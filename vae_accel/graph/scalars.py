"""Scalar arguments in the type of their operator's result."""

from vae_accel.graph.program import Program, aten, value


def promote_where_scalars(program: Program) -> None:
    """The ONNX exporter of torch 2.11 fails on `where(mask, 0, -inf)`, which mixes scalar types."""
    for node in program.calls(aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther):
        if value(node).is_floating_point():
            node.args = tuple(float(x) if isinstance(x, int) else x for x in node.args)
