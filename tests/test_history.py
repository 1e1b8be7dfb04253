"""A causal decoder's state in the triton back end's two buffers."""

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, error
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from vae_accel import InputError, make_batched_decode_fn
from vae_accel.backends.triton import history as module
from vae_accel.backends.triton.history import History, Layout
from vae_accel.backends.triton.homes import IN_HOME
from vae_accel.models.clips import CausalDecoder


class Chain(CausalDecoder):
    """Makes `count` frames of a latent. Each layer sees `past` frames of its input's history."""

    latent_shape = (8, 0, 0)

    def __init__(self, count, pasts, skips=0, shown=-1):
        super().__init__()
        self.count, self.skips, self.shown = count, skips, shown
        self.first = torch.nn.Conv2d(8, 8, 3, padding=1)
        self.layers = torch.nn.ModuleList(
            torch.nn.Conv3d(8, 8, (past + 1, 3, 3), padding=(0, 1, 1)) for past in pasts
        )

    def forward(self, clips):
        return torch.cat([*map(self.decode_clip, clips)])

    def decode_clip(self, clip):
        parts, state = [], ()
        for latent in clip:
            frames, *state = self.step(latent[None], *state)
            parts.append(frames)
        return torch.cat(parts, 1)

    def step(self, latent, *state):
        x = self.first(torch.cat([latent * (-0.8) ** i for i in range(self.count)]))
        inputs, kept = [x[None].transpose(1, 2)], []
        for i, layer in enumerate(self.layers):
            x, past = inputs[-1], layer.kernel_size[0] - 1
            whole = torch.cat([state[i], x], 2) if state else F.pad(x, (0, 0, 0, 0, past, 0))
            kept.append((x if self.count >= past else whole)[:, :, -past:])
            inputs.append(layer(whole) + inputs[max(0, i - self.skips)])
        return inputs[self.shown].transpose(1, 2), *kept

    def kept(self, index, length):
        return self.count


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("vae_accel.runtime.build.Build.milliseconds", lambda _: 1.0)
    with torch.no_grad():
        yield


@pytest.fixture
def copies(monkeypatch):
    """One item for each time that a state is copied into a buffer, or out of one."""
    seen = []
    for name in ("copied", "copy_state"):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, f=original: seen.append(f) or f(*x))
    return seen


@pytest.mark.parametrize(
    ("count", "pasts", "skips", "shown"),
    [(4, (1, 2, 1, 2), 0, -1), (3, (1, 1, 1, 1), 2, -1), (1, (2, 1), 0, -1), (6, (2, 1), 0, -2)],
)
def test_frames_that_spill_out_of_the_state_spoil_nothing(count, pasts, skips, shown, device):
    decoder = Chain(count, pasts, skips, shown).to(device)
    clip = torch.randn(1, 4, 8, 8, 8, device=device)  # whole KiB, so that no gap hides an overlap
    decode = make_batched_decode_fn(decoder, backend="triton", precision="fp16")
    assert error(decode(clip), decoder(clip)) < 3e-3
    assert decode.report.rewrites[IN_HOME] >= sum(past <= count for past in pasts[1:])


def test_a_stream_copies_its_state_only_to_share_the_buffers(device, copies):
    decoder, clip = Chain(2, (1,)).to(device), torch.randn(1, 6, 8, 3, 5, device=device)
    decode = make_batched_decode_fn(decoder, backend="triton", precision="fp16")
    stream, expected = decode.stream(), decode(clip)
    assert torch.equal(torch.cat([*map(stream.push, clip[:, :4].split(1, 1))], 1), expected[:, :8])
    assert not copies

    saved = stream.save()
    decode(-clip)
    assert torch.equal(stream.push(clip[:, 4:5]), expected[:, 8:10])
    assert len(copies) == 2
    assert stream.push(clip[:, 5:] * torch.nan).isnan().any()  # by the original
    stream.restore(saved)
    assert torch.equal(stream.push(clip[:, 4:]), expected[:, 8:])
    assert decode.report.backend == "triton"


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 3), st.booleans()), max_size=12))
def test_every_kept_state_keeps_its_values(moves):
    history = History(Layout([0], 1), [torch.empty(1, 1, 1, 1)], CPU)
    latent = torch.zeros(1)
    first = history.first_step(lambda z, out: [out.copy_(z)], latent)
    steady = history.steady_step(lambda z, old, out: [out.copy_(z + old.flatten())], latent)
    kept = [((), 0)]
    for number, (pick, steps, drops) in enumerate(moves):
        start, total = kept[pick % len(kept)]
        state = start
        for _ in range(steps):
            _, *state = (steady if state else first)(torch.tensor([4**number % 1009]), *state)
            total += 4**number % 1009
        if drops and start:
            del kept[pick % len(kept)]
        kept.append((history.keep(state), total))
        assert all(held[0].item() == wanted for held, wanted in kept[1:])


def test_a_push_inside_torch_compile_goes_on_from_the_builds_state(device):
    decoder, clip = Chain(1, (1,)).to(device), torch.randn(1, 3, 8, 3, 5, device=device)
    decode = make_batched_decode_fn(decoder, backend="triton", precision="fp16")
    stream, expected = decode.stream(), decode(clip)
    push = torch.compile(lambda z: stream.push(z) + 0, backend="eager")
    assert torch.equal(torch.cat([*map(push, clip.split(1, 1))], 1), expected)


def test_a_push_inside_a_capture_is_refused(monkeypatch):
    stream = make_batched_decode_fn(Chain(1, (1,))).stream()
    monkeypatch.setattr("vae_accel.runtime.decode.is_recorded", lambda _: True)
    with pytest.raises(InputError, match="a push cannot be captured"):
        stream.push(torch.randn(1, 1, 8, 3, 5))
