"""Counting an engine's layers by precision, from its inspector's description."""

import re
from collections import Counter
from typing import Any

# Narrowest first, in the spellings of TensorRT 10, 11 and RTX.
_SPELLINGS = {
    "fp8": r"fp8|e4m3",
    "int8": r"\bint8",
    "bf16": r"bf16|bfloat",
    "fp16": r"fp16|half",
    "fp32": r"fp32|float",
}


def count_precisions(described: dict[str, Any]) -> Counter[str]:
    """A layer runs in the narrowest type among its inputs. Some engines only name their layers."""
    counts = Counter[str]()
    for layer in described.get("Layers", ()):
        inputs = layer.get("Inputs", ()) if isinstance(layer, dict) else ()
        types = " ".join(str(x.get("Datatype") or x.get("Format/Datatype")) for x in inputs)
        found = (
            name for name, spelling in _SPELLINGS.items() if re.search(spelling, types.lower())
        )
        if (precision := next(found, None)) is not None:
            counts[precision] += 1
    return counts
