"""Making sure that an fp16 overflow reaches the frames, where the runtime's guard looks for it.

Most operators turn an infinity into an infinity or a NaN. Before any other, such as a clamp, ReLU
or division, the input is summed; if a sum is not finite, the frames become NaN.
"""

import torch
from torch import Tensor, fx

from vae_accel.graph.program import Program, arguments_of, aten, constant, value

_CARRIER_NAMES = """
    add sub mul neg sum mean square abs conv1d conv2d conv3d conv_transpose2d linear matmul mm bmm
    addmm baddbmm einsum leaky_relu silu gelu softmax scaled_dot_product_attention group_norm
    layer_norm rms_norm batch_norm instance_norm avg_pool2d upsample_nearest2d upsample_bilinear2d
    upsample_bicubic2d pixel_shuffle pixel_unshuffle reshape flatten unflatten squeeze unsqueeze
    permute transpose movedim t expand repeat tile repeat_interleave cat stack chunk split
    split_with_sizes unbind slice select narrow index_select pad sym_size zeros_like new_zeros
"""
_SATURATING = (aten.tanh.default, aten.sigmoid.default, aten.clamp.default, aten.relu.default)
_WATCHED = "values watched for overflow"
_CARRIERS = frozenset(getattr(aten, name) for name in _CARRIER_NAMES.split())


def expose_overflow(program: Program, locally: bool = False) -> None:
    """`locally` is cheaper, for runtimes that do not fold a product with zero away."""
    marked_here = _mark_locally(program) if locally else set()
    watched = dict.fromkeys(
        source
        for node in program.calls()
        if node not in marked_here
        for source in _hidden_inputs(node)
        if constant(source) is None and getattr(value(source), "dtype", None) == torch.float16
    )
    if not watched:
        return
    total = None
    for source in watched:
        after = source.next
        while after.op == "placeholder":
            after = after.next
        part = program.insert(after, aten.sum.default, source, dtype=torch.float32)
        total = (
            part if total is None else program.insert(program.output, aten.add.Tensor, total, part)
        )
    frames, *state = program.results
    size = program.insert(program.output, aten.abs.default, total)
    finite = program.insert(program.output, aten.lt.Scalar, size, torch.finfo(torch.float32).max)
    marked = program.insert(program.output, aten.where.ScalarOther, finite, frames, torch.nan)
    program.output.args = ((marked, *state),)
    program.rewrites[_WATCHED] += len(watched)


def _mark_locally(program: Program) -> set[fx.Node]:
    """Adds zero times its input to each function of one value."""
    marked = set()
    for node in program.calls(*_SATURATING):
        source = arguments_of(node)[0]
        if value(source).dtype == torch.float16:
            result = program.insert(node.next, aten.add.Tensor, node, source, alpha=0)
            program.replace(node, result, _WATCHED)
            marked.add(node)
    return marked


def _hidden_inputs(node: fx.Node) -> list[fx.Node]:
    """The inputs whose overflow the node's result might not show."""
    packet = getattr(node.target, "overloadpacket", None)
    if packet in _CARRIERS or packet is None:  # our own kernels keep an overflow visible
        return []
    if packet in (aten.to, aten._to_copy, aten.type_as):
        # Once in fp32, an infinity is no longer followed.
        return [arguments_of(node)[0]]
    if packet == aten.div and isinstance(value(node), Tensor) and not node.kwargs:
        return [source for source in node.all_input_nodes if source is node.args[1]]
    return node.all_input_nodes
