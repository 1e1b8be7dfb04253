"""Hand-written norms keep their statistics in fp32, since squares leave fp16 from 256 on."""

from functools import partial

import torch
from torch import fx

from vae_accel.graph.program import Program, arguments_of, aten, is_call, named_arguments, value

_NORMS = (aten.linalg_vector_norm, aten.norm, aten.std)
_LEAST_HALF = 2**-24
_ROOTS = (aten.sqrt, aten.rsqrt)
_BETWEEN = (aten.mean, aten.sum, aten.add, aten.mul, aten.div, aten.clamp, aten.clamp_min)


def widen_statistics(program: Program) -> None:
    for node in program.calls():
        if getattr(value(node), "dtype", None) != torch.float16 or not (chain := _statistic(node)):
            continue
        (source,) = node.all_input_nodes
        x = program.insert(node, aten._to_copy.default, source, dtype=torch.float32)
        for link in chain:
            arguments = (x if isinstance(a, fx.Node) else a for a in arguments_of(link))
            x = program.insert(link, link.target, *arguments, **link.kwargs)  # type: ignore[arg-type]
        narrow = program.insert(chain[-1], aten._to_copy.default, x, dtype=torch.float16)
        program.replace(chain[-1], narrow, "norm's statistics in fp32")
        # A floor that rounds to zero would let a blank pixel divide zero by zero.
        for user in list(narrow.users):
            if is_call(user, aten.clamp_min.default) and 0 < arguments_of(user)[1] < _LEAST_HALF:
                user.update_arg(1, _LEAST_HALF)


def _statistic(node: fx.Node) -> list[fx.Node]:
    """The operators from a square to its root, if the node starts such a chain."""
    if len(node.all_input_nodes) != 1 or "dtype" in node.kwargs:
        return []
    if _packet(node) in _NORMS:
        return [node]
    if not (
        _packet(node) in (aten.square, aten.var) or _is_power(node, 2) or _is_own_product(node)
    ):
        return []
    chain = [node]
    while len(node.users) == 1:
        (node,) = node.users
        chain.append(node)
        if len(node.all_input_nodes) != 1 or "dtype" in node.kwargs:
            break
        if _packet(node) in _ROOTS or _is_power(node, 0.5, -0.5):
            return chain
        if _packet(node) not in _BETWEEN:
            break
    return []


def _packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _is_power(node: fx.Node, *exponents: float) -> bool:
    return is_call(node, aten.pow.Tensor_Scalar) and node.args[1] in exponents


def _is_own_product(node: fx.Node) -> bool:
    return is_call(node, aten.mul.Tensor) and node.args[0] is node.args[1]


def decompose_rms_norm(program: Program) -> None:
    """On CUDA, torch 2.11 turns it into a fused operator that has no ONNX translation."""
    for node in program.calls(aten.rms_norm.default):
        arguments, dtype = named_arguments(node), value(node).dtype
        wide_dtype = torch.promote_types(dtype, torch.float32)
        epsilon = torch.finfo(wide_dtype).eps if arguments["eps"] is None else arguments["eps"]
        axes = [*range(-len(arguments["normalized_shape"]), 0)]
        insert = partial(program.insert, node)
        x = insert(aten._to_copy.default, arguments["input"], dtype=wide_dtype)
        mean_square = insert(aten.mean.dim, insert(aten.mul.Tensor, x, x), axes, True)
        scale = insert(aten.rsqrt.default, insert(aten.add.Tensor, mean_square, epsilon))
        result = insert(aten._to_copy.default, insert(aten.mul.Tensor, x, scale), dtype=dtype)
        if arguments["weight"] is not None:
            result = insert(aten.mul.Tensor, result, arguments["weight"])
        program.replace(node, result, "RMSNorm decomposed")
