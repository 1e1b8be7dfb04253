"""Building an engine from ONNX. Precision is in the graph, so one path serves all versions."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vae_accel.backends.tensorrt.bindings import (
    call_allocating,
    checked,
    create_instance,
    is_rtx,
    library,
    must_allocate_itself,
    trt_logger,
    version,
    why_missing,
)
from vae_accel.cache import Cache, make_key
from vae_accel.errors import BackendError
from vae_accel.shapes import Profile
from vae_accel.torch_state import is_nvidia

_FLAGS = {"fp16": ["FP16"], "bf16": ["BF16"], "fp8": ["FP16", "FP8"], "int8": ["FP16", "INT8"]}


def opset(precision: str = "fp16") -> int:
    """`Conv` accepts bf16 from opset 22. TensorRT before 10.9 parses it in opset 20 regardless."""
    if why_missing() is None and not is_rtx() and version() < (10, 9):
        return 20
    return 22 if precision == "bf16" else 21


def can_flag(precision: str) -> bool:
    """Whether builder flags can stand in for strong typing, as they could before TensorRT 11."""
    return precision in _FLAGS and not is_rtx() and version() < (11, 0)


def build_engine(
    graph: Path, profiles: Sequence[Profile], cache: Cache, flagged: str | None = None
) -> bytes:
    """TensorRT-RTX builds without a GPU too. `flagged` is a precision to allow by flags."""
    trt = library()
    builder = create_instance("Builder")
    typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(0 if flagged else typed)
    parser = trt.OnnxParser(network, trt_logger())
    if not parser.parse_from_file(str(graph)):
        reasons = "; ".join(str(parser.get_error(i)) for i in range(parser.num_errors))
        raise BackendError(f"TensorRT could not parse the graph: {reasons}")

    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # for the layers' precisions
    config.clear_flag(trt.BuilderFlag.TF32)
    for flag in _FLAGS[flagged] if flagged else ():
        config.set_flag(getattr(trt.BuilderFlag, flag))
    latent = network.get_input(0)  # a step with a state has fixed shapes
    if len(profiles) == 1 and profiles[0].low == profiles[0].high and -1 in tuple(latent.shape):
        latent.shape = profiles[0].low
    dynamic = -1 in tuple(latent.shape)
    if is_rtx():
        if not must_allocate_itself(dynamic):
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # as advised for a CUDA graph
        if torch.cuda.is_available() and is_nvidia(torch.device("cuda")):
            config.num_compute_capabilities = 1
            current = trt.ComputeCapability.CURRENT
            checked(config.set_compute_capability(current, 0), "target this GPU")
    for wanted in profiles if dynamic else ():
        profile = builder.create_optimization_profile()
        profile.set_shape(latent.name, wanted.low, wanted.high, wanted.high)
        config.add_optimization_profile(profile)
    with _timing_cache(config, cache):
        build = partial(builder.build_serialized_network, network, config)
        return bytes(call_allocating(build, "build the engine"))


@contextmanager
def _timing_cache(config: Any, cache: Cache) -> Iterator[None]:
    """Classic TensorRT times its kernels as it builds, and other builds can use those times."""
    if is_rtx():
        yield
        return
    key = make_key("timing cache", library().__version__, torch.cuda.get_device_name())
    timings = config.create_timing_cache(
        base64.b64decode((cache.recall(key) or {}).get("data", ""))
    )
    if not config.set_timing_cache(timings, False):
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    yield
    data = base64.b64encode(bytes(timings.serialize())).decode()
    cache.remember(key, {"label": "TensorRT's kernel timings", "data": data})
