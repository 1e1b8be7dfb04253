"""Configs, checkpoints and the loaders of owl-wms."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from helpers import GOLDEN, GOLDENS, error, frames_of, load_golden
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from vae_accel import (
    InputError,
    get_cod_yt_v2_decoder,
    get_decoder_only,
    make_batched_audio_decode_fn,
)
from vae_accel.models.architectures import ARCHITECTURES
from vae_accel.models.checkpoint import DIRECTION, GAIN
from vae_accel.models.dcae import DcaeDecoder
from vae_accel.models.dcae_config import DcaeConfig

CASE = GOLDEN / "v1_square_middle"
CONFIG, WEIGHTS = CASE / "config.yml", CASE / "decoder.safetensors"


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def spoiled(weights):
    return {key: value + 1 for key, value in weights.items()}


def folded(weights):
    result = {key: value for key, value in weights.items() if key.endswith("bias")}
    for key in weights:
        if key.endswith(GAIN):
            layer = key.removesuffix(GAIN)
            result[layer + "weight"] = torch._weight_norm(weights[layer + DIRECTION], weights[key])
    return result


def assert_golden(decoder):
    _, latents, expected = load_golden(CASE.name)
    assert error(frames_of(decoder, latents), expected) < 2e-5


@pytest.mark.parametrize("name", GOLDENS)
def test_loaded_decoder(name):
    decoder, latents, expected = load_golden(name)
    assert not decoder.training
    assert {(p.device.type, p.dtype) for p in decoder.parameters()} == {("cpu", torch.float32)}
    assert error(frames_of(decoder, latents), expected) < 2e-5


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("keys/*.json")), ids=lambda path: path.stem)
def test_full_size_keys(path):
    listed = json.loads(path.read_text())
    config, version = DcaeConfig.parse(listed["config"]["model"]), int(listed["version"][1])
    name = path.stem.replace("cod_yt_v2_base", "cod_yt_v2")
    for described in ((config, version), ARCHITECTURES[name]):
        with torch.device("meta"):
            decoder = DcaeDecoder(*described)
            frames = decoder(torch.empty(1, *listed["latent_shape"]))
        assert {k: list(v.shape) for k, v in decoder.state_dict().items()} == listed["keys"]
        assert list(frames.shape[1:]) == listed["frames_shape"]


LAYOUTS = {
    "flat": lambda w: w,
    "autoencoder": lambda w: prefixed("decoder.", w) | prefixed("encoder.", spoiled(w)),
    "trainer": lambda w: {"model": prefixed("module.decoder.", w), "opt": {}, "steps": 3},
    "ema": lambda w: {
        "model": spoiled(w),
        "ema": prefixed("ema_model._orig_mod.module.decoder.", w)
        | prefixed("online_model.module.decoder.", spoiled(w))
        | {"initted": torch.tensor(True), "step": torch.tensor(3)},
    },
    "wrappers": lambda w: prefixed("module._orig_mod.", w),
    "older weight norm": lambda w: {
        k.replace(GAIN, "weight_g").replace(DIRECTION, "weight_v"): v for k, v in w.items()
    },
    "folded": folded,
    "float64": lambda w: {key: value.double() for key, value in w.items()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpoint_layouts(layout, tmp_path):
    torch.save(LAYOUTS[layout](load_file(WEIGHTS)), tmp_path / "step.pt")
    assert_golden(get_decoder_only(None, CONFIG, tmp_path / "step.pt"))


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "conv_in.bias"}, "missing: conv_in.bias"),
        (lambda w: w | {"extra": torch.ones(1)}, "unexpected: extra"),
        (lambda w: w | {"conv_in.bias": torch.ones(3)}, r"conv_in.bias is \[3\], expected"),
        (lambda w: w | {"conv_in.bias": w["conv_in.bias"] / 0}, "not finite: conv_in.bias"),
        (lambda w: w | {"conv_in.bias": w["conv_in.bias"].int()}, "not floating-point"),
        (lambda w: w | {"blocks.0.down.proj.bias": torch.ones(1)}, "got an encoder's"),
        (lambda w: list(w.values()), "expected a state dict .* got list"),
        (lambda w: {"steps": 3}, "got the keys steps"),
    ],
)
def test_mismatched_checkpoints(change, message, tmp_path):
    torch.save(change(load_file(WEIGHTS)), tmp_path / "step.pt")
    with pytest.raises(InputError, match=message):
        get_decoder_only(None, CONFIG, tmp_path / "step.pt")


def test_a_pickle_never_runs_code(tmp_path):
    torch.save({"model": Bomb(tmp_path / "ran")}, tmp_path / "step.pt")
    with pytest.raises(InputError, match="unsafe to load"):
        get_decoder_only(None, CONFIG, tmp_path / "step.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("suffix", "save"), [(".pt", torch.save), (".safetensors", save_file)])
@given(share=st.floats(0, 0.999))
def test_truncated_checkpoints(suffix, save, share, tmp_path):
    path = tmp_path / f"step{suffix}"
    save(load_file(WEIGHTS), path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"cannot read {path}"):
        get_decoder_only(None, CONFIG, path)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("use_middle_block", "ignored").encode(),
        lambda text: re.sub(r"\b(\d+)\b", r"'\1'", text).replace("dcae", "DCAE").encode(),
        lambda text: (text + "wandb:\n  name: ${env:NOT_SET}\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
)
def test_configs_as_people_save_them(change, tmp_path):
    (tmp_path / "c.yml").write_bytes(change(CONFIG.read_text()))
    assert_golden(get_decoder_only(None, tmp_path / "c.yml", WEIGHTS))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("model:", "net:", "expected a 'model:' section"),
        ("model:", "model: [", "as a YAML config"),
        ("ch_0:", "other:", "expected the key model.ch_0"),
        ("ch_0:", "ch_0: wide\n  other:", "model.ch_0 must be an integer .* got 'wide'"),
        ("ch_0:", "ch_0: ${nowhere}\n  other:", "cannot resolve model.ch_0"),
        ("ch_max:", "ch_max: 4096\n  other:", "ch_max must be at most"),
        ("latent_channels:", "latent_channels: 7\n  other:", "multiple of latent_channels"),
        ("sample_size:", "sample_size: [1, 2, 3]\n  other:", "list of 2 integers"),
        ("use_middle_block:", "use_middle_block: 3\n  other:", "true or false, got 3"),
        ("dcae", "audio_ae", "'audio_ae', which needs the owl_vaes package"),
        pytest.param("model:", "#" * (1 << 20) + "\nmodel:", "larger than", id="huge"),
    ],
)
def test_bad_configs(old, new, message, tmp_path):
    (tmp_path / "c.yml").write_text(CONFIG.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        get_decoder_only(None, tmp_path / "c.yml", WEIGHTS)


def test_cod_yt_v2_is_looked_for_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="found none; pass checkpoint= or set OWL_VAES_DIR"):
        get_cod_yt_v2_decoder()
    small = replace(DcaeConfig((32, 32), 3, 8, 4, 16, 64, (1,)), depths=(1, 1))
    monkeypatch.setitem(ARCHITECTURES, "cod_yt_v2", (small, 1))
    monkeypatch.setenv("OWL_VAES_DIR", "mine")
    for root in ("third_party/owl-vaes", "owl-vaes", "mine"):
        (folder := tmp_path / root / "checkpoints/cod_yt_v2").mkdir(parents=True)
        torch.save(weights := DcaeDecoder(small, 1).state_dict(), folder / "step_515000.pt")
        assert torch.equal(get_cod_yt_v2_decoder().conv_in.bias, weights["conv_in.bias"])


def test_other_models_come_from_owl_vaes(tmp_path, monkeypatch):
    names = ("owl_vaes", "owl_vaes.configs", "owl_vaes.models")
    for name in names:
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    sys.modules[names[1]].Config = SimpleNamespace(from_yaml=lambda _: SimpleNamespace(model=3))
    classes = {"audio_ae": lambda size: SimpleNamespace(decoder=nn.Conv1d(size, 2, 1))}
    sys.modules[names[2]].get_model_cls = classes.get
    (tmp_path / "c.yml").write_text("model:\n  model_id: audio_ae\n")
    saved = nn.Conv1d(3, 2, 1)
    torch.save(prefixed("decoder.", saved.state_dict()), tmp_path / "step.pt")
    loaded = get_decoder_only(None, tmp_path / "c.yml", tmp_path / "step.pt")
    assert torch.equal(loaded.weight, saved.weight)


def test_dcae_takes_the_diffusers_route(monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    asked, vae = [], SimpleNamespace(decoder=nn.Conv2d(1, 1, 1).half())
    monkeypatch.setattr(
        diffusers.AutoencoderDC, "from_pretrained", lambda n: asked.append(n) or vae
    )
    assert get_decoder_only("dcae", "ignored", None) is vae.decoder
    assert asked == ["mit-han-lab/dc-ae-f64c128-mix-1.0-diffusers"]


def test_audio_is_batched_by_clip_and_never_split_in_time():
    decoder, seen = nn.ConvTranspose1d(4, 2, 7, stride=3, padding=2), []
    latents = torch.randn(5, 11, 4)
    expected = decoder(latents.mT).mT.bfloat16()
    decoder.register_forward_pre_hook(lambda _, inputs: seen.append(tuple(inputs[0].shape)))
    decode = make_batched_audio_decode_fn(decoder, 2)
    audio = decode(latents)
    assert seen == [(2, 4, 11), (2, 4, 11), (1, 4, 11)]
    assert (audio.dtype, audio.is_contiguous(), audio.requires_grad) == (
        torch.bfloat16,
        True,
        False,
    )
    assert error(audio, expected) < 1e-3
    assert decode(latents[:, :0]).shape == (5, 0, 2)
    with pytest.raises(InputError, match=r"rejects latents of \[11, 3\]"):
        decode(latents[..., :3])
