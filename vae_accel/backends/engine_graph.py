"""The ONNX graph from which engines are built, for the cache and for bundles alike."""

from pathlib import Path
from typing import NotRequired, TypedDict

from vae_accel.backends.protocol import Job
from vae_accel.onnx.export import export_onnx
from vae_accel.onnx.qdq import HEADROOM, Pairs
from vae_accel.onnx.rewrites import rewrite_for_engine
from vae_accel.settings import QUANTIZED

# Activations only roughly follow their latents' peak, so not all of the headroom is given out.
_USABLE_HEADROOM = 0.75


class Facts(TypedDict):
    """Fields of a `Runner`."""

    rewrites: dict[str, int]
    notes: list[str]
    largest_latent: NotRequired[float]


def write_engine_graph(job: Job, path: Path, opset: int) -> Facts:
    program = job.program()
    rewrite_for_engine(program, job.settings.rewrites, by_subpixel=job.precision not in QUANTIZED)
    facts = Facts(rewrites=program.rewrites, notes=[])
    if job.precision in QUANTIZED:
        scheme = Pairs(job.precision)
        ranges = scheme.calibrate(program, job.samples, job.settings.min_psnr, job.sample_state())
        facts["notes"].append(scheme.quantize(program, ranges))
        room = _USABLE_HEADROOM * HEADROOM[job.precision]
        facts["largest_latent"] = room * job.samples.abs().max().item()
    export_onnx(program, path, opset)
    return facts
