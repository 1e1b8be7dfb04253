"""The video VAEs that decode whole clips, on each real backend."""

import pytest
import torch
from helpers import error, require

pytest.importorskip("diffusers")

from small_vaes import WHOLE_CLIPS

from vae_accel import accelerate
from vae_accel.torch_state import without_tf32


@pytest.mark.parametrize(
    ("backend", "precision", "device_type"),
    [
        ("onnxruntime", "fp32", "cpu"),
        *(
            pytest.param(backend, "fp16", "cuda", marks=pytest.mark.gpu)
            for backend in ("triton", "compile", "tensorrt")
        ),
    ],
)
@pytest.mark.parametrize("family", WHOLE_CLIPS)
def test_frames_match_the_original(family, backend, precision, device_type):
    require(backend, device_type)
    vae = WHOLE_CLIPS[family]().to(device_type)
    # Five latents make CogVideoX decode two chunks, through its convolution cache.
    shape, options = ((3, 4, 2, 3), {"num_frames": 3}) if family == "svd" else ((1, 4, 5, 2, 3), {})
    clips = torch.randn(2, *shape, device=device_type)
    with torch.no_grad():
        with without_tf32():
            expected = [vae.decode(clip, **options).sample for clip in clips]
        handle = accelerate(vae, backend=backend, precision=precision)
        actual = [vae.decode(clip, **options).sample for clip in clips]
    assert max(map(error, actual, expected)) < {"fp32": 2e-5, "fp16": 1e-2}[precision]
    assert (handle.report.backend, handle.report.precision) == (backend, precision)
