import gc
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import TESTS, error, run_python
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

pytest.importorskip("triton")

from kernel_cases import cases

from vae_accel.backends.triton.tuning import call
from vae_accel.graph.program import channels_last
from vae_accel.kernels.base import FP8, Gpu, Operator
from vae_accel.kernels.packing import packed, packed_weights
from vae_accel.kernels.present import copy_frames, present
from vae_accel.runtime.output import Output
from vae_accel.torch_state import without_tf32

NAMES = list(cases("meta"))
LIMITS = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# A value near the middle of two fp8 numbers may round either way.
FP8_LIMIT = 1e-2


def launchers(case, dtype, device):
    """Each configuration's launcher, with inputs, blank results and the expected ones."""
    gpu = replace(Gpu.of(device), tile_scale=1)
    if not case.runs_on(gpu, dtype) or (dtype == torch.bfloat16 and device.type == "cpu"):
        pytest.skip("not a kernel that runs here")
    inputs = case.inputs(dtype, device)
    with without_tf32():
        expected = case.expected(inputs)
    results = case.blank_results(expected, dtype)
    configs = case.op.configs(gpu, results[0], inputs[0])
    assert configs
    return [case.op.prepare(c, gpu, results[0], inputs[0]) for c in configs], inputs, expected


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_kernel_matches_its_reference(name, dtype, device):
    case = cases(device)[name]
    prepared, inputs, expected = launchers(case, dtype, device)
    for launcher in prepared:
        results = case.blank_results(expected, dtype)
        with without_tf32():  # as a build in fp32 is recorded
            call(launcher, results, inputs)
        for found, wanted in zip(results, expected, strict=True):
            assert error(found, wanted) < (FP8_LIMIT if found.dtype == FP8 else LIMITS[dtype])


@pytest.mark.parametrize("name", ["grouped by 20", "grouped by 32"])
def test_wide_fp32_groups_with_the_shared_memory_of_sm_89(name, device, monkeypatch):
    gpu = replace(Gpu.of(device), shared_memory=99 * 1024)
    monkeypatch.setattr(Gpu, "of", lambda _: gpu)
    case = cases(device)[name]
    (launcher,), inputs, expected = launchers(case, torch.float32, device)
    call(launcher, results := case.blank_results(expected, torch.float32), inputs)
    assert error(results[0], expected[0]) < LIMITS[torch.float32]


@pytest.mark.parametrize("name", ["residual", "shortcut", "product with fp8 copy"])
def test_result_may_overwrite_the_residual(name, device):
    case = cases(device)[name]
    prepared, (x, residual, *rest), expected = launchers(case, torch.float16, device)
    assert case.op.overwritten_input == 1
    for launcher in prepared:
        out, copies = residual.clone(), case.blank_results(expected, torch.float16)[1:]
        call(launcher, [out, *copies], [x, out, *rest])
        assert error(out, expected[0]) < LIMITS[torch.float16]


@pytest.mark.parametrize("name", ["grouped", "head", "upsample", "taps", "block"])
def test_launcher_takes_fewer_frames_and_leaves_the_rest(name, device):
    case = cases(device)[name]
    prepared, inputs, expected = launchers(case, torch.float16, device)
    (out,) = case.blank_results(expected, torch.float16)
    prepared[0](out[:1], *(x[:1] for x in inputs))
    assert error(out[:1], expected[0][:1]) < LIMITS[torch.float16]
    assert out[1:].isnan().all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name",
    [
        *("grouped", "head", "shortcut", "upsample", "block", "group norm", "rms norm", "gate"),
        *("unpatch", "dense", "dense doubling", "packed head"),
    ],
)
@pytest.mark.parametrize("non_finite_value", [torch.inf, -torch.inf, torch.nan])
def test_overflow_stays_visible_in_every_configuration(name, non_finite_value, device):
    case = cases(device)[name]
    prepared, inputs, expected = launchers(case, torch.float16, device)
    inputs[0][0, 1, 2, 3] = non_finite_value
    for index, launcher in enumerate(prepared):
        results = [result.zero_() for result in case.blank_results(expected, torch.float16)]
        call(launcher, results, inputs)
        assert not results[0][0].isfinite().all(), f"configuration {index}"
        assert results[0][1].isfinite().all(), f"configuration {index}"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["quantize", "upsample with fp8 copy", "grouped to fp8", "block in fp8"]
)
def test_fp8_overflow_is_nan_and_not_clipped(name, device):
    case = cases(device)[name]
    prepared, inputs, expected = launchers(case, torch.float16, device)
    large_input = torch.full_like(inputs[0], 400 if case.fp8_input else 2000)
    for index, launcher in enumerate(prepared):
        results = [result.zero_() for result in case.blank_results(expected, torch.float16)]
        call(launcher, results, [large_input])
        assert results[-1].float().isnan().any(), f"configuration {index}"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        "grouped",
        "shortcut",
        "upsample",
        "taps",
        "sort",
        "quantize",
        "dense",
        "dense doubling",
        "group norm",
        "rms norm",
        "gate",
        "linear attention",
        "block",
        "duplicate",
        "unpatch",
        "dense with history",
        "growth with history",
        "packed dense",
        "packed dense of 40",
    ],
)
def test_the_last_frame_past_two_billion_elements_is_right(name, device):
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of free GPU memory")
    case = cases(device)[name]
    past = case.past
    down, across = (1, 1) if name == "packed dense" else (16, 8)
    case.shapes = [(1, c, down * h, across * w) for _, c, h, w in case.shapes]
    small = case.inputs(torch.float16, device)

    def repeated(x, times, layout=torch.channels_last):
        size = (times * len(x), *x.shape[1:])
        return torch.empty(size, dtype=x.dtype, device=device, memory_format=layout).copy_(x[:1])

    if past:  # a still clip, so that every frame has the same history
        small[1] = repeated(small[0], past)
    expected = case.expected(small)
    count = (1 << 31) // max(small[0].numel(), expected[0].numel()) + 2
    inputs = [x if past and i == 1 else repeated(x, count) for i, x in enumerate(small)]
    blanks, gpu = case.blank_results(expected, torch.float16), Gpu.of(device)
    results = [repeated(y, count, case.op.output_format) for y in blanks]
    for config in case.op.configs(gpu, results[0], inputs[0]):
        results[0][-1].fill_(torch.nan)
        call(case.op.prepare(config, gpu, results[0], inputs[0]), results, inputs)
        assert error(results[0][-1:], expected[0][-1:]) < (FP8_LIMIT if case.fp8_output else 1e-3)


def list_weight_storages(op):
    """Of matrices and filters. A launcher keeps biases and scales, which it reads in fp32."""
    fields = vars(op).values()
    nested = [op for op in fields if isinstance(op, Operator)]
    storages = [weight.untyped_storage() for weight in op.weights() if weight.ndim > 1]
    return storages + [storage for op in nested for storage in list_weight_storages(op)]


@pytest.mark.parametrize("name", NAMES)
def test_launcher_frees_the_full_precision_weights(name, device):
    case = cases(device)[name]
    prepared, _, _ = launchers(case, torch.float16, device)
    operator = weakref.ref(case.op)
    # A view or a detached tensor is another object, but keeps the same storage alive.
    storages = [StorageWeakRef(storage) for storage in list_weight_storages(case.op)]
    del case
    gc.collect()
    assert prepared
    assert operator() is None
    assert all(storage.expired() for storage in storages)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 5), st.integers(1, 5))
def test_packed_pixels_convolve_alike(pack, packs, inputs, outputs):
    x = channels_last(torch.randn(2, inputs, 3, pack * packs, dtype=torch.float64))
    weight = torch.randn(outputs, inputs, 3, 3, dtype=torch.float64)
    expected = packed(channels_last(F.conv2d(x, weight, padding=1)), pack)
    found = F.conv2d(packed(x, pack), packed_weights(weight, pack), padding=1)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("size", [(14, 26), (19, 31)])
def test_a_heads_result_is_shuffled_and_clamped_before_it_is_resized(size, device):
    x = channels_last(torch.randn(2, 16, 7, 13, device=device).half())
    frames, output = F.pixel_shuffle(x[:, :12], 2).clamp(0, 1), Output(torch.uint8, size, (0, 1))
    present(found := output.blank(frames, 2), x, None, 0.0, 1.0, 2)
    assert (found - output.reference(frames)).abs().max() <= 1


@pytest.mark.parametrize("size", [None, (9, 31), (3, 4), (7, 20)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_frames_are_presented_as_pytorch_would(size, layout, device):
    frames = torch.randn(2, 3, 7, 13, device=device).to(torch.half, memory_format=layout)
    output = Output(torch.uint8, size, (-0.5, 1.0))
    alarm = torch.zeros(1, dtype=torch.int32, device=device)
    present(found := output.blank(frames, 2), frames, alarm, *output.frame_range)
    off = (found - output.reference(frames)).abs()
    assert off.max() <= 1
    assert off.mean() < 0.01
    assert not alarm


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan, 65504])
@pytest.mark.parametrize("place", [0, 2500, -1])
def test_handing_frames_over_raises_the_alarm(poison, place, device):
    frames = torch.randn(2, 3, 2, 259, device=device).half()
    frames.view(-1)[place] = poison
    alarms = torch.zeros(3, 1, dtype=torch.int32, device=device)
    copy_frames(copy := torch.empty_like(frames, dtype=torch.float32), frames, alarms[0])
    for size, alarm in zip([None, (3, 300)], alarms[1:], strict=True):
        present(Output(torch.uint8, size).blank(frames, 2), frames, alarm, 0.0, 1.0)
    torch.testing.assert_close(copy, frames.float(), rtol=0, atol=0, equal_nan=True)
    assert alarms.flatten().tolist() == [poison != 65504] * 3


@pytest.mark.parametrize("capability", [80, 89, 90, 120])
def test_kernels_compile(capability):
    done = run_python(TESTS / "compile_kernels.py", capability)
    assert done.returncode == 0, done.stderr
    everywhere = {"_grouped", "_pointwise", "_finish_in_place", "_upsample", "_sum_taps", "_sort"}
    everywhere |= {
        "_dense",
        "_moments",
        "_combine",
        "_apply",
        "_rms_norm",
        "_gated",
        "_summarise",
        "_attend",
        *("_present", "_copy", "_hash_chunks", "_unpatch", "_duplicate"),
    }
    hopper = ["_quantize", "_expand_grouped", "_dense_hopper"]
    only_here = {80: [], 90: hopper}.get(capability, ["_quantize"])
    assert set(done.stdout.split()) == everywhere | set(only_here)
