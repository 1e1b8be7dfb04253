"""The contract of the decode function, whatever runs behind it."""

import copy
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Function, error, frames_of, load_golden, small_decoder, warnings_in
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from vae_accel import make_batched_decode_fn
from vae_accel.runtime.dispatcher import MAX_RESIDENT_SHAPES
from vae_accel.runtime.module_guard import get_ids

pytestmark = pytest.mark.usefixtures("stand_ins")


def built(decoder, batch_size=4, **options):
    return make_batched_decode_fn(decoder, batch_size, use_tensorrt=True, **options)


def assert_right(decode, decoder, latents, tolerance=1e-5, backend="tensorrt"):
    frames = decode(latents)
    assert error(frames, frames_of(decoder, latents)) < tolerance
    assert decode.report.backend == backend
    return frames


@given(st.integers(0, 3), st.integers(0, 7), st.integers(1, 6))
def test_any_clips_in_any_chunks(stand_ins, clips, length, batch_size):
    torch.manual_seed(0)
    decoder, latents = small_decoder(), torch.randn(clips, length, 4, 3, 5)
    decode = built(decoder, batch_size)
    decode(torch.randn(1, 1, 4, 3, 5))
    builds, chunks = len(stand_ins["tensorrt"].builds), stand_ins["tensorrt"].chunks
    chunks.clear()
    frames = decode(latents)
    assert frames.shape == (clips, length, 3, 6, 10)
    assert torch.allclose(frames, frames_of(decoder, latents), atol=1e-5)
    assert sum(chunks) == max(1, clips * length)
    assert max(chunks) <= batch_size
    assert len(stand_ins["tensorrt"].builds) == builds


def test_the_caller_owns_the_result_and_keeps_the_input():
    decoder = Function(lambda m, x: m.inner(x.mul_(2)), inner=small_decoder())
    whole = torch.randn(2, 6, 4, 5, 8, requires_grad=True)
    before, strided = whole.detach().clone(), whole[:, ::2, :, :, 1::2]
    decode = built(decoder)
    first = decode(strided)
    kept = first.clone()
    decode(strided + 1)
    assert torch.equal(first, kept)
    assert torch.equal(whole, before)
    assert first.is_contiguous()
    assert not first.requires_grad
    assert error(first, frames_of(decoder, strided.detach().clone())) < 1e-5
    assert decode.report.backend == "tensorrt"


def test_the_decoder_and_the_process_are_left_as_they_were():
    decoder, latents, _ = load_golden("v1_square_middle")
    decoder = decoder.bfloat16()
    before, text = copy.deepcopy(decoder.state_dict()), repr(decoder)

    def process():
        cudnn = torch.backends.cudnn
        return dict(os.environ), cudnn.allow_tf32, cudnn.benchmark, torch.get_rng_state().tolist()

    state = process()
    assert built(decoder)(latents).dtype == torch.bfloat16
    assert process() == state
    assert repr(decoder) == text
    torch.testing.assert_close(decoder.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("backend", ["tensorrt", "eager"])
def test_latents_are_cast(dtype, backend):
    decoder, latents = small_decoder(), torch.randn(1, 2, 4, 3, 3).to(dtype)
    frames = make_batched_decode_fn(decoder, backend=backend)(latents)
    assert frames.dtype == torch.float32
    assert error(frames, frames_of(decoder, latents.float())) < 1e-5


def test_bytes():
    latents = torch.tensor([-2, -1, 0.004, 0.5, 1, 3]).view(1, 1, 3, 1, 2)
    frames = built(Function(lambda _, x: x * 1), output="uint8")(latents)
    assert (frames.dtype, frames.is_contiguous()) == (torch.uint8, True)
    assert frames.tolist() == [[[[[0, 128, 255], [0, 191, 255]]]]]


def test_it_builds_at_once_when_the_shape_is_known(stand_ins):
    assert built(small_decoder()).report.backend is None
    assert built(small_decoder(), example=(4, 3, 3)).report.backend == "tensorrt"
    assert built(load_golden("v1_square_middle")[0]).report.backend == "tensorrt"
    assert len(stand_ins["tensorrt"].builds) == 2


@pytest.mark.parametrize("example", [None, (4, 3, 3)])
@pytest.mark.parametrize(
    ("latents", "message"),
    [
        (torch.zeros(2, 4, 3, 3), r"expected latents of \[B,T,C,h,w\], got \[2, 4, 3, 3\]"),
        (torch.zeros(1, 1, 5, 3, 3), "4 channels"),
        (torch.zeros(1, 1, 4, 0, 3), r"got \[1, 1, 4, 0, 3\]"),
        (torch.zeros(1, 1, 4, 3, 3, dtype=torch.int64), "got torch.int64"),
        ([1.0], "got list"),
    ],
)
def test_bad_latents_are_named_and_the_next_call_works(latents, message, example):
    decoder = small_decoder()
    decode = built(decoder, example=example)
    with pytest.raises(ValueError, match=message):
        decode(latents)
    assert_right(decode, decoder, torch.randn(1, 2, 4, 3, 3))


@pytest.mark.parametrize(
    "function", [lambda _, x: x[:, 0], lambda _, x: {"a": x, "b": x}, lambda _, x: {"a": 1}]
)
def test_a_decoder_must_return_frames(function):
    with pytest.raises(ValueError, match=r"expected the decoder to return frames of \[1,C,H,W\]"):
        built(Function(function))(torch.randn(1, 1, 4, 3, 3))


def test_few_shapes_stay_resident_and_each_builds_once(stand_ins):
    decoder = small_decoder()
    decode, widths = built(decoder, 1), range(1, MAX_RESIDENT_SHAPES + 3)
    for width in [*widths, *widths]:
        assert_right(decode, decoder, torch.randn(1, 2, 4, 3, width))
    assert len(decode.dispatcher.plans) == MAX_RESIDENT_SHAPES
    assert len(stand_ins["tensorrt"].builds) == len(widths)
    decode.close()
    assert not decode.dispatcher.plans


def test_overflow_moves_to_bf16_and_stays(stand_ins, caplog):
    decoder = Function(lambda m, x: (m.inner(x) / 1e4).clamp(-50, 50), inner=small_decoder())
    decode, latents = built(decoder, precision="fp16"), torch.randn(1, 3, 4, 3, 3)
    decode(latents)
    assert decode.report.precision == "fp16"
    assert_right(decode, decoder, 3e5 * latents, 2e-2)
    decode(latents)
    assert decode.report.precision == "bf16"
    assert stand_ins["tensorrt"].builds == ["fp16", "bf16"]
    assert warnings_in(caplog) == ["Moving from fp16 to bf16: a value overflowed fp16."]


def test_overflow_while_building_moves_to_bf16():
    decoder = Function(lambda m, x: (m.inner(x * 300 * 300) / 1e4).tanh(), inner=small_decoder())
    decode = built(decoder, precision="fp16")
    assert_right(decode, decoder, torch.randn(1, 2, 4, 6, 6), 3e-2)
    assert decode.report.precision == "bf16"


def test_nan_latents_spoil_only_their_own_frame():
    decoder, latents = small_decoder(), torch.randn(1, 3, 4, 3, 3)
    latents[0, 1] = torch.nan
    decode = built(decoder, precision="fp16")
    frames = decode(latents)
    assert frames[0, 1].isnan().all()
    assert error(frames[:, ::2], frames_of(decoder, latents[:, ::2])) < 2e-3
    assert (decode.report.backend, decode.report.precision) == ("tensorrt", "fp16")


def assign_new_weights(decoder):
    decoder.load_state_dict(small_decoder().state_dict(), assign=True)


def load_under_inference_mode(decoder):
    with torch.inference_mode():
        decoder.load_state_dict(small_decoder().state_dict())


def take_a_fused_step(decoder):
    decoder(torch.randn(2, 4, 3, 3)).sum().backward()
    torch.optim.Adam(decoder.parameters(), 0.1, fused=True).step()


def merge_a_lora(decoder):
    with torch.no_grad():
        decoder[0].weight += (torch.randn(8, 2) @ torch.randn(2, 36)).view(8, 4, 3, 3) / 10


CHANGES = {
    "LoRA": merge_a_lora,
    "fused optimiser": take_a_fused_step,
    "load_state_dict": lambda d: d.load_state_dict(small_decoder().state_dict()),
    "assign": assign_new_weights,
    "inference mode": load_under_inference_mode,
    "data": lambda d: d[0].weight.data.mul_(2),
    "submodule": lambda d: d.__setitem__(1, nn.Tanh()),
    "setting": lambda d: setattr(d[0], "padding_mode", "reflect"),
    "hook": lambda d: d[1].register_forward_hook(lambda _, __, y: 2 * y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_decoder_is_followed(change):
    decoder, latents = small_decoder(), torch.randn(1, 2, 4, 3, 3)
    decode = built(decoder)
    before = assert_right(decode, decoder, latents)
    CHANGES[change](decoder)
    after = assert_right(
        decode, decoder, latents, backend="eager" if change == "hook" else "tensorrt"
    )
    assert error(after, before) > 0.05


@pytest.mark.parametrize(
    ("decoder", "reason"),
    [
        (Function(lambda _, x: x + 0 * torch.randn_like(x)), "draws random numbers"),
        (Function(lambda _, x: x if x.sum() > -1e9 else -x), "cannot be traced"),
        (nn.BatchNorm2d(4), "training mode"),
    ],
)
def test_what_cannot_be_captured_runs_on_the_original(decoder, reason, caplog):
    latents = torch.randn(1, 2, 4, 3, 3)
    assert_right(built(decoder), decoder, latents, backend="eager")
    (warning,) = warnings_in(caplog)
    assert reason in warning


@given(st.lists(st.none() | st.floats() | st.lists(st.booleans())).map(tuple))
def test_the_module_guard_reads_each_items_id(items):
    assert memoryview(get_ids(items)).cast("P").tolist() == [*map(id, items)]


@pytest.mark.parametrize("backend", ["eager", "tensorrt"])
def test_autograd_stays_out(backend):
    decoder = small_decoder().requires_grad_()
    decode = make_batched_decode_fn(decoder, backend=backend)
    for wanted in (True, False):
        assert not decode(torch.randn(1, 2, 4, 3, 3, requires_grad=wanted)).requires_grad


def test_frames_that_view_a_parameter_need_no_gradients():
    decoder = Function(lambda own, z: own.inner.weight[: len(z)], inner=nn.Conv2d(4, 4, 3))
    frames = make_batched_decode_fn(decoder, backend="eager")(torch.randn(1, 1, 4, 3, 3))
    assert not frames.requires_grad


def test_a_call_like_the_last_takes_the_short_way_and_keeps_the_contract(monkeypatch):
    decoder, latents = small_decoder(), torch.randn(3, 2, 2, 4, 3, 3)
    decode = built(decoder)
    with torch.inference_mode():
        decode(latents[0])
    monkeypatch.setattr(decode.dispatcher, "decode_compiled", None)
    results = [assert_right(decode, decoder, z) for z in (*latents, latents[0].transpose(0, 1))]
    assert error(results[0], frames_of(decoder, latents[0])) < 1e-5
    assert all(frames.is_contiguous() for frames in results)


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.long, torch.Tensor.to_sparse, torch.Tensor.numpy, lambda z: z.to("meta")]
)
def test_bad_latents_of_the_last_calls_shape_are_refused(spoil):
    decode, latents = built(small_decoder()), torch.randn(1, 2, 4, 3, 3)
    decode(latents)
    with pytest.raises(ValueError, match="expected"):
        decode(spoil(latents))


def test_frames_follow_a_cast_that_keeps_the_weights():
    decoder, latents = small_decoder().bfloat16().float(), torch.randn(1, 2, 4, 3, 3)
    decode = built(decoder)
    decode(latents)
    for dtype in (torch.bfloat16, torch.float32):
        decoder.to(dtype)
        assert decode(latents).dtype == dtype


def test_nan_latents_on_the_short_way_rule_nothing_out():
    decoder, latents = small_decoder(), torch.randn(1, 2, 4, 3, 3)
    decode = built(decoder, precision="fp16")
    decode(latents)
    assert decode(latents * torch.nan).isnan().all()
    assert_right(decode, decoder, latents, 2e-3)
    assert decode.report.precision == "fp16"


def test_closing_frees_the_last_calls_build():
    decode = built(small_decoder())
    decode(torch.randn(1, 2, 4, 3, 3))
    (plan,) = map(weakref.ref, decode.dispatcher.plans.values())
    decode.close()
    assert plan() is None


def test_the_callers_modes_change_only_the_dtype():
    decoder, latents = small_decoder(), torch.randn(1, 2, 4, 3, 3)
    with torch.inference_mode(), torch.autocast("cpu"):
        decode = built(decoder, example=latents)
        inside = decode(latents)
    assert torch.equal(inside, assert_right(decode, decoder, latents).bfloat16())
    assert inside.dtype == torch.bfloat16


def test_threads_get_their_own_frames():
    decoder = small_decoder()
    decode, clips = built(decoder), [torch.randn(1, 5, 4, 3, 3 + i % 2) for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for clip, frames in zip(clips, pool.map(decode, clips), strict=True):
            assert error(frames, frames_of(decoder, clip)) < 1e-5


@pytest.mark.parametrize("length", [1, 4])
def test_axes_are_declared_and_clips_never_mix(length):
    decoder, latents = small_decoder(), torch.randn(2, length, 4, 4, 4)
    frames = assert_right(built(decoder), decoder, latents)
    assert error(frames[1], decoder(latents[1])) < 1e-5


def test_an_unplanned_shape_is_built_and_never_padded():
    decoder = small_decoder()
    assert_right(built(decoder, example=(4, 8, 8)), decoder, torch.randn(1, 5, 4, 9, 15))
