"""Everything that a decoder reads is guarded, or else the eager module runs."""

import argparse
import contextvars
import functools
import os
import random
import sys
import time
import types
from collections import deque

import numpy as np
import pytest
import torch
from helpers import Function, error, frames_of, run_python, small_decoder
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

from vae_accel import make_batched_decode_fn
from vae_accel.models.adapter import FrameExtractor
from vae_accel.runtime.dependencies import Dependencies
from vae_accel.runtime.guard import DecoderChanged
from vae_accel.runtime.module_guard import ModuleGuard
from vae_accel.runtime.weight_guard import compute_checksums, compute_checksums_with_aten

pytestmark = pytest.mark.usefixtures("stand_ins")

SCALE = 2.0
SCALE_TENSOR = torch.full((), 2.0)
SCALE_VARIABLE = contextvars.ContextVar("scale", default=2.0)
settings_module = types.ModuleType("settings_module")
settings_module.scale = 2.0
this_module = sys.modules[__name__]


class Config:
    scale = 2.0

    def get_global_scale(self):
        return SCALE

    @property
    def global_scale(self):
        return SCALE


class SlotConfig:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = 2.0


def read_global():
    return SCALE


def read_imported_global(_):
    from test_module_guard import SCALE

    return SCALE


def make_closure():
    scale = 2.0

    def access(value=None):
        nonlocal scale
        if value is None:
            return scale
        scale = value

    return access


def set_attribute(config, _):
    config.scale = 3.0


def set_item(config, _):
    config[0] = 3.0


def set_global(_, patch):
    patch.setattr(this_module, "SCALE", 3.0)


def make_computed_attribute():
    config = Config()
    config.scale_1 = 2.0
    return config


# How to make the decoder's `config`, how the decoder reads a scale from it, and how to change it.
DEPENDENCIES = {
    "object": (Config, lambda c: c.scale, set_attribute),
    "slots": (SlotConfig, lambda c: c.scale, set_attribute),
    "namespace": (lambda: argparse.Namespace(scale=2.0), lambda c: c.scale, set_attribute),
    "omegaconf": (lambda: OmegaConf.create({"scale": 2.0}), lambda c: c.scale, set_attribute),
    "new attribute": (types.SimpleNamespace, lambda c: getattr(c, "scale", 2.0), set_attribute),
    "computed attribute": (
        make_computed_attribute,
        lambda c: getattr(c, f"scale_{len([c])}"),
        lambda c, _: vars(c).update({f"scale_{1 + 0}": 3.0}),
    ),
    "array": (lambda: np.array([2.0]), lambda c: float(c[0]), set_item),
    "deque": (lambda: deque([2.0]), lambda c: c[0], set_item),
    "tensor in a list": (lambda: [torch.ones(1)], lambda c: c[0], lambda c, _: c[0].data.add_(1)),
    "set": (set, lambda c: 2.0 + ("a" in c), lambda c, _: c.add("a")),
    "dict key": (lambda: {"a": 2.0}, lambda c: c.get("b", 1), lambda c, _: c.update(b=c.pop("a"))),
    "class attribute": (Config, lambda c: c.scale, lambda _, p: p.setattr(Config, "scale", 3.0)),
    "global": (Config, lambda _: SCALE, set_global),
    "global in a function": (Config, lambda _: read_global(), set_global),
    "global in a method": (Config, lambda c: c.get_global_scale(), set_global),
    "global in a property": (Config, lambda c: c.global_scale, set_global),
    "global in a partial": (lambda: functools.partial(read_global), lambda c: c(), set_global),
    "imported global": (Config, read_imported_global, set_global),
    "global tensor": (Config, lambda _: SCALE_TENSOR, lambda *_: SCALE_TENSOR.data.neg_()),
    "context variable": (Config, lambda _: SCALE_VARIABLE.get(), lambda *_: SCALE_VARIABLE.set(3)),
    "attribute of a Python module": (
        Config,
        lambda _: settings_module.scale,
        lambda _, patch: patch.setattr(settings_module, "scale", 3.0),
    ),
    "environment variable": (
        Config,
        lambda _: float(os.getenv("TEST_SCALE", "2")),
        lambda _, patch: patch.setenv("TEST_SCALE", "3"),
    ),
    "closure": (make_closure, lambda c: c(), lambda c, _: c(3.0)),
    "library function": (
        Config,
        lambda _: 1,
        lambda _, patch: patch.setattr(nn.functional, "leaky_relu", lambda x, *_: x.tanh()),
    ),
    "library method": (
        Config,
        lambda _: 1,
        lambda _, patch: patch.setattr(nn.LeakyReLU, "forward", lambda _, x: x.tanh()),
    ),
}
END_TO_END = ("omegaconf", "global", "array", "library method")


def make_scaled_decoder(read_scale, config):
    return Function(
        lambda m, z: m.net(z) * read_scale(m.config), net=small_decoder(), config=config
    )


@pytest.mark.parametrize("name", DEPENDENCIES)
def test_a_changed_dependency_is_detected(name, monkeypatch):
    make_config, read_scale, change = DEPENDENCIES[name]
    decoder, latents = make_scaled_decoder(read_scale, make_config()), torch.randn(1, 2, 4, 3, 3)
    frames_before = frames_of(decoder, latents)
    dependencies = Dependencies(FrameExtractor(decoder))
    guard = ModuleGuard(dependencies)
    assert dependencies.rejection_reason is None
    guard.check_now(latents.device)
    if name in END_TO_END:
        decode = make_batched_decode_fn(decoder, 1, True)
        decode(latents)
    change(decoder.config, monkeypatch)
    assert error(expected := frames_of(decoder, latents), frames_before) > 0.05
    with pytest.raises(DecoderChanged):
        guard.check_now(latents.device)
    if name in END_TO_END:
        assert error(decode(latents), expected) < 1e-5
        assert decode.report.backend == "tensorrt"


def test_a_value_that_the_decoder_never_reads_causes_no_rebuild():
    config = argparse.Namespace(scale=2.0, iteration_count=0, losses=[])
    decoder, latents = make_scaled_decoder(lambda c: c.scale, config), torch.randn(1, 1, 4, 3, 3)
    decode = make_batched_decode_fn(decoder, 1, True)
    decode(latents)
    report, config.iteration_count = decode.report, 1
    config.losses.append(0.5)
    decode(latents)
    assert decode.report is report
    assert report.backend == "tensorrt"


@pytest.mark.parametrize(
    ("read_scale", "config", "reason"),
    [
        (lambda _: 1 + (time.time() < 0), None, "reads time.time"),
        (lambda _: 1 + (random.random() < 0), None, "reads random.random"),
        (lambda _: 1 + (np.random.rand() < 0), None, "reads numpy.random"),
        (lambda _: globals()["SCALE"] / 2, None, "calls globals"),
        (next, iter([1] * 9), "config is an iterator"),
    ],
)
def test_what_cannot_be_guarded_runs_eagerly(read_scale, config, reason):
    decoder, latents = make_scaled_decoder(read_scale, config), torch.randn(1, 2, 4, 3, 3)
    decode = make_batched_decode_fn(decoder, 1, True)
    assert torch.equal(decode(latents), frames_of(decoder.net, latents))
    assert decode.report.backend == "eager"
    assert reason in str(decode.report)


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_write_to_one_value_is_followed(device_type):
    layers = nn.Conv2d(4, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)
    decoder = nn.Sequential(*layers).eval().to(device_type)
    latents = torch.randn(1, 1, 4, 3, 3, device=device_type)
    backend = "triton" if device_type == "cuda" else "tensorrt"
    decode, weight = make_batched_decode_fn(decoder, 1, backend=backend), decoder[1].weight
    decode(latents)
    for change in ("value", "strides"):
        if change == "value":
            weight.data[5, 7, 1, 1] = 30
        else:
            weight.data = weight.data.transpose(0, 1)
        assert error(decode(latents), frames_of(decoder, latents)) < 2e-3
        assert decode.report.backend == backend


@pytest.mark.gpu
def test_a_write_that_is_still_queued_is_followed():
    decoder, latents = small_decoder().cuda(), torch.randn(1, 1, 4, 8, 8, device="cuda")
    decode = make_batched_decode_fn(decoder, 1, backend="triton")
    with torch.cuda.stream(torch.cuda.Stream()):
        decode(latents), decode(latents)
        torch.cuda._sleep(200_000_000)
        decoder[0].weight.data.neg_()
        assert error(decode(latents), frames_of(decoder, latents)) < 2e-3


@pytest.mark.parametrize("implementation", ["default", "aten", "triton"])
@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(1, 3000)), min_size=1, max_size=3),
    st.randoms(use_true_random=False),
)
def test_a_checksum_covers_each_bit_and_no_other(implementation, device, monkeypatch, extents, rng):
    from vae_accel.kernels import weight_check

    monkeypatch.setattr(weight_check, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(weight_check, "BLOCK_WORDS", 128)
    buffers = [torch.randint(256, (sum(e) + 1,), dtype=torch.uint8, device=device) for e in extents]
    spans = [x[offset:-1] for x, (offset, _) in zip(buffers, extents, strict=True)]
    if implementation == "triton":
        checksum = weight_check.WeightChecksum(spans)

        def has_changed():
            checksum.compare(flag := torch.zeros(1, dtype=torch.int32, device=device))
            return bool(flag)
    else:
        compute = compute_checksums if implementation == "default" else compute_checksums_with_aten
        expected = compute(spans)

        def has_changed():
            return not torch.equal(compute(spans), expected)

    for buffer, (offset, _) in zip(buffers, extents, strict=True):
        buffer[:offset] += 1
        buffer[-1] += 1
    assert not has_changed()
    span = rng.choice(spans)
    span[rng.randrange(len(span))] ^= 1 << rng.randrange(8)
    assert has_changed()


@pytest.mark.parametrize("stride", [1, 128, 256])
def test_the_kernels_checksum_detects_changes_that_cancel_in_a_sum(stride, device, monkeypatch):
    from vae_accel.kernels import weight_check

    monkeypatch.setattr(weight_check, "BLOCK_WORDS", 128)
    values = torch.randn(512, device=device)

    def compute_checksum(values):
        return weight_check.WeightChecksum([values.view(torch.uint8)]).checksums.item()

    swapped, negated = values.clone(), values.clone()
    swapped[[0, stride]] = values[[stride, 0]]
    negated[[0, stride]] *= -1
    assert len({*map(compute_checksum, [values, swapped, negated, -values])}) == 4


class BatchOffset(nn.Module):
    """Its graphs have no trace of `offset`, which changes the eager module's frames alone."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, latents):
        return latents * 2 if torch.compiler.is_exporting() else latents * 2 + self.offset


def test_a_cached_verification_is_not_reused_for_another_reference(stand_ins):
    latents = torch.randn(1, 1, 4, 3, 3)
    for offset, backend in [(0, "tensorrt"), (0.0, "tensorrt"), (1, "eager")]:
        decode = make_batched_decode_fn(BatchOffset(offset), 1, True)
        assert torch.equal(decode(latents), latents * 2 + offset)
        assert decode.report.backend == backend
        assert decode.report.from_cache == (repr(offset) == "0.0")


def test_the_reference_key_is_the_same_in_each_process(capsys):
    program = """
from vae_accel.cache import make_key
from vae_accel.runtime.dependencies import Dependencies
import torch
class Decoder(torch.nn.Conv2d):
    modes = {"a", "b", "c"}
    def forward(self, z):
        return [super().forward(z) for mode in self.modes if mode in {"a", "d", "e"}][0]
print(make_key(Dependencies(Decoder(4, 3, 1)).description))
"""
    exec(program, {"__name__": "__main__"})
    assert run_python("-c", program).stdout == capsys.readouterr().out != ""
