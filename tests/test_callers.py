"""Whatever the caller or the decoder is up to, the frames are right and the program goes on."""

import gc
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import Function, error, frames_of, load_golden, require, small_decoder, warnings_in
from torch import nn

from vae_accel import BackendError, make_batched_decode_fn
from vae_accel.backends import onnxruntime

pytestmark = pytest.mark.usefixtures("stand_ins")


def built(decoder, **options):
    return make_batched_decode_fn(decoder, 2, use_tensorrt=True, **options)


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("output", ["float", "uint8"])
def test_a_call_inside_torch_compile(output):
    decoder, latents = small_decoder(), torch.randn(2, 2, 4, 3, 3)
    decode = built(decoder, output=output)
    compiled = torch.compile(lambda z: decode(2 * z), fullgraph=True, backend="eager")
    assert error(compiled(latents), decode(2 * latents)) < 1e-3
    assert decode.report.backend == "tensorrt"


def test_a_call_inside_torch_export():
    decoder, latents = small_decoder(), torch.randn(1, 2, 4, 3, 3)
    decode = built(decoder)
    exported = torch.export.export(Function(lambda _, z: decode(z), inner=decoder), (latents,))
    assert error(exported.module()(-latents), frames_of(decoder, -latents)) < 1e-5


def test_out_of_memory_in_a_call_rules_nothing_out(stand_ins, caplog):
    decoder, latents, engine = small_decoder(), torch.randn(1, 3, 4, 3, 3), stand_ins["tensorrt"]
    decode = built(decoder)
    decode(latents)
    for spoil, backend in [(out_of_memory, "eager"), (engine.spoil, "tensorrt")]:
        engine.spoil = spoil
        assert error(decode(latents), frames_of(decoder, latents)) < 1e-5
        assert decode.report.backend == backend
    assert len(engine.builds) == 1
    (warning,) = warnings_in(caplog)
    assert "out of memory" in warning


@pytest.mark.parametrize(
    "place",
    [
        "runtime.behavior.ModuleGuard",
        "runtime.workload.capture",
        "runtime.workload.Reference",
        "runtime.build.Build.milliseconds",
        "runtime.plan.Reference",
    ],
)
def test_out_of_memory_anywhere_in_a_build(place, monkeypatch):
    decoder, latents = small_decoder(), torch.randn(1, 3, 4, 3, 3)
    with monkeypatch.context() as patch:
        patch.setattr(f"vae_accel.{place}", out_of_memory)
        decode = built(decoder, example=latents)
        assert error(decode(latents), frames_of(decoder, latents)) < 1e-5
        assert decode.report.backend == "eager"
    decode.close()
    assert error(decode(latents), frames_of(decoder, latents)) < 1e-5
    assert decode.report.backend == "tensorrt"


def test_repeated_out_of_memory_is_retried_at_growing_intervals(monkeypatch):
    decode, latents, retried_indices = built(small_decoder()), torch.randn(1, 1, 4, 3, 3), []

    def record_retry(*_):
        retried_indices.append(index)
        out_of_memory()

    monkeypatch.setattr("vae_accel.runtime.plan.Plan.decode", record_retry)
    for index in range(12):  # noqa: B007
        decode(latents)
    assert retried_indices == [0, 1, 9]
    assert decode.report.backend == "eager"


def test_a_named_back_end_passes_out_of_memory_on(stand_ins):
    decode, latents = (
        make_batched_decode_fn(small_decoder(), backend="tensorrt"),
        torch.randn(1, 1, 4, 3, 3),
    )
    frames, engine = decode(latents), stand_ins["tensorrt"]
    engine.spoil, intact = out_of_memory, engine.spoil
    with pytest.raises(torch.OutOfMemoryError):
        decode(latents)
    engine.spoil = intact
    assert torch.equal(decode(latents), frames)


def test_another_thread_uses_the_decoder_while_we_build():
    decoder, latents, expected = load_golden("v1_square_middle")
    done, errors = threading.Event(), []

    def keep_decoding():
        while not done.is_set():
            errors.append(error(decoder(latents[0]), expected[0]))

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(keep_decoding)
        try:
            decode = built(decoder)
        finally:
            done.set()
        other.result()
    assert len(errors) > 1
    assert max([*errors, error(decode(latents), expected)]) < 2e-5
    assert decode.report.backend == "tensorrt"


def test_threads_that_build_at_once_succeed_and_restore_the_flags():
    def work(width):
        decoder, latents = small_decoder(), torch.randn(1, 2, 4, 3, width)
        decode = built(decoder)
        return error(decode(latents), frames_of(decoder, latents)) < 1e-5, decode.report.backend

    def flags():
        cudnn = torch.backends.cudnn
        return cudnn.enabled, cudnn.allow_tf32, cudnn.benchmark, gc.isenabled()

    before = flags()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(3, 11))) == {(True, "tensorrt")}
    assert flags() == before


def count(module, x):
    module.calls += 1
    return x * (1 + (module.calls > 3))


def test_a_decoder_that_counts_its_calls_sees_each_one():
    decoder, latents = Function(count, calls=0), torch.randn(1, 1, 4, 3, 3)
    decode = built(decoder)
    assert [torch.equal(decode(latents), latents) for _ in range(5)] == [True] * 3 + [False] * 2
    assert "changes calls at each call" in str(decode.report)


def test_noise_from_outside_pytorch_is_not_frozen():
    decode = built(Function(lambda _, x: x + random.random()))
    latents = torch.randn(1, 1, 4, 3, 3)
    assert not torch.equal(decode(latents), decode(latents))
    assert decode.report.backend == "eager"


def in_bf16(module, x):
    return module.inner(x.bfloat16())


@pytest.mark.parametrize(
    ("decoder", "reason"),
    [
        (Function(lambda _, x: 2 * x, lock=threading.Lock()), "cannot be copied"),
        (Function(in_bf16, inner=small_decoder().bfloat16()), "cannot run in fp32"),
        (nn.Sequential(nn.Conv2d(4, 3, 1), nn.Dropout(1.0)), "random numbers"),
    ],
)
def test_what_cannot_be_compared_runs_on_the_original(decoder, reason):
    decode, latents = built(decoder, precision="bf16"), torch.randn(1, 2, 4, 3, 3)
    assert torch.equal(decode(latents), frames_of(decoder, latents))
    assert decode.report.backend == "eager"
    assert reason in str(decode.report)
    with pytest.raises(BackendError, match=reason):
        make_batched_decode_fn(decoder, backend="tensorrt", precision="bf16")(latents)


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("everywhere", [True, False])
def test_hooks_run_once_for_each_chunk(early, everywhere):
    decoder, latents, calls = small_decoder(), torch.randn(1, 4, 4, 3, 3), itertools.count()
    decode = built(decoder)
    if not early:
        decode(latents)

    def hook(module, *_):
        if module is decoder:
            next(calls)

    own = decoder.register_forward_hook
    with (nn.modules.module.register_module_forward_hook if everywhere else own)(hook):
        decode(latents)
    assert next(calls) == 2
    assert "forward hook" in str(decode.report)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_onnxruntime_in_a_forked_worker(monkeypatch, request):
    monkeypatch.setattr(onnxruntime, "BACKEND", onnxruntime.OnnxRuntime())
    require("onnxruntime")
    decoder, latents = small_decoder(), torch.randn(1, 1, 4, 8, 8)
    decode = make_batched_decode_fn(decoder, backend="onnxruntime", example=latents)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    torch.randn(1 << 20).sum()  # starts threads that the worker will not have
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
    (frames,) = torch.utils.data.DataLoader([latents], None, collate_fn=decode, **options)
    assert error(frames, frames_of(decoder, latents)) < 1e-5
