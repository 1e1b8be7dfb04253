"""Which back end runs, and what happens when one fails."""

import os
import re

import pytest
import torch
from helpers import Function, error, frames_of, run_python, small_decoder, warnings_in

from vae_accel import BackendError, InputError, make_batched_decode_fn
from vae_accel.backends.compile import inductor_options
from vae_accel.settings import Rewrites, Settings

SHAPE = (4, 24, 24)


def outcome(decoder=None, **options):
    decoder, latents = decoder or small_decoder(), torch.randn(1, 3, *SHAPE)
    decode = make_batched_decode_fn(decoder, 2, **options)
    assert error(decode(latents), frames_of(decoder, latents)) < 1e-5
    return decode.report


def failures(report):
    return {attempt.backend: attempt.failure for attempt in report.attempts if attempt.failure}


@pytest.mark.parametrize(("slow", "chosen"), [("onnxruntime", "eager"), ("eager", "onnxruntime")])
def test_the_default_keeps_the_faster_and_remembers(slow, chosen, stand_ins, monkeypatch, caplog):
    monkeypatch.setattr(
        "vae_accel.runtime.build.Build.milliseconds", lambda b: 1.0 + (b.backend == slow)
    )
    decoder = small_decoder()
    first = outcome(decoder)
    assert first.backend == chosen
    assert "slower" in str(first)
    monkeypatch.delattr("vae_accel.runtime.build.Build.milliseconds")
    again = outcome(decoder)
    assert (again.backend, again.attempts) == (chosen, first.attempts)
    assert len(stand_ins["onnxruntime"].builds) == 1
    assert not warnings_in(caplog)


def test_a_failed_build_warns_once_and_leaves_nothing(stand_ins, cache_dir, caplog):
    stand_ins["tensorrt"].build_error = RuntimeError("no tactics")
    decode = make_batched_decode_fn(small_decoder(), use_tensorrt=True)
    for width in (3, 4):
        decode(torch.randn(1, 1, 4, 3, width))
    assert decode.report.backend == "compile"
    assert warnings_in(caplog) == [
        "Not using tensorrt in fp32: RuntimeError: no tactics. Using compile in fp32."
    ]
    assert not list(cache_dir.glob("*.partial"))


def test_the_last_resort_is_eager(stand_ins):
    stand_ins["tensorrt"].missing = "not installed"
    stand_ins["compile"].build_error = OSError("no C compiler")
    report = outcome(use_tensorrt=True)
    assert report.backend == "eager"
    assert failures(report) == {"tensorrt": "not installed", "compile": "OSError: no C compiler"}


def test_a_named_back_end_never_falls_back(stand_ins):
    stand_ins["tensorrt"].missing = "not installed"
    with pytest.raises(BackendError, match="cannot use tensorrt: not installed"):
        outcome(backend="tensorrt")


def one_patch(frames):
    frames = frames.clone()
    frames[..., 20:24, 20:24] *= 1.05
    return frames


def wrong_border(frames):
    return torch.cat([frames[..., :-1], frames[..., -2:-1]], -1)


SPOILS = {
    "border": wrong_border,
    "shift": lambda frames: frames.roll(1, 3),
    "bias": lambda frames: frames + 0.01,
    "channels": lambda frames: frames.flip(1),
    "patch": one_patch,
    "order": lambda frames: frames.flip(0),
    "size": lambda frames: frames[..., 1:],
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("spoil", SPOILS)
def test_a_wrong_build_is_rejected(spoil, precision, stand_ins):
    stand_ins["tensorrt"].spoil = SPOILS[spoil]
    decode = make_batched_decode_fn(small_decoder(), 2, True, precision=precision, example=SHAPE)
    assert decode.report.backend == "compile"
    assert list(failures(decode.report)) == ["tensorrt"]


def test_a_lost_bias_is_rejected(stand_ins, monkeypatch):
    def lose_a_bias(program):
        next(program.calls(torch.ops.aten.conv2d.default)).update_arg(2, None)

    monkeypatch.setattr("vae_accel.backends.protocol.fold_constants", lose_a_bias)
    with pytest.raises(BackendError, match="its error is"):
        outcome(backend="tensorrt", precision="fp16")


def test_without_triton_or_a_c_compiler_it_still_decodes(tmp_path):
    program = """
import sys, torch
sys.modules |= dict.fromkeys(["triton", "onnxruntime"])
from vae_accel import make_batched_decode_fn
decoder = torch.nn.Sequential(torch.nn.Conv2d(4, 3, 1), torch.nn.SiLU()).eval()
decode, latents = make_batched_decode_fn(decoder, 1), torch.randn(1, 1, 4, 3, 3)
assert torch.allclose(decode(latents)[0], decoder(latents[0]))
print(decode.report.backend, *(attempt.failure for attempt in decode.report.attempts))
"""
    hidden = {"CC": "none", "CXX": "none", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = run_python("-c", program, env=os.environ | hidden)
    assert re.match("eager onnxruntime is not installed .* compiler", done.stdout), done.stderr


def test_the_first_real_latents_are_verified_too(stand_ins):
    stand_ins["tensorrt"].spoil = lambda frames: frames.clamp(-20, 20)
    decode = make_batched_decode_fn(Function(lambda _, x: 2 * x), 2, True, example=SHAPE)
    decode(torch.zeros(1, 1, *SHAPE))
    assert decode.report.backend == "tensorrt"
    latents = 50 * torch.randn(1, 1, *SHAPE)
    assert torch.equal(decode(latents), 2 * latents)
    assert decode.report.backend == "compile"


@pytest.mark.parametrize("spoil", [lambda _: 1 / 0, lambda frames: frames * torch.nan])
def test_a_back_end_that_fails_mid_run_is_not_tried_again(spoil, stand_ins, caplog):
    decoder, latents, engine = small_decoder(), torch.randn(1, 1, *SHAPE), stand_ins["tensorrt"]
    decode = make_batched_decode_fn(decoder, 2, True)
    decode(latents)
    engine.spoil, engine.chunks = spoil, []
    for _ in range(3):
        assert error(decode(latents), frames_of(decoder, latents)) < 1e-5
    assert (decode.report.backend, len(engine.chunks), len(warnings_in(caplog))) == (
        "compile",
        1,
        1,
    )


def test_the_fallback_for_an_engine_autotunes():
    assert inductor_options(Settings.resolve(use_tensorrt=True))["max_autotune"]
    assert "max_autotune" not in inductor_options(Settings.resolve())


@pytest.mark.parametrize("use_tensorrt", [None, True])
def test_inductor_never_writes_over_a_kernels_input(use_tensorrt):
    assert inductor_options(Settings.resolve(use_tensorrt=use_tensorrt))["inplace_buffers"] is False


@pytest.mark.parametrize(
    ("variables", "arguments", "expected"),
    [
        ({}, {}, {"use_tensorrt": None, "backend": None, "rewrites": Rewrites()}),
        ({"TENSORRT_ENABLED": "1"}, {}, {"use_tensorrt": None}),
        ({"TENSORRT_ENABLED": " Off "}, {}, {"use_tensorrt": False}),
        ({"TENSORRT_ENABLED": "false"}, {"use_tensorrt": True}, {"use_tensorrt": True}),
        ({"TENSORRT_ENGINE_PATH": "a.trt"}, {}, {"use_tensorrt": True}),
        ({"TENSORRT_PRECISION": "FP32"}, {}, {"tensorrt_precision": "fp32", "precision": None}),
        ({"TENSORRT_PRECISION": "fp32"}, {"precision": "bf16"}, {"tensorrt_precision": "bf16"}),
        ({"VAE_ACCEL_PRECISION": "bf16"}, {}, {"tensorrt_precision": "bf16", "precision": "bf16"}),
        ({"VAE_ACCEL_BACKEND": "eager"}, {}, {"backend": "eager"}),
        ({"VAE_ACCEL_BACKEND": "eager"}, {"use_tensorrt": True}, {"backend": None}),
        ({"TENSORRT_MAX_CACHE_SIZE_MB": "3"}, {}, {"max_cache_bytes": 3 << 20}),
        (
            {"REPLACE_SANA": "0", "SIMPLIFY_ATTENTION": "no"},
            {},
            {"rewrites": Rewrites(True, False, False)},
        ),
        ({"REPLACE_LANDSCAPE": "0"}, {}, {"rewrites": Rewrites(landscape=False)}),
    ],
)
def test_settings(variables, arguments, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = Settings.resolve(**arguments)
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    "name",
    [
        "TENSORRT_ENABLED",
        "TENSORRT_PRECISION",
        "TENSORRT_MAX_CACHE_SIZE_MB",
        "REPLACE_SANA",
        "VAE_ACCEL_BACKEND",
    ],
)
def test_a_bad_variable_is_named(name, monkeypatch):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(InputError, match=f"{name} must be .*, got 'maybe'"):
        make_batched_decode_fn(small_decoder())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a positive integer"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"backend": "eager", "use_tensorrt": True}, "contradicts"),
        ({"guard": False, "precision": "fp16"}, "can overflow"),
        ({"output": "bytes"}, "output must be one of"),
        ({"example": (4, 4)}, "expected example"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        make_batched_decode_fn(small_decoder(), **arguments)
