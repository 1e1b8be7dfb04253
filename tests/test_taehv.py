"""TAEHV's loader and frames, and streams, for which it is the smallest decoder."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, error, require
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from vae_accel import Delivery, InputError, load_taehv, make_batched_decode_fn
from vae_accel.cli.main import app
from vae_accel.models.taehv import VARIANTS, MemoryBlock, Taehv, Variant


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def small(variant=None, width=4, **options):
    torch.manual_seed(0)
    decoder = Taehv(variant or Variant(4, 2), width=width, **options).eval().requires_grad_(False)
    for layer in decoder.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight *= 1.7  # so that the latents, and not the biases, make the frames
    decoder.layers[-1].bias += 0.5
    return decoder


def described(weights, clip, variant):
    """A whole clip at once, straight from a checkpoint's keys, with nothing trimmed."""

    def conv(x, key, groups=1):
        weight, bias = weights[f"{key}.weight"], weights.get(f"{key}.bias")
        return F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2, groups=groups)

    def grown(x, index):
        return conv(x, f"{index}.conv").reshape(-1, *x.shape[1:])

    x = conv(clip, 0) if variant.is_super else conv(3 * (clip / 3).tanh(), 1).relu()
    for first in (1, 8, 15) if variant.is_super else (3, 9, 15):
        for i in range(first, first + 3):
            y = torch.cat([x, F.pad(x, (0, 0, 0, 0, 0, 0, 1, 0))[:-1]], 1)
            if variant.is_super:
                y = conv(conv(y, f"{i}.conv.0", y.shape[1]), f"{i}.conv.1").relu()
                x = x + conv(y, f"{i}.conv.3")
            else:
                y = conv(conv(y, f"{i}.conv.0").relu(), f"{i}.conv.2").relu()
                x = (x + conv(y, f"{i}.conv.4")).relu()
        if variant.is_super:
            x = grown(F.pixel_shuffle(conv(x, first + 3).relu(), 2), first + 6)
        else:
            x = conv(grown(F.interpolate(x, scale_factor=2), first + 4), first + 5)
    x = conv(x if variant.is_super else x.relu(), 22)
    return F.pixel_shuffle(x, variant.patch).clamp(0, 1)


@pytest.mark.parametrize(
    ("name", "length", "kept"),
    [
        ("taew2_1", 3, range(3, 12)),
        ("taecvx", 3, range(3, 12)),
        ("taecvx", 2, range(8)),
        ("taehv1_5", 2, range(3, 8)),
        ("taew2_2_super", 2, range(3, 8)),
        ("taeltx_2", 2, range(7, 16)),
        ("taeh3", 7, [*range(3, 20), *range(23, 28)]),
    ],
)
def test_each_variant_is_recognised_and_decodes_as_described(name, length, kept, tmp_path):
    variant = VARIANTS[name]
    weights = small(variant, 64).layers.state_dict()
    saved = {f"decoder.{key}": x for key, x in weights.items()} | {"encoder.0.bias": torch.ones(1)}
    growth = saved["decoder.7.conv.weight"]
    saved["decoder.7.conv.weight"] = torch.cat([torch.randn_like(growth), growth])
    torch.save(saved, path := tmp_path / f"{name}.pth")
    clip = torch.randn(length, variant.channels, 2, 3)
    frames = load_taehv(path)(clip[None])[0]
    assert error(frames, described(weights, clip, variant)[list(kept)]) < 1e-5
    assert (frames[-1] - frames[-2]).std() > 0.01


def test_taeh3_pads_to_whole_chunks_and_drops_twelve_frames(stand_ins):
    variant = Variant(4, 2, trim_every=VARIANTS["taeh3"].trim_every)
    decoder, clips = small(variant), torch.randn(2, 11, 4, 1, 2)
    untrimmed = described(decoder.layers.state_dict(), clips[1], variant)
    decode = make_batched_decode_fn(decoder, backend="onnxruntime")
    for length in range(1, 12):
        padded = torch.zeros(20 * math.ceil(length / 5), *untrimmed.shape[1:])
        padded[: 4 * length] = untrimmed[: 4 * length]
        expected = padded[torch.arange(len(padded)) % 20 >= 3][:-12]
        for function in (decoder, decode):
            assert error(function(clips[:, :length])[1], expected) < 1e-5
        assert decode(clips[:0, :length]).shape[1] == len(expected)
    assert decode.report.backend == "onnxruntime"
    assert decode.stream().push(clips[:, :5]).shape[1] == 17
    assert small(variant, priming=True)(clips[:, :5]).shape[1] == 20


def test_bad_checkpoints_and_options(tmp_path):
    save_file({"decoder.1.weight": torch.ones(256, 5, 3, 3)}, path := tmp_path / "x.safetensors")
    with pytest.raises(InputError, match=r"got a first layer of \[256, 5, 3, 3\]"):
        load_taehv(path)
    with pytest.raises(InputError, match=r"missing: 1\.bias"):
        load_taehv(path, "taehv")
    with pytest.raises(InputError, match="variant must be one of taehv"):
        load_taehv(path, "other")
    with pytest.raises(InputError, match="output_size must be a height and a width"):
        load_taehv(path, output_size=(0, 5))


def test_any_chunking_gives_the_whole_clip(stand_ins):
    decoder, clips = small(), torch.randn(2, 5, 4, 2, 3)
    decode, expected = make_batched_decode_fn(decoder, backend="onnxruntime"), decoder(clips)
    assert expected.shape == (2, 17, 3, 32, 48)
    assert error(decode(clips), expected) < 1e-6

    @given(st.lists(st.integers(0, 5), max_size=4))
    def check(cuts):
        stream = decode.stream()
        parts = [stream.push(part) for part in clips.tensor_split(sorted(cuts), 1)]
        assert error(torch.cat(parts, 1), expected) < 1e-6

    check()
    assert stand_ins["onnxruntime"].builds == ["fp32"]
    assert decode(clips[:, :0]).shape == (2, 0, 3, 32, 48)
    assert decode(clips[:0]).shape == (0, 17, 3, 32, 48)


@pytest.mark.parametrize("backend", ["eager", "onnxruntime", "triton", "compile"])
def test_streams_are_independent_and_rewind(backend, device):
    device = device if backend != "onnxruntime" else "cpu"
    if backend in ("triton", "compile") and not torch.cuda.is_available():
        pytest.skip("too slow on a CPU, where test_video_vaes covers its steps")
    require(backend, device)
    decoder, (a, b) = small(width=32).to(device), torch.randn(2, 1, 3, 4, 2, 3, device=device)
    decode = make_batched_decode_fn(decoder, backend=backend)
    one, other = decode.stream(), decode.stream()
    one.push(a[:, :2])
    other.push(b[:, :2])
    saved, last = one.save(), one.push(a[:, 2:])
    assert error(last, decoder(a)[:, 5:]) < 3e-3
    assert error(other.push(b[:, 2:]), decoder(b)[:, 5:]) < 3e-3
    for stream in (one, other, one):
        stream.restore(saved)
        assert torch.equal(stream.push(a[:, 2:]), last)
    one.reset()
    assert torch.equal(one.push(b), decode(b))
    assert decode.report.backend == backend


def test_a_narrow_head_is_widened(device, monkeypatch):
    monkeypatch.setattr("vae_accel.runtime.build.Build.milliseconds", lambda _: 1.0)
    for outputs, last in [(12, lambda x: F.pixel_shuffle(x, 2).clamp(0, 1)), (5, lambda x: x)]:
        decoder = Function(
            lambda m, x, last=last: last(m.head(x)), head=torch.nn.Conv2d(32, outputs, 3, padding=1)
        ).to(device)
        latents = torch.randn(1, 2, 32, 5, 7, device=device)
        decode = make_batched_decode_fn(decoder, 2, backend="triton", precision="fp16")
        assert error(decode(latents)[0], decoder(latents[0])) < 2e-3
        assert decode.report.rewrites["head widened to a whole tile"] == 1
        assert not decode.report.notes


@pytest.mark.parametrize("output", ["float", "uint8"])
def test_the_last_pass_shuffles_the_heads_result(output, device, monkeypatch):
    monkeypatch.setattr("vae_accel.runtime.build.Build.milliseconds", lambda _: 1.0)
    monkeypatch.setattr("vae_accel.runtime.output.runs_kernels", lambda _: True)
    decoder, clip = small(width=32), torch.randn(1, 2, 4, 3, 5, device=device)
    layers = [torch.nn.Conv2d(4, 32, 1), MemoryBlock(32, False), decoder.layers[-1]]
    decoder.layers, decoder.kept = torch.nn.ModuleList(layers).to(device), lambda *_: 1
    options = {"backend": "triton", "precision": "fp16", "output": output, "output_size": (9, 13)}
    decode = make_batched_decode_fn(decoder, **options)
    frames, expected = decode(clip)[0], F.interpolate(decoder(clip)[0], (9, 13), mode="bilinear")
    frames = frames.permute(0, 3, 1, 2) / 255 if output == "uint8" else frames
    assert (frames - expected).abs().max() < 4e-3
    assert decode.report.rewrites["pixel shuffle left to the last pass"] == 1


def test_a_failed_or_redone_push_keeps_the_state_right(stand_ins):
    decoder, clip, backend = small(), torch.randn(1, 6, 4, 2, 3), stand_ins["onnxruntime"]
    decode, expected = (
        make_batched_decode_fn(decoder, backend="onnxruntime", precision="fp16"),
        decoder(clip),
    )
    stream = decode.stream()
    stream.push(clip[:, :2])

    def on_the_second_step(spoil):
        count = len(backend.chunks) + 2
        backend.spoil = lambda frames: spoil(frames) if len(backend.chunks) == count else frames

    def interrupt(_):
        raise KeyboardInterrupt

    on_the_second_step(interrupt)
    with pytest.raises(KeyboardInterrupt):
        stream.push(clip[:, 2:4])
    with pytest.raises(InputError, match=r"to stay \[1, 4, 2, 3\] until the stream is reset"):
        stream.push(clip[..., :2])
    with pytest.raises(InputError, match="on a stream of this decode function"):
        stream.restore(make_batched_decode_fn(decoder).stream().save())
    assert error(stream.push(clip[:, 2:4]), expected[:, 5:13]) < 3e-3
    on_the_second_step(lambda frames: frames + torch.inf)
    assert error(stream.push(clip[:, 4:]), expected[:, 13:]) < 2e-2
    assert decode.report.precision == "bf16"


def test_a_clip_inside_torch_compile():
    decoder, clip = small(), torch.randn(1, 2, 4, 2, 3)
    decode = make_batched_decode_fn(decoder)
    compiled = torch.compile(lambda z: decode(z), fullgraph=True, backend="eager")
    assert error(compiled(clip), decoder(clip)) < 1e-6


def test_a_stale_state_is_caught(stand_ins, monkeypatch):
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *_: None)
    decode = make_batched_decode_fn(small(), example=(4, 2, 3))
    assert decode.report.backend == "eager"
    assert "its error is" in decode.report.attempts[0].failure


def test_primed_resized_bytes_reach_the_host(device):
    decoder = small(priming=True, output_size=(45, 60)).to(device)
    latents = torch.randn(1, 2, 4, 2, 3, device=device)
    primed = torch.cat([latents[:, :1]] * 3 + [latents], 1)
    frames = small().to(device)(primed)[0, -8:]
    expected = (255 * F.interpolate(frames, (45, 60), mode="bilinear")).permute(0, 2, 3, 1)
    stream = make_batched_decode_fn(decoder, backend="eager", output="uint8").stream()
    deliveries = [Delivery(stream.push(latent)) for latent in latents.split(1, 1)]
    found = torch.cat([delivery.result() for delivery in deliveries], 1)[0]
    assert (found.dtype, found.shape) == (torch.uint8, (8, 45, 60, 3))
    assert (found - expected.cpu()).abs().max() < 0.9
    assert deliveries[0].result().is_pinned() == (device.type == "cuda")


def test_a_decoder_of_independent_frames_streams_too():
    decoder, latents = torch.nn.Conv2d(4, 3, 1), torch.randn(1, 3, 4, 2, 2)
    stream = make_batched_decode_fn(decoder, backend="eager", output_size=(4, 6)).stream()
    expected = F.interpolate(decoder(latents[0]), (4, 6), mode="bilinear")
    assert error(stream.push(latents)[0], expected) < 1e-6


def test_the_command_decodes_a_clip_in_order(tmp_path):
    decoder, latents = small(VARIANTS["taehv"], 64), torch.randn(2, 3, 16, 2, 2)
    torch.save(decoder.layers.state_dict(), weights := tmp_path / "w.pth")
    torch.save(latents, source := tmp_path / "z.pt")
    model = ["--model", "taehv", "--checkpoint", weights, "--device", "cpu", "--backend", "eager"]
    app([*map(str, ["decode", source, "--out", tmp_path / "f.pt", *model])], standalone_mode=False)
    assert error(torch.load(tmp_path / "f.pt"), decoder(latents)) < 1e-5
