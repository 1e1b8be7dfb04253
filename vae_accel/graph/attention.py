"""Attention as `softmax(scale * q @ k.T) @ v`, which every ONNX runtime can build."""

from vae_accel.graph.program import Program, aten, named_arguments, value


def spell_out_attention(program: Program) -> None:
    """Masked, causal and grouped attention are left to the exporter."""
    for node in program.calls(aten.scaled_dot_product_attention.default):
        found = named_arguments(node)
        if found["attn_mask"] is not None or found["is_causal"] or found["enable_gqa"]:
            continue
        scale = (
            value(found["query"]).shape[-1] ** -0.5 if found["scale"] is None else found["scale"]
        )
        # Scaling first keeps the scores within fp16.
        queries = program.insert(node, aten.mul.Tensor, found["query"], scale)
        keys = program.insert(node, aten.transpose.int, found["key"], -2, -1)
        scores = program.insert(node, aten.matmul.default, queries, keys)
        weights = program.insert(node, aten.softmax.int, scores, -1)
        mixed = program.insert(node, aten.matmul.default, weights, found["value"])
        program.replace(node, mixed, "attention as products and a softmax")
