"""Simplification of an exported graph, using only rules that preserve every value.

The exporter's default optimizer matches constants within a tolerance, so it removes `x + 1e-8` and
`x * 1.00001`. It also folds BatchNorm in the weights' dtype, where the epsilon can underflow.
"""

import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from onnxscript.rewriter import RewritePass, RewriteRule, pattern
from onnxscript.rewriter.rules import common as rules

# The rules expose constants to the next folding.
_ITERATION_COUNT = 2


def _make_identity_rule(operation: Callable[[Any, Any], Any], neutral_element: int) -> RewriteRule:
    exact = pattern.Constant(neutral_element, rel_tol=0, abs_tol=0)
    return RewriteRule(lambda op, x: operation(x, exact), lambda op, x, **_: op.Identity(x))


_EXACT_RULES = (
    *_make_identity_rule(operator.add, 0).commute(),
    *_make_identity_rule(operator.mul, 1).commute(),
    _make_identity_rule(operator.sub, 0),
    _make_identity_rule(operator.truediv, 1),
    rules.cast_constant_of_shape_rule,
    rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.materialize_reshape_shape_rule,
    rules.cast_cast_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.flatten_to_reshape_rule,
    rules.reshape_reshape_rule,
    rules.slice_split_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.squeeze_reshape_1d_rule,
    rules.no_op_dynamic_scatter_nd_rule,
    rules.no_op_static_scatter_nd_rule,
    rules.normalize_pad_format_conv_rule,
    rules.fuse_pad_into_conv_rule,
    rules.remove_optional_bias_from_conv_rule,
    rules.remove_optional_bias_from_conv_transpose_rule,
    rules.remove_optional_bias_from_gemm_rule,
)


def optimize_model(model: ir.Model) -> None:
    """Modify `model` in place."""
    optimizer.inline(model)
    for _ in range(_ITERATION_COUNT):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        RewritePass(_EXACT_RULES)(model)
        passes.RemoveUnusedNodesPass()(model)
    ir.passes.Sequential(
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)
    _protect_norm_epsilons(model.graph)


def _protect_norm_epsilons(graph: ir.Graph) -> None:
    """Write `variance + epsilon` as a `Sum` where ONNX Runtime would fuse the norm incorrectly.

    Its fusions match `Add`, and in 1.30 use 1e-5 unless the second input is an fp32 scalar.
    """
    for node in graph:
        if node.op_type == "Add" and any(x.op_type == "ReduceMean" for x in node.predecessors()):
            epsilon = getattr(node.inputs[1], "const_value", None)
            if epsilon is None or (epsilon.dtype, epsilon.size) != (ir.DataType.FLOAT, 1):
                node.op_type = "Sum"
