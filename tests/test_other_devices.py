"""ROCm and MPS, simulated with mocks."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from helpers import error, frames_of, program_of, small_decoder
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from vae_accel import make_batched_decode_fn
from vae_accel.backends import get_backend
from vae_accel.backends.protocol import Shuffle
from vae_accel.backends.replay import Replay
from vae_accel.errors import VerificationError
from vae_accel.runtime.guard import runs_kernels
from vae_accel.runtime.output import Output
from vae_accel.runtime.selection import Selection
from vae_accel.settings import Settings
from vae_accel.timing import median_ms, synchronize
from vae_accel.verify import Limits, distance

CUDA, MPS = torch.device("cuda", 0), torch.device("mps", 0)


class MockDeviceTensor(torch.Tensor):
    """A CPU tensor that reports `mock_device`, and rejects float64 as MPS does."""

    mock_device = MPS

    @property
    def device(self):
        return self.mock_device

    @property
    def is_cuda(self):
        return self.mock_device.type == "cuda"

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def to(self, *args, **kwargs):
        if args == (torch.device("cpu"),):
            return self.cpu()
        return super().to(*(x for x in args if x != self.mock_device), **kwargs)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(result, cls) and result.dtype == torch.float64:
                raise TypeError("MPS does not support float64")
        return result


@pytest.fixture
def rocm(monkeypatch):
    """gfx90a reports the capability of an H100."""
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))


@pytest.mark.parametrize("backend", ["triton", "tensorrt"])
def test_nvidia_backends_are_unavailable_on_rocm(backend, rocm, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("vae_accel.backends.tensorrt.why_missing", lambda: None)
    assert "ROCm 7.1" in get_backend(backend).why_unavailable(CUDA)


def test_compile_is_available_on_rocm_and_mps(rocm):
    assert [get_backend("compile").why_unavailable(device) for device in (CUDA, MPS)] == [None] * 2


def test_replay_needs_no_nvidia_driver_on_rocm(rocm, monkeypatch):
    monkeypatch.setattr(MockDeviceTensor, "mock_device", CUDA)
    monkeypatch.setattr("vae_accel.backends.replay.plain_mode", lambda _: torch.no_grad())
    replay = Replay(lambda x: [2 * x], [torch.zeros(2, 3).as_subclass(MockDeviceTensor)], [1, 2])
    assert replay(torch.ones(1, 3))[0].tolist() == [[2.0] * 3]


@pytest.mark.gpu
def test_compile_decodes_without_cuda_graphs(monkeypatch):
    """The path that ROCm takes."""
    monkeypatch.setattr("vae_accel.backends.replay.is_nvidia", lambda _: False)
    monkeypatch.delattr("vae_accel.backends.replay.lease")
    decoder, latents = small_decoder().cuda(), torch.randn(1, 3, 4, 5, 7, device="cuda")
    decode = make_batched_decode_fn(decoder, 2, backend="compile")
    assert error(decode(latents), frames_of(decoder, latents)) < 5e-3
    assert decode.report.backend == "compile"


def test_verification_needs_no_float64_on_mps():
    reference = torch.randn(2, 3, 21, 37)
    frames = reference + 1e-3 * torch.randn_like(reference)
    on_mps = [tensor.as_subclass(MockDeviceTensor) for tensor in (frames, reference)]
    assert Limits(1e-2, 1e-2).check(*on_mps, "fp16") == distance(frames, reference)


def test_a_rewrite_moves_no_float64_weight_to_mps():
    program = program_of(small_decoder(), (4, 3, 3), torch.float32, batch=1)
    program.device = MPS
    weight = torch.ones(2, dtype=torch.float64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch.Tensor, "to", lambda x, device: SimpleNamespace(dtype=x.dtype, shape=())
        )
        (node,) = program.insert_weights(program.results[0], weight)
    assert node.meta["constant"].dtype == torch.float32


def test_timing_synchronizes_mps(monkeypatch):
    events = []
    monkeypatch.setattr(torch.mps, "synchronize", lambda: events.append("synchronize"))
    median_ms(lambda: events.append("run"), MPS, runs=1)
    synchronize(MPS)
    assert events == ["synchronize", "run", "synchronize", "synchronize"]


def test_verification_allocates_at_most_one_frame_per_operator():
    element_counts = []

    class RecordAllocations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                element_counts.append(result.numel())
            return result

    frames = torch.randn(2, 3, 5, 20, 24).transpose(1, 2)
    with RecordAllocations():
        Limits(1e-4, 1e-4).check(frames, frames, "fp32")
    assert max(element_counts) == 3 * 20 * 24


@given(st.integers(0, 5), st.sampled_from([torch.float32, torch.float64]))
def test_distance_is_that_of_the_worst_frame(index, dtype):
    reference = torch.randn(2, 3, 3, 17, 33, dtype=dtype)
    frames = 1.01 * reference
    frames.flatten(0, 1)[index] = 1.5 * reference.flatten(0, 1)[index]
    unchanged = frames.clone()
    assert math.isclose(distance(frames, reference).error, 0.5, rel_tol=1e-6)
    assert torch.equal(frames, unchanged)
    reference.flatten(0, 1)[index, 0, 0, 0] = torch.nan
    with pytest.raises(VerificationError, match="its error is nan"):
        Limits(1, 1).check(frames, reference, "fp32")


def test_compile_is_the_first_choice_on_rocm_and_mps(rocm):
    for device in (CUDA, MPS):
        workload = SimpleNamespace(device=device, settings=Settings.resolve())
        assert Selection(workload, None, None, None)._tiers() == [["compile"], ["eager"]]
    assert not runs_kernels.__wrapped__(CUDA)


def test_a_deferred_pixel_shuffle_runs_on_the_frames_device(monkeypatch):
    current_devices, frames = [], torch.randn(1, 4, 2, 2)

    @contextmanager
    def use_device(device):
        current_devices.append(device)
        yield
        current_devices.pop()

    def shuffle_pixels(frames):
        assert current_devices == [frames.device]
        return torch.pixel_shuffle(frames, 2)

    monkeypatch.setattr("vae_accel.runtime.output.on_device", use_device)
    target = torch.empty(1, 1, 4, 4)
    Output(torch.float32).write(target, frames, shuffle=Shuffle(1, 2, None, shuffle_pixels))
    assert torch.equal(target, torch.pixel_shuffle(frames, 2))
