"""With nothing but zeros before it, a frame meets only the last slice of a 3-D kernel."""

from vae_accel.graph.patterns import as_causal_convolution
from vae_accel.graph.program import Program, aten, value


def flatten_first_frames(program: Program) -> None:
    for node in program.calls(aten.conv3d.default):
        conv = as_causal_convolution(node)
        if conv and value(conv.source).shape[2] == 1 and conv.zeros == conv.weight.shape[2] - 1:
            weights = program.insert_weights(node, conv.weight[:, :, -1], conv.bias)
            x = program.insert(node, aten.select.int, conv.source, 2, 0)
            x = program.insert(node, aten.conv2d.default, x, *weights, [1, 1], [conv.size // 2] * 2)
            x = program.insert(node, aten.unsqueeze.default, x, 2)
            program.replace(node, x, "3-D convolution of one frame as 2-D")
