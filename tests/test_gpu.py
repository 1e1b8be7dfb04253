"""What only a real GPU can show: CUDA graphs, streams, engines and memory."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import (
    GOLDEN,
    error,
    frames_of,
    load_golden,
    require,
    run_python,
    small_decoder,
    warnings_in,
)

from vae_accel import make_batched_decode_fn
from vae_accel.backends.lanes import lease
from vae_accel.cli.bench import profile_table
from vae_accel.models.architectures import ARCHITECTURES, seeded_decoder

pytestmark = pytest.mark.gpu


def owl_decoder(version=1):
    """Small, but wide enough for every fused kernel."""
    config = replace(ARCHITECTURES["tiny"][0], ch_0=128, ch_max=256, depths=(1, 2, 2))
    return seeded_decoder(config, version, "cuda")


def test_default_call_keeps_the_fastest_and_remembers_it():
    decoder, latents = owl_decoder().bfloat16(), torch.randn(2, 3, 16, 9, 17).cuda().bfloat16()
    decode = make_batched_decode_fn(decoder, 4, example=latents)
    frames, report = decode(latents), decode.report
    assert not any(attempt.failure for attempt in report.attempts if attempt.backend == "triton")
    timed = [attempt for attempt in report.attempts if attempt.failure is None]
    assert report.backend == min(timed, key=lambda attempt: attempt.milliseconds).backend != "eager"
    again = make_batched_decode_fn(decoder, 4, example=latents)
    assert again.report.from_cache
    assert torch.equal(again(latents), frames)
    assert (frames.dtype, frames.is_contiguous()) == (torch.bfloat16, True)
    assert error(frames, frames_of(decoder.float(), latents.float())) < 2.5e-3


def test_second_process_takes_the_engine_from_the_cache():
    require("tensorrt", "cuda")
    decoder, latents, expected = load_golden("v1_square_middle")
    decode = make_batched_decode_fn(decoder.cuda(), 2, use_tensorrt=True)
    assert error(decode(latents), expected) < 5e-3
    assert (decode.report.backend, decode.report.from_cache) == ("tensorrt", False)
    program = """
import sys, torch, vae_accel
from safetensors.torch import load_file
folder = sys.argv[1]
decoder = vae_accel.get_decoder_only(None, f"{folder}/config.yml", f"{folder}/decoder.safetensors")
decode = vae_accel.make_batched_decode_fn(decoder.cuda(), 2, use_tensorrt=True)
saved = load_file(f"{folder}/io.safetensors")
frames = decode(saved["latent"][None])[0].cpu()
close = (frames - saved["frames"]).norm() < 5e-3 * saved["frames"].norm()
print(decode.report.backend, decode.report.from_cache, bool(close))
"""
    done = run_python("-c", program, GOLDEN / "v1_square_middle")
    assert done.stdout.split() == ["tensorrt", "True", "True"], done.stderr


def test_failed_engine_build_ends_on_compile(monkeypatch, caplog):
    require("tensorrt", "cuda")

    def fail(*_, **__):
        raise RuntimeError("the builder broke")

    monkeypatch.setattr("vae_accel.backends.tensorrt.build_engine", fail)
    decoder, latents = small_decoder().cuda(), torch.randn(1, 3, 4, 8, 8).cuda()
    decode = make_batched_decode_fn(decoder, 1, use_tensorrt=True)
    assert error(decode(latents), frames_of(decoder, latents)) < 2e-3
    assert decode.report.backend == "compile"
    (warning,) = warnings_in(caplog)
    assert "the builder broke" in warning


@pytest.mark.parametrize("version", [1, 2])
def test_fp8_meets_its_floor_and_leaves_it_for_strong_latents(version):
    decoder, latents = owl_decoder(version), torch.randn(1, 3, 16, 9, 17).cuda()
    decode = make_batched_decode_fn(decoder, 2, backend="triton", precision="fp8", example=latents)
    squares = (decode(latents) - frames_of(decoder, latents)).square().mean()
    assert decode.report.precision == "fp8"
    assert 38 < decode.report.psnr == pytest.approx(10 * (4 / squares).log10().item(), abs=1)
    assert error(decode(50 * latents), frames_of(decoder, 50 * latents)) < 3e-3
    assert decode.report.precision == "fp16"


def test_overflow_moves_our_kernels_to_bf16():
    decoder, latents, _ = load_golden("v1_square_middle")
    decoder, latents = decoder.cuda(), latents.cuda()
    decode = make_batched_decode_fn(decoder, 2, backend="triton")
    decode(latents)
    assert decode.report.precision == "fp16"
    assert error(decode(2e4 * latents), frames_of(decoder, 2e4 * latents)) < 3e-2
    assert (decode.report.backend, decode.report.precision) == ("triton", "bf16")


@pytest.mark.parametrize("guard", [True, False])
def test_threads_on_their_own_streams_get_their_own_frames(guard):
    decoder = load_golden("v1_square_middle")[0].cuda()
    decode = make_batched_decode_fn(decoder, 2, backend="triton", guard=guard)
    clips = [torch.randn(1, 3, 8, 4, 4 + i % 2).cuda() for i in range(12)]
    expected = [frames_of(decoder, clip) for clip in clips]
    torch.cuda.synchronize()

    def work(clip):
        with torch.cuda.stream(torch.cuda.Stream()):
            return decode(clip).cpu()

    with ThreadPoolExecutor(3) as pool:
        for found, wanted in zip(pool.map(work, clips), expected, strict=True):
            assert error(found, wanted) < (5e-3 if guard else 3e-2)
    assert decode.report.precision == ("fp16" if guard else "bf16")


def test_without_the_guard_a_call_never_synchronises():
    decoder, latents, expected = load_golden("v1_square_middle")
    decode = make_batched_decode_fn(decoder.cuda(), 2, backend="triton", guard=False)
    latents = latents.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        frames = decode(latents)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert error(frames, expected) < 3e-2


def test_latents_on_the_host_give_the_same_frames():
    decoder = torch.nn.Sequential(torch.nn.Conv2d(4, 16, 3), torch.nn.Softplus()).cuda().eval()
    decode = make_batched_decode_fn(decoder, 2, backend="triton")
    for length in (2, 2, 5):
        latents = torch.randn(1, length, 4, 8, 8)
        assert error(decode(latents), frames_of(decoder, latents.cuda())) < 2e-3
    assert decode.report.backend == "triton"


def test_profile_then_close():
    decoder, latents = owl_decoder(), torch.randn(1, 1, 16, 32, 32).cuda()
    decode = make_batched_decode_fn(decoder, 1, backend="triton", example=latents)
    first = decode(latents)
    table = profile_table(decode.profile(), latents.device)
    assert all(word in table for word in ("Upsample", "SumTaps", "byte floor", "total"))
    built = torch.cuda.memory_allocated()
    decode.close()
    assert torch.cuda.memory_allocated() < built - 256 * 256 * 128 * 2
    assert torch.equal(decode(latents), first)


def test_a_call_inside_the_callers_capture():
    decoder, latents = small_decoder().cuda(), torch.randn(1, 2, 4, 8, 8).cuda()
    decode, graph = make_batched_decode_fn(decoder, 2, False), torch.cuda.CUDAGraph()
    decode(latents), decoder(latents[0, :1])
    with torch.cuda.graph(graph):
        frames = decode(latents)
    latents.neg_()
    graph.replay()
    assert error(frames, frames_of(decoder, latents)) < 2e-3


def test_a_build_from_another_thread_takes_no_more_memory():
    decoder, latents = owl_decoder(), torch.randn(1, 1, 16, 8, 8).cuda()
    decode, met = make_batched_decode_fn(decoder, 1, backend="triton"), threading.Barrier(3)
    turn = threading.Lock()

    def build_in_turn(_):
        decoder(latents[0])  # as any PyTorch thread does, it takes a workspace of its own
        x = torch.ones(16, 16, device="cuda")
        torch.addmm(x[0], x, x @ x)
        met.wait()
        with turn:
            decode(latents)
            decode.close()
            return torch.cuda.memory_allocated()

    for _ in range(2):
        decode(latents), decode.close()
    with ThreadPoolExecutor(3) as pool:
        held = [*pool.map(build_in_turn, range(3))]
    assert max(held) - min(held) < 8 << 20


def test_a_rebuild_gives_back_the_pools_of_old_graphs():
    decoder = torch.nn.Sequential(torch.nn.Conv2d(4, 16, 3), torch.nn.Softplus()).cuda().eval()
    decode, pools = make_batched_decode_fn(decoder, 1, backend="triton"), []
    for _ in range(6):
        decoder[0].bias.data.neg_()
        decode(torch.randn(1, 1, 4, 8, 8).cuda())
        pools.append(len({s["segment_pool_id"] for s in torch.cuda.memory_snapshot()}))
    assert pools[-1] <= pools[1]


def test_our_graphs_share_no_stream_and_outlive_cublas_workspaces():
    decoder, latents = owl_decoder(), torch.randn(1, 1, 16, 8, 8).cuda()
    decode = make_batched_decode_fn(decoder, 1, backend="triton")
    first = decode(latents)
    ours = lease(decode).run(torch.cuda.current_stream)
    assert ours.cuda_stream not in {torch.cuda.Stream().cuda_stream for _ in range(64)}
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile's CUDA graphs do
    torch.cuda.empty_cache()
    assert torch.equal(decode(latents), first)


def test_graphs_work_under_the_asynchronous_allocator():
    program = """
import sys, torch, vae_accel
sys.path.insert(0, "tests")
from test_gpu import error, frames_of, owl_decoder
decoder, latents = owl_decoder(), torch.randn(1, 3, 16, 8, 8).cuda()
# PyTorch's operators allocate inside the capture, one of them for a kernel of ours to read.
decoder = torch.nn.Sequential(torch.nn.Softplus(), decoder, torch.nn.Linear(320, 64)).cuda().eval()
for backend in ("triton", "compile"):
    decode = vae_accel.make_batched_decode_fn(decoder, 2, backend=backend, example=latents)
    first = decode(latents)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    others = [torch.ones(1 << 23, device="cuda") for _ in range(16)]
    assert torch.equal(decode(latents), first) and all(bool(x.eq(1).all()) for x in others)
    assert error(first, frames_of(decoder, latents)) < 5e-3
    assert torch.cuda.max_memory_reserved() < 8 << 30
    print(torch.cuda.get_allocator_backend(), decode.report.backend)
    decode.close()
"""
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    done = run_python("-c", program, env=environment)
    assert done.stdout.split() == ["cudaMallocAsync", "triton", "cudaMallocAsync", "compile"], (
        done.stderr
    )
    assert done.returncode == 0, done.stderr


def test_an_onnxruntime_session_can_be_freed_while_it_runs():
    require("onnxruntime", "cuda")
    program = """
import sys, torch, vae_accel
sys.path.insert(0, "tests")
from helpers import error, load_golden
decoder, latents, expected = load_golden("v1_landscape")
decoder, latents = decoder.cuda(), latents.cuda()
decode = vae_accel.make_batched_decode_fn(decoder, backend="onnxruntime", guard=False)
for _ in range(3):
    decode(latents)
    torch.cuda._sleep(2_000_000_000)
    frames = decode(latents)
    decode.close()
    print(decode.report.backend, error(frames, expected) < 1e-4)
"""
    done = run_python("-c", program)
    assert (done.returncode, done.stdout.split()) == (0, ["onnxruntime", "True"] * 3), done.stderr


def test_a_memory_limit_that_eager_meets_gives_right_frames_and_no_repeated_build(request):
    decoder, latents = owl_decoder().bfloat16(), torch.randn(1, 1, 16, 64, 64).cuda().bfloat16()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad():
        expected = decoder(latents[0])[None]
    request.addfinalizer(partial(torch.cuda.set_per_process_memory_fraction, 1.0))
    limit = 1.05 * torch.cuda.max_memory_reserved() / torch.cuda.mem_get_info()[1]
    decode = make_batched_decode_fn(decoder, 1, False, precision="fp32")
    torch.cuda.set_per_process_memory_fraction(limit)
    assert error(decode(latents), expected) < 2e-2
    report = decode.report
    assert (report.backend, "out of memory" in str(report)) == ("eager", True)
    decode(latents)
    assert decode.report is report
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert error(decode(latents), expected) < 2e-2
    assert decode.report is not report
