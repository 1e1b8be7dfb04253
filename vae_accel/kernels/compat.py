"""What differs between the Triton versions that we support."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

_SLICES_BUFFERS = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


@gluon.jit
def span(
    whole: gl.shared_memory_descriptor,
    parts: gl.constexpr,
    start: gl.constexpr,
    count: gl.constexpr,
    shape: gl.constexpr,
    layout: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """Of a matrix's equal `parts`, `count` from any one on, as `shape`."""
    divided: gl.constexpr = [parts, whole.shape[0] // parts, whole.shape[1]]
    if _SLICES_BUFFERS:
        chosen = whole.reinterpret(whole.dtype, divided, whole.layout).slice(start, count)
        return chosen.reinterpret(whole.dtype, shape, layout)
    else:
        first = whole._reinterpret(whole.dtype, divided, whole.layout).index(start)
        return first._reinterpret(whole.dtype, shape, layout)
