"""`accelerate` on diffusers' own VAEs and pipelines."""

import copy
import gc
import pickle

import pytest
import torch
from helpers import error, require, warnings_in

pytest.importorskip("diffusers")

import diffusers
from small_vaes import FAMILIES, autoencoder_kl

from vae_accel import InputError, accelerate, make_batched_decode_fn
from vae_accel.cli.models import load_model


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def fast(stand_ins):
    return stand_ins["tensorrt"]


def accelerated(vae=None, **options):
    """A VAE, an untouched copy, and the handle."""
    vae = vae or autoencoder_kl()
    return vae, copy.deepcopy(vae), accelerate(vae, use_tensorrt=True, batch_size=2, **options)


def decodes_alike(vae, original, fast, latents=None, tolerance=1e-5):
    """Whether the fast path ran, once the frames are shown to be the original's."""
    latents = torch.randn(3, 4, 6, 5, dtype=vae.dtype) if latents is None else latents
    fast.chunks.clear()
    found, expected = vae.decode(latents).sample, original.decode(latents).sample
    assert found.dtype == expected.dtype
    assert error(found, expected) < tolerance
    return bool(fast.chunks)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    require("onnxruntime")
    vae, latents = FAMILIES[family](), torch.randn(3, 4, 6, 5)
    expected = vae.decode(latents).sample
    handle = accelerate(vae, backend="onnxruntime", batch_size=2)
    (frames,) = vae.decode(latents, return_dict=False)
    assert handle.report.backend == "onnxruntime"
    assert error(frames, expected) < 1e-5
    assert torch.equal(vae.decode(latents).sample, frames)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_vae_as_a_decoder_only_decodes(family, fast, tmp_path):
    vae, latents = FAMILIES[family](), torch.randn(1, 2, 4, 6, 5)
    vae.save_pretrained(tmp_path / "pipeline" / "vae")
    for model in (vae, load_model(str(tmp_path / "pipeline"), None, None, "cpu")):
        decode = make_batched_decode_fn(model, 1, True)
        assert error(decode(latents)[0], vae.decode(latents[0]).sample) < 1e-5
        assert decode.report.backend == "tensorrt"
    with pytest.raises(InputError, match="with 4 channels"):
        decode(latents[:, :, :3])


def test_a_folder_without_a_vae(tmp_path):
    with pytest.raises(InputError, match=f"cannot load a VAE from {tmp_path}"):
        load_model(str(tmp_path), None, None, "cpu")


def test_slicing_and_tiling_build_each_size_once(fast):
    vae, original, _ = accelerated()
    for each in (vae, original):
        each.enable_slicing()
        each.enable_tiling()
    latents = torch.randn(2, 4, 13, 10)
    assert decodes_alike(vae, original, fast, latents)
    assert len(fast.builds) == 6
    fast.load = None
    assert decodes_alike(vae, original, fast, latents)


def test_a_cast_up_and_back_needs_no_rebuild(fast):
    vae, original, _ = accelerated(autoencoder_kl().half())
    for _ in range(3):
        assert decodes_alike(vae.float(), original.float(), fast)
        fast.load = None
        assert decodes_alike(vae.half(), original.half(), fast, tolerance=5e-3)
    assert len(fast.builds) == 1


def negate(vae):
    vae.decoder.conv_out.weight.data = -vae.decoder.conv_out.weight.data


def edit_one_weight(vae):
    vae.decoder.conv_out.weight.data = vae.decoder.conv_out.weight.data.clone()
    vae.decoder.conv_out.weight.data[0, 0, 0, 1] += 1


@pytest.mark.parametrize("change", [lambda vae: vae.bfloat16().float(), negate, edit_one_weight])
def test_new_values_in_new_memory_are_followed(change, fast):
    vae, original, _ = accelerated()
    assert decodes_alike(vae, original, fast)
    change(vae)
    change(original)
    assert decodes_alike(vae, original, fast)
    assert len(fast.builds) == 2


def test_gradients_go_to_the_original(fast):
    vae, original, handle = accelerated()
    latents = torch.randn(1, 4, 6, 5, requires_grad=True)
    with torch.enable_grad():
        found, expected = (
            torch.autograd.grad(v.decode(latents).sample.sum(), latents) for v in (vae, original)
        )
    assert torch.equal(found[0], expected[0])
    assert (handle.report.backend, fast.builds) == ("eager", [])
    assert decodes_alike(vae, original, fast)
    assert handle.report.backend == "tensorrt"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda vae: pickle.loads(pickle.dumps(vae))])
def test_a_copy_is_independent(duplicate, fast):
    vae, original, _ = accelerated()
    assert decodes_alike(vae, original, fast)
    other, other_original = duplicate(vae), copy.deepcopy(original)
    negate(other)
    negate(other_original)
    assert decodes_alike(other, other_original, fast)
    assert decodes_alike(vae, original, fast)


def test_saving_and_removing_leave_no_trace(fast, tmp_path):
    vae = autoencoder_kl()
    before = set(vars(vae.decoder))
    _, original, first = accelerated(vae)
    second = accelerate(vae, use_tensorrt=True)
    first.remove()
    assert decodes_alike(vae, original, fast)
    vae.save_pretrained(tmp_path / "vae")
    assert not decodes_alike(
        diffusers.AutoencoderKL.from_pretrained(tmp_path / "vae"), original, fast
    )
    second.remove()
    assert set(vars(vae.decoder)) == before
    assert not decodes_alike(vae, original, fast)


def test_a_move_frees_the_builds(fast):
    vae, original, _ = accelerated()
    assert decodes_alike(vae, original, fast)
    assert vae.to("meta") is vae
    assert not vae.decoder.forward.last_function.dispatcher.plans


def test_a_compiled_decode_runs_the_original(fast):
    vae, original, _ = accelerated()
    latents = torch.randn(1, 4, 6, 5)
    (frames,) = torch.compile(vae.decode, backend="eager", fullgraph=True)(
        latents, return_dict=False
    )
    assert error(frames, original.decode(latents).sample) < 1e-5


def offload(kind, vae, device):
    hooks = pytest.importorskip("accelerate")
    if kind == "model":
        return hooks.cpu_offload_with_hook(vae, device)[1].offload
    if kind == "sequential":
        hooks.cpu_offload(vae, device)
    else:
        vae.enable_group_offload(device, offload_type=kind, num_blocks_per_group=1)
    return lambda: None


@pytest.mark.parametrize("first", ["accelerate", "offload"])
@pytest.mark.parametrize("kind", ["model", "sequential", "leaf_level", "block_level"])
def test_offload_runs_the_original_and_frees_the_gpu(kind, first, fast, caplog):
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    vae, latents = autoencoder_kl(), torch.randn(1, 4, 6, 5, device=device)
    expected = copy.deepcopy(vae).to(device).decode(latents).sample.cpu()
    gc.collect()
    before = torch.cuda.memory_allocated()
    if first == "accelerate":
        handle = accelerate(vae.to(device), use_tensorrt=True)
        vae.decode(latents)
        assert handle.report.backend == "tensorrt"
        before = torch.cuda.memory_allocated()
    finish = offload(kind, vae.cpu(), device)
    if first == "offload":
        handle = accelerate(vae, use_tensorrt=True)
    for _ in range(2):
        assert error(vae.decode(latents).sample, expected) < 1e-5
        finish()
    assert handle.report.backend == "eager"
    (warning,) = warnings_in(caplog)
    assert ("replaced" if (kind, first) == ("block_level", "offload") else "offloaded") in warning
    if device.type == "cuda":
        weights = sum(p.nbytes for p in vae.decoder.parameters())
        assert torch.cuda.memory_allocated() <= before - weights * (first == "accelerate")


def test_another_vae_keeps_working_with_one_warning(caplog):
    vae = diffusers.VQModel(block_out_channels=(8,), norm_num_groups=2)
    handle = accelerate(vae)
    assert vae.decode(torch.randn(1, 3, 2, 2)).sample.shape == (1, 3, 2, 2)
    (warning,) = warnings_in(caplog)
    assert "got VQModel" in warning
    assert handle.report.backend == "eager"
    with pytest.raises(InputError, match="got VQModel"):
        make_batched_decode_fn(vae)


def unet(**options):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=16,
        **options,
    )


def stable_diffusion():
    unused = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    pipe = diffusers.StableDiffusionPipeline(
        vae=autoencoder_kl(),
        unet=unet(),
        scheduler=scheduler,
        requires_safety_checker=False,
        **unused,
    )
    return pipe, {"prompt_embeds": torch.randn(1, 3, 16)}


def sdxl_in_fp16():
    unused = dict.fromkeys(("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
    added = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 32}
    pipe = diffusers.StableDiffusionXLPipeline(
        vae=autoencoder_kl(force_upcast=True).half(),
        unet=unet(addition_embed_type="text_time", **added).half(),
        scheduler=diffusers.EulerDiscreteScheduler(),
        **unused,
    )
    return pipe, {
        "prompt_embeds": torch.randn(1, 3, 16).half(),
        "pooled_prompt_embeds": torch.randn(1, 8).half(),
    }


@pytest.mark.parametrize("make", [stable_diffusion, sdxl_in_fp16])
def test_a_pipeline_runs_unchanged(make, fast):
    pytest.importorskip("transformers")
    pipe, prompt = make()

    def picture():
        steps = {"num_inference_steps": 1, "guidance_scale": 1, "output_type": "pt"}
        return pipe(**prompt, **steps, generator=torch.Generator().manual_seed(1)).images

    vae, expected = pipe.vae, picture()
    handle = accelerate(pipe, use_tensorrt=True, batch_size=1)
    for _ in range(2):
        fast.chunks.clear()
        assert error(picture(), expected) < 1e-5
        assert fast.chunks
        fast.load = None
    assert (pipe.vae, handle.report.backend) == (vae, "tensorrt")
