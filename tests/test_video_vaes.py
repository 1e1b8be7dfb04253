"""diffusers' video VAEs, whole, streamed and through `accelerate`."""

import copy
import math

import pytest
import torch
from helpers import CPU, error, require
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("diffusers")

from small_vaes import CAUSAL, WHOLE_CLIPS, wan, wan_2_2

from vae_accel import BackendError, InputError, accelerate, make_batched_decode_fn
from vae_accel.graph.calibration import Emulator
from vae_accel.models.diffusers import decoder_of
from vae_accel.models.taehv import Taehv, Variant
from vae_accel.runtime.clip_workloads import workload_for
from vae_accel.settings import Settings
from vae_accel.torch_state import without_tf32
from vae_accel.verify import distance


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad(), without_tf32():
        yield


def shallow(width=8):
    return wan(base_dim=width, dim_mult=[1, 2], temperal_downsample=[True])


def original(vae, clips):
    return type(vae).decode(vae, clips.transpose(1, 2)).sample.transpose(1, 2)


@pytest.mark.parametrize("family", CAUSAL)
def test_whole_and_streamed(family, stand_ins):
    vae, clips = CAUSAL[family](), torch.randn(2, 4, 4, 2, 3)
    decode, expected = make_batched_decode_fn(vae, backend="onnxruntime"), original(vae, clips)
    assert expected.shape[:3] == (2, 13, 3)
    assert error(decode(clips), expected) < 1e-5

    @settings(max_examples=5)
    @given(st.lists(st.integers(0, 4), min_size=1, max_size=3))
    def check(cuts):
        stream = decode.stream()
        parts = [stream.push(part) for part in clips.tensor_split(sorted(cuts), 1)]
        assert error(torch.cat(parts, 1), expected) < 1e-5

    check()
    report = decode.report
    vae.encode(original(vae, clips[:1, :1]).transpose(1, 2))  # each replaces the VAE's caches
    assert error(decode(clips[:, :1]), expected[:, :1]) < 1e-5
    assert decode.report is report
    again = make_batched_decode_fn(vae, backend="onnxruntime")
    assert error(again(clips), expected) < 1e-5
    assert again.report.from_cache
    assert stand_ins["onnxruntime"].builds == ["fp32"] * 2


@pytest.mark.parametrize(
    ("backend", "precision"),
    [
        ("eager", "fp32"),
        ("onnxruntime", "fp32"),
        ("triton", "fp16"),
        pytest.param("compile", "fp16", marks=pytest.mark.gpu),
        pytest.param("triton", "fp8", marks=pytest.mark.gpu),
    ],
)
def test_each_back_end(backend, precision, device, monkeypatch):
    monkeypatch.setattr("vae_accel.runtime.build.Build.milliseconds", lambda _: 1.0)
    require(backend, device := CPU if backend == "onnxruntime" else device)
    vae = shallow(96 if device.type == "cuda" else 4).to(device)
    clips = torch.randn(1, 4, 4, 3, 5, device=device)
    decode = make_batched_decode_fn(vae, backend=backend, precision=precision, min_psnr=25)
    limit = {"fp32": 1e-5, "fp16": 5e-3, "fp8": 0.3}[precision]
    assert error(decode(clips), original(vae, clips)) < limit
    assert (decode.report.backend, decode.report.precision) == (backend, precision)


@pytest.mark.gpu
def test_compile_does_not_race_when_warps_share_values(monkeypatch):
    """On a busy GPU, Inductor's timing may choose any of a kernel's configurations."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._inductor.utils import fresh_cache

    shares = []

    def values_per_thread(launcher):
        blocks = (size for name, size in launcher.config.kwargs.items() if "BLOCK" in name)
        return math.prod(blocks) / (32 * launcher.config.num_warps)

    def choose_the_sparsest(kernel, *_, **__):
        kernel.launchers = [min(kernel.launchers, key=values_per_thread)]
        shares.append(values_per_thread(kernel.launchers[0]))

    monkeypatch.setattr(CachingAutotuner, "autotune_to_one_config", choose_the_sparsest)
    vae, clips = shallow(96).cuda(), torch.randn(1, 4, 4, 3, 5, device="cuda")
    decode = make_batched_decode_fn(vae, backend="compile", precision="fp16")
    with fresh_cache():
        first, *others = (decode(clips) for _ in range(50))
    assert min(shares) < 1
    assert all(torch.equal(frames, first) for frames in others)
    assert error(first, original(vae, clips)) < 5e-3
    assert (decode.report.backend, decode.report.precision) == ("compile", "fp16")


def test_wan_2_2_runs_on_our_kernels(device, monkeypatch):
    monkeypatch.setattr("vae_accel.runtime.build.Build.milliseconds", lambda _: 1.0)
    shape = {"dim_mult": [1, 1], "temperal_downsample": [True], "num_res_blocks": 0}
    vae = wan(is_residual=True, base_dim=4, decoder_base_dim=4, **shape).to(device)
    clips = torch.randn(1, 3, 4, 2, 3, device=device)
    decode = make_batched_decode_fn(vae, backend="triton", precision="fp16")
    assert error(decode(clips), original(vae, clips)) < 5e-3
    assert decode.report.rewrites["repeated shortcut in one pass"] == 2


@pytest.mark.parametrize(
    ("make", "counts"),
    [
        (lambda: decoder_of(wan_2_2()), [22, 2, 1, 0, 3]),
        (lambda: decoder_of(CAUSAL["qwen"]()), [22, 2, 1, 0, 0]),
        (lambda: Taehv(Variant(4, 2), width=8), [9, 3, 0, 1, 0]),
    ],
)
def test_a_causal_step_is_rewritten_exactly(make, counts):
    pytest.importorskip("triton")
    from vae_accel.backends.triton.fusion import fuse
    from vae_accel.backends.triton.heads import fuse_unpatching
    from vae_accel.backends.triton.lowering import lower

    decoder = make()
    workload = workload_for(decoder, (4, 2, 3), CPU, torch.float32, Settings.resolve(), None)
    workload.trace(torch.float32)
    for job in workload.jobs("fp32"):
        lower(program := job.program())
        fuse(program)
        fuse_unpatching(program)
        inputs = (job.samples[:1], *job.sample_state())
        torch.testing.assert_close(
            Emulator(program).run(*inputs), decoder.step(*inputs), atol=1e-4, rtol=1e-4
        )
    names = ["history read where it lies", "frames upsampled in time where they belong"]
    names += ["attention with its projections folded", "pixel shuffle and clamp in one pass"]
    names += ["repeated shortcut in one pass"]
    assert [program.rewrites[name] for name in names] == counts


def test_fp8_keeps_its_floor_far_into_a_clip():
    pytest.importorskip("triton")
    from vae_accel.backends.triton.fp8 import Fp8Products
    from vae_accel.backends.triton.lowering import lower

    decoder, scheme = (
        decoder_of(wan(base_dim=32, dim_mult=[1], temperal_downsample=[])),
        Fp8Products("fp8"),
    )
    settings = Settings.resolve(precision="fp8")
    workload = workload_for(decoder, (4, 4, 5), CPU, torch.float32, settings, None)
    workload.trace(torch.float32)
    steps = [job.program(watched=False) for job in workload.jobs("fp32")]
    for step, job in zip(steps, workload.jobs("fp32"), strict=True):
        lower(step)
        note = scheme.quantize(step, scheme.calibrate(step, job.samples, 36, job.sample_state()))
    clip = torch.randn(30, 4, 4, 5)
    _, *state = Emulator(steps[0]).run(clip[:1])
    frames = Emulator(steps[1]).frames(clip[1:], state)
    assert 36 < distance(frames[:, 0], decoder(clip[None])[0, 1:]).psnr < 45, note


def test_a_lone_latent_needs_no_state(stand_ins):
    vae, latents = CAUSAL["qwen"](), torch.randn(2, 4, 1, 2, 3)
    expected = vae.decode(latents).sample
    handle = accelerate(vae, backend="onnxruntime")
    assert error(vae.decode(latents, return_dict=False)[0], expected) < 1e-5
    assert stand_ins["onnxruntime"].builds == ["fp32"]
    assert handle.report.backend == "onnxruntime"


def test_encoding_is_no_change_but_new_weights_are(stand_ins):
    vae, latents, backend = shallow(), torch.randn(1, 4, 3, 2, 3), stand_ins["onnxruntime"]
    handle = accelerate(vae, backend="onnxruntime")
    vae.encode(vae.decode(latents).sample[:, :, :1])
    runs = len(backend.chunks)
    vae.decode(z=latents)
    assert len(backend.chunks) == runs + 3
    vae.post_quant_conv = copy.deepcopy(vae.post_quant_conv)
    vae.post_quant_conv.bias += 1
    frames = vae.decode(latents).sample
    handle.remove()
    assert "decode" not in vars(vae)
    assert error(frames, vae.decode(latents).sample) < 1e-5


def test_tiling_matches_diffusers(stand_ins):
    vae, latents = wan_2_2(), torch.randn(1, 4, 3, 2, 3)
    vae.enable_tiling(32, 32, 32, 16)
    expected = vae.decode(latents).sample
    handle = accelerate(vae, backend="onnxruntime")
    assert error(vae.decode(latents).sample, expected) < 1e-5
    assert (handle.report.backend, len(stand_ins["onnxruntime"].builds)) == ("onnxruntime", 4)
    vae.enable_tiling(32, 32, 192, 192)  # a stride above the tile size, which diffusers accepts
    assert error(vae.decode(latents).sample, type(vae).decode(vae, latents).sample) < 1e-5


def test_nothing_is_built_mid_stream_and_a_failure_leaves_nothing(stand_ins):
    vae, clips, backend = shallow(), torch.randn(1, 5, 4, 2, 3), stand_ins["onnxruntime"]
    decode = make_batched_decode_fn(vae, backend="onnxruntime", example=(4, 2, 3))
    assert len(backend.builds) == 2
    stream = decode.stream()
    frames = torch.cat([stream.push(part) for part in clips.split([1, 3, 1], 1)], 1)
    assert error(frames, original(vae, clips)) < 1e-5
    assert len(backend.builds) == 2

    intact, halfway = backend.spoil, len(backend.chunks) + 3
    backend.spoil = lambda frames: 1 / 0 if len(backend.chunks) == halfway else frames
    with pytest.raises(BackendError, match="failed while decoding"):
        decode(clips)
    backend.spoil = intact
    assert torch.equal(decode(clips), frames)


@pytest.mark.parametrize("length", [1, 2])
def test_a_clip_shorter_than_a_temporal_tile(length, stand_ins):
    vae, latents = WHOLE_CLIPS["hunyuan"](), torch.randn(1, 4, length, 2, 3)
    assert vae.use_framewise_decoding
    expected, handle = vae.decode(latents).sample, accelerate(vae, backend="onnxruntime")
    assert expected.shape[2] == 4 * length - 3
    assert error(vae.decode(latents).sample, expected) < 1e-5
    assert handle.report.backend == "onnxruntime"


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("make", [shallow, WHOLE_CLIPS["cogvideox"]])
def test_the_command_saves_every_frame_of_each_clip(make, length, command, tmp_path):
    (vae := make()).save_pretrained(tmp_path / "vae")
    torch.save(clips := torch.randn(2, length, 4, 2, 3), source := tmp_path / "z.pt")
    options = ["--model", tmp_path / "vae", "--device", "cpu", "--backend", "eager"]
    options += ["--latent-space", "vae"]
    command("decode", source, "--out", tmp_path / "f.pt", *options)
    torch.testing.assert_close(
        torch.load(tmp_path / "f.pt"), original(vae, clips), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("family", WHOLE_CLIPS)
def test_decoders_that_cannot_stream(family, stand_ins):
    vae, is_svd = WHOLE_CLIPS[family](), family == "svd"
    arguments = (torch.randn(6, 4, 2, 3), 3) if is_svd else (torch.randn(2, 4, 5, 2, 3),)
    expected = vae.decode(*arguments).sample
    handle = accelerate(vae, backend="onnxruntime")
    assert error(vae.decode(*arguments).sample, expected) < 1e-5
    assert handle.report.backend == "onnxruntime"
    with pytest.raises(InputError, match=r"cannot stream exactly: \w+'s"):
        make_batched_decode_fn(vae).stream()
