"""The caller's own call is the reference and the fallback."""

import copy
import functools
import gc
import multiprocessing
import pickle
import sys
import weakref

import pytest
import torch
from helpers import Function, error, frames_of, require, small_decoder, warnings_in
from torch import nn
from torch.nn.utils import prune

pytest.importorskip("diffusers")

import diffusers
from diffusers.models.autoencoders.vae import DecoderOutput
from small_vaes import WHOLE_CLIPS, autoencoder_tiny, minimal_kl, minimal_wan

from vae_accel import InputError, accelerate, make_batched_audio_decode_fn, make_batched_decode_fn
from vae_accel.backends import onnxruntime
from vae_accel.integrations import method_patch
from vae_accel.models.taehv import Taehv, Variant
from vae_accel.runtime.fallback_policy import call_with_memory_retry

pytestmark = pytest.mark.usefixtures("stand_ins")

CALL_LOG = []


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def make_decode(decoder, batch_size=2, **options):
    return make_batched_decode_fn(decoder, batch_size, True, **options)


def decode_clips(vae, clips):
    return vae.decode(clips.transpose(1, 2)).sample.transpose(1, 2)


def override_in_subclass(vae, name, _):
    def method(self, z, *args, **kwargs):
        return getattr(diffusers.AutoencoderKLWan, name)(self, z + z.shape[2], *args, **kwargs)

    vae.__class__ = type("Subclass", (type(vae),), {name: method})


def override_on_instance(vae, name, _):
    method = getattr(vae, name)
    setattr(vae, name, lambda z, *args, **kwargs: method(z + z.shape[2], *args, **kwargs))


def override_on_class(vae, name, monkeypatch):
    function = getattr(type(vae), name)
    wrapper = functools.wraps(function)(lambda self, z, **k: function(self, z + z.shape[2], **k))
    monkeypatch.setattr(type(vae), name, wrapper)


@pytest.mark.parametrize("name", ["decode", "_decode"])
@pytest.mark.parametrize(
    "override", [override_in_subclass, override_on_instance, override_on_class]
)
def test_an_override_of_wan_is_called(override, name, monkeypatch, caplog):
    vae, clips = minimal_wan(), torch.randn(1, 2, 4, 2, 2)
    decode = make_decode(vae)
    override(vae, name, monkeypatch)
    expected = decode_clips(vae, clips)
    assert torch.equal(decode(clips), expected)
    assert f"{name} method is not diffusers' own" in str(decode.report)
    with pytest.raises(InputError, match="cannot stream exactly"):
        decode.stream()
    handle = accelerate(vae, use_tensorrt=True)
    assert torch.equal(decode_clips(vae, clips), expected)
    assert (handle.report.backend, len(warnings_in(caplog))) == ("eager", 2)


def test_a_wrapper_keeps_its_method_after_a_change_of_class():
    vaes, clips = [minimal_wan(), minimal_wan()], torch.randn(1, 1, 4, 2, 2)
    accelerate(vaes[0], backend="eager")
    for vae in vaes:
        override_on_instance(vae, "decode", None)
        decode_clips(vae, clips)
        override_in_subclass(vae, "decode", None)
    assert torch.equal(*(decode_clips(vae, clips) for vae in vaes))


def test_wan_keeps_its_cache_once_clear_cache_is_disabled():
    vaes, clips = [minimal_wan(), minimal_wan()], torch.randn(1, 2, 4, 2, 2)
    handle, results = accelerate(vaes[0], use_tensorrt=True), []
    for vae in vaes:
        decode_clips(vae, clips)
        assert handle.report.backend == ("tensorrt" if vae is vaes[0] else "eager")
        vae.clear_cache = lambda: None
        results.append(torch.cat([decode_clips(vae, clips) for _ in range(2)], 1))
    assert results[0].shape[1] == 7
    assert torch.equal(*results)


def test_wan_on_an_old_diffusers_runs_eagerly(monkeypatch):
    vae, clips = minimal_wan(), torch.randn(1, 2, 4, 2, 2)
    expected = decode_clips(vae, clips)
    monkeypatch.setattr(sys.modules["diffusers"], "__version__", "0.34.0")
    handle = accelerate(vae, use_tensorrt=True)
    assert torch.equal(decode_clips(vae, clips), expected)
    assert "expected diffusers 0.35 or later" in str(handle.report)


def test_an_override_of_taehv_is_called():
    class TruncatingTaehv(Taehv):
        def forward(self, clips):
            return super().forward(clips)[:, :10]

    decoder, clips = TruncatingTaehv(Variant(4, 1), width=2), torch.randn(1, 4, 4, 2, 2)
    assert torch.equal(make_decode(decoder)(clips), decoder(clips))


def test_a_patched_decoder_is_accelerated_on_copies_only():
    vae, latents = autoencoder_tiny().bfloat16(), torch.randn(1, 2, 4, 3, 3).bfloat16()
    forward = vae.decoder.forward
    vae.decoder.forward = lambda z: forward(z) / 2
    decode = make_decode(vae, 1)
    assert error(decode(latents)[0], vae.decode(latents[0]).sample) < 2e-2
    assert decode.report.backend == "tensorrt"


@pytest.mark.parametrize("make_vae", [minimal_kl, minimal_wan])
def test_the_decode_function_tiles_if_the_vae_does(make_vae, caplog):
    vae, clips = make_vae(), torch.randn(1, 2, 4, 6, 6)
    is_video = make_vae is minimal_wan
    vae.tile_latent_min_size = vae.tile_sample_min_size = 4
    vae.enable_tiling(*((8, 8, 4, 4) if is_video else ()))
    expected = decode_clips(vae, clips) if is_video else vae.decode(clips[0]).sample[None]
    assert torch.equal(make_decode(vae)(clips), expected)
    assert ["tiling is on" in warning for warning in warnings_in(caplog)] == [True]


def test_ltx_is_decoded_at_timestep_zero(caplog):
    vae, clips = WHOLE_CLIPS["ltx"](timestep_conditioning=True), torch.randn(1, 2, 4, 2, 2)
    expected = vae.decode(clips.transpose(1, 2), torch.zeros(1)).sample
    decode = make_batched_decode_fn(vae, backend="eager")
    assert torch.equal(decode(clips), expected.transpose(1, 2))
    accelerate(vae)
    assert torch.equal(vae.decode(clips.transpose(1, 2), torch.zeros(1)).sample, expected)
    assert ["timestep" in warning for warning in warnings_in(caplog)] == [True]


def smooth_with_attribute(module, latents):
    frames, module.state = latents + module.state, latents[-1:]
    return frames


def smooth_with_list(module, latents):
    frames, module.history[0] = latents + module.history[0], latents[-1:]
    return frames


def smooth_with_parameter(module, latents):
    frames = latents + module.weight
    module.weight.data.copy_(latents.mean())
    return frames


def smooth_with_global(_, latents):
    CALL_LOG.append(latents)
    return latents * len(CALL_LOG)


def smooth_with_class_attribute(module, latents):
    type(module).call_count += 1
    return latents * module.call_count


@pytest.mark.parametrize(
    "function",
    [
        smooth_with_attribute,
        smooth_with_list,
        smooth_with_parameter,
        smooth_with_global,
        smooth_with_class_attribute,
    ],
)
def test_compilation_does_not_modify_a_decoders_state(function):
    clips, results = torch.randn(3, 1, 3, 4, 3, 3), []
    for is_accelerated in (False, True):
        CALL_LOG.clear()
        decoder_type = type("Stateful", (Function,), {"call_count": 0})
        decoder = decoder_type(function, state=0, history=[0], weight=nn.Parameter(torch.zeros(())))
        decode = make_decode(decoder) if is_accelerated else functools.partial(frames_of, decoder)
        results.append(torch.cat([*map(decode, clips)]))
    assert torch.equal(*results)
    assert decode.report.backend == "eager"


@functools.cache
def get_ramp(width):
    return torch.arange(width)


def test_a_trace_leaves_no_fake_tensor_in_a_function_cache():
    decoder, latents = Function(lambda _, z: z + get_ramp(z.shape[3])), torch.randn(1, 1, 4, 3, 7)
    decode = make_decode(decoder, 1)
    assert torch.equal(decode(latents), latents + torch.arange(7))
    assert (type(get_ramp(7)), decode.report.backend) == (torch.Tensor, "tensorrt")


def add_centering_hook(decoder):
    decoder.register_forward_hook(lambda _, __, frames: frames - frames.mean(0))
    return decoder


@pytest.mark.parametrize("backend", [None, "eager"])
@pytest.mark.parametrize(
    "make_decoder",
    [
        lambda: Function(lambda _, z: z + z.roll(1, 0)),
        lambda: Function(lambda _, z: z * torch.arange(len(z)).view(-1, 1, 1, 1)),
        lambda: Function(lambda _, z: z.repeat_interleave(2, 0)),
        lambda: Function(lambda _, z: z + z[4]),
        lambda: Function(lambda _, z: z + torch.cat([z[:4], z[:-4]])),
        lambda: nn.BatchNorm2d(4),
        lambda: nn.BatchNorm2d(4, track_running_stats=False).eval(),
        lambda: add_centering_hook(nn.Identity()),
    ],
)
def test_frames_that_depend_on_each_other_are_not_split(make_decoder, backend):
    decoder, reference, clips = make_decoder(), make_decoder(), torch.randn(2, 5, 4, 3, 3)
    decode = make_batched_decode_fn(decoder, 2, backend=backend)
    assert torch.equal(decode(clips), torch.stack([*map(reference, clips)]))
    assert "on whole clips" in str(decode.report)
    torch.testing.assert_close(decoder.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["tensorrt", "eager"])
def test_a_decoder_may_start_to_mix_frames(backend):
    decoder = Function(lambda m, z: z + z.mean(0) if m.mixes else z * 2, mixes=False)
    clips = torch.randn(1, 5, 4, 3, 3)
    decode = (
        make_decode(decoder)
        if backend == "tensorrt"
        else make_batched_decode_fn(decoder, 2, backend=backend)
    )
    decode(clips)
    assert decode.report.backend == backend
    decoder.mixes = True
    assert torch.equal(decode(clips), frames_of(decoder, clips))


def test_a_decoder_that_mixes_frames_cannot_stream():
    stream = make_decode(Function(lambda _, z: z + z.roll(1, 0))).stream()
    with pytest.raises(InputError, match="cannot stream exactly: the decoder's frames depend"):
        stream.push(torch.randn(1, 2, 4, 3, 3))


def test_a_hook_that_only_records_keeps_the_batch_size():
    decoder, batch_sizes = small_decoder(), []
    decoder.register_forward_hook(lambda _, __, frames: batch_sizes.append(len(frames)))
    make_decode(decoder)(torch.randn(1, 5, 4, 3, 3))
    assert batch_sizes == [2, 2, 1]


class CastingConv(nn.Conv2d):
    def forward(self, z):
        return self._conv_forward(z, self.weight.to(z.dtype), self.bias.to(z.dtype))


@pytest.mark.parametrize(
    "make_decoder",
    [
        lambda: CastingConv(4, 3, 1).to(torch.float8_e4m3fn),
        lambda: nn.LazyConv2d(3, 1),
        lambda: prune.l1_unstructured(nn.Conv2d(4, 3, 1), "weight", 0.5),
    ],
)
def test_unusual_modules_decode(make_decoder):
    decoder, latents = make_decoder(), torch.randn(1, 3, 4, 3, 3)
    torch.testing.assert_close(make_decode(decoder)(latents), frames_of(decoder, latents))


def test_a_compiled_video_decode_is_reported(caplog):
    vae, latents = minimal_wan(), torch.randn(1, 4, 1, 2, 2)
    expected, handle = vae.decode(latents).sample, accelerate(vae, use_tensorrt=True)
    assert torch.equal(compile_eagerly(vae.decode)(latents).sample, expected)
    assert "inside torch.compile" in str(handle.report)
    assert len(warnings_in(caplog)) == 1


def test_acceleration_resumes_once_a_hook_is_removed():
    decoder, latents = small_decoder(), torch.randn(1, 1, 4, 3, 3)
    decode, backends = make_decode(decoder, 1), []
    with decoder.register_forward_hook(lambda *_: None):
        decode(latents), backends.append(decode.report.backend)
    decode(latents), backends.append(decode.report.backend)
    assert backends == ["eager", "tensorrt"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda frames: (frames, frames.mean()),
        lambda frames: {"loss": frames.mean(), "image": frames},
        lambda frames: DecoderOutput(sample=frames),
    ],
)
def test_frames_are_taken_from_a_structured_result(wrap):
    decoder, latents = Function(lambda _, z: wrap(z * 2)), torch.randn(1, 2, 4, 3, 3)
    for backend in ("tensorrt", "eager"):
        decode = make_batched_decode_fn(decoder, 1, backend=backend)
        assert torch.equal(decode(latents), latents * 2)
        assert decode.report.backend == backend


def compile_eagerly(model):
    return torch.compile(model, backend="eager")


@pytest.mark.parametrize("part", ["vae", "decoder", "decode"])
def test_a_compiled_model_is_accelerated(part):
    vae, latents = autoencoder_tiny(), torch.randn(1, 1, 4, 3, 3)
    expected = vae.decode(latents[0]).sample
    if part != "vae":
        setattr(vae, part, compile_eagerly(getattr(vae, part)))
    decode = make_decode(compile_eagerly(vae) if part == "vae" else vae, 1)
    assert error(decode(latents)[0], expected) < 1e-5
    assert decode.report.backend == "tensorrt"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_module_that_holds_its_decode_function_can_be_copied(duplicate):
    model, latents = nn.ModuleDict({"decoder": small_decoder()}), torch.randn(1, 1, 4, 3, 3)
    model.decode = make_decode(model.decoder, 1)
    model.decode_audio = make_batched_audio_decode_fn(nn.Conv1d(4, 2, 1))
    model.decode(latents)
    clone = duplicate(model)
    clone.decoder[0].weight.neg_()
    for each in (clone, model):
        assert error(each.decode(latents), frames_of(each.decoder, latents)) < 1e-5
        assert each.decode.report.backend == "tensorrt"
    assert torch.equal(
        clone.decode_audio(latents[0, ..., 0].mT), model.decode_audio(latents[0, ..., 0].mT)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_can_free_a_build(monkeypatch):
    monkeypatch.setattr(onnxruntime, "BACKEND", onnxruntime.OnnxRuntime())
    require("onnxruntime")
    decode = make_batched_decode_fn(small_decoder(), 1, backend="onnxruntime", example=(4, 3, 3))
    child = multiprocessing.get_context("fork").Process(target=decode.close)
    child.start()
    child.join(timeout=60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.:FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("interface", ["accelerate", "function"])
def test_transforms_see_the_eager_module(interface):
    vae = autoencoder_tiny().requires_grad_(False)
    reference, (latents, tangent) = copy.deepcopy(vae), torch.randn(2, 1, 4, 3, 3)
    if interface == "function":
        function = make_decode(vae, 1)
    else:
        accelerate(vae, use_tensorrt=True, batch_size=1)

    def decode(z):
        return function(z[None])[0] if interface == "function" else vae.decode(z).sample

    decode(latents)
    for transform in (
        lambda f: torch.func.jvp(f, (latents,), (tangent,))[1],
        lambda f: torch.func.grad(lambda z: f(z).sum())(latents),
        lambda f: torch.vmap(f)(torch.stack([latents, tangent])),
    ):
        assert error(transform(decode), transform(lambda z: reference.decode(z).sample)) < 1e-5


def store_weights_in_fp8(vae):
    for layer in vae.decoder.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(torch.float8_e4m3fn)
            layer.register_forward_pre_hook(lambda m, _: m.float() and None)
            layer.register_forward_hook(lambda m, *_: m.to(torch.float8_e4m3fn) and None)


@pytest.mark.parametrize(
    "cast",
    [
        store_weights_in_fp8,
        lambda vae: vae.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
        lambda vae: vae.enable_layerwise_casting(torch.bfloat16, torch.float32),
    ],
)
def test_a_storage_dtype_is_not_the_compute_dtype(cast):
    vae, latents = autoencoder_tiny(), torch.randn(2, 4, 3, 3)
    cast(vae)
    expected = vae.decode(latents).sample
    torch.testing.assert_close(make_decode(vae)(latents[None])[0], expected)
    accelerate(vae, use_tensorrt=True)
    torch.testing.assert_close(vae.decode(latents).sample, expected, rtol=0, atol=0)


def replace_decoder(pipeline):
    pipeline.vae.decoder = autoencoder_tiny().decoder


def replace_forward(pipeline):
    pipeline.vae.decoder.forward = torch.tanh


def enable_gradients(_):
    torch.set_grad_enabled(True)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda pipeline: pipeline.vae.decoder.compile(backend="eager"), "inside torch.compile"),
        (lambda pipeline: setattr(pipeline, "vae", autoencoder_tiny()), "pipe.vae was replaced"),
        (replace_decoder, "vae.decoder was replaced"),
        (replace_forward, "replaced the forward method"),
        (enable_gradients, "needed gradients"),
    ],
)
def test_lost_acceleration_is_reported(change, reason, caplog):
    class Pipeline(diffusers.DiffusionPipeline):
        def __init__(self, vae):
            self.register_modules(vae=vae)

        def __call__(self):
            return [self.vae.decode(torch.randn(1, 4, 3, 3)) for _ in self.progress_bar(range(1))]

    pipeline = Pipeline(autoencoder_tiny())
    handle = accelerate(pipeline, use_tensorrt=True, batch_size=1)
    pipeline()
    assert handle.report.backend == "tensorrt"
    change(pipeline)
    pipeline(), pipeline()
    assert warnings_in(caplog) or change is replace_forward  # which only the report can detect
    assert handle.report.backend == "eager"
    assert reason in str(handle.report)
    assert [reason in warning for warning in warnings_in(caplog)] == [True]
    handle.remove()
    assert "progress_bar" not in vars(pipeline)


@pytest.mark.parametrize("failing_part", ["build", "eager module"])
def test_our_memory_is_freed_before_the_eager_module_runs(failing_part, stand_ins, monkeypatch):
    vae, latents, backend = minimal_wan(), torch.randn(1, 4, 2, 2, 2), stand_ins["tensorrt"]
    expected, handle = vae.decode(latents).sample, accelerate(vae, use_tensorrt=True)
    vae.decode(latents)
    references = [*map(weakref.ref, vae.decode.last_function.dispatcher.plans.values())]

    def exhaust_memory(frames):
        references.append(weakref.ref(frames))
        raise torch.OutOfMemoryError("CUDA out of memory")

    eager_decode = type(vae)._decode

    def decode_if_memory_is_free(*args, **kwargs):
        if any(reference() is not None for reference in references):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return eager_decode(*args, **kwargs)

    # Unlike an override of `_decode`, this leaves the build valid.
    def call_with_memory_check(function):
        def call():
            with monkeypatch.context() as patch:
                patch.setattr(type(vae), "_decode", decode_if_memory_is_free)
                return function()

        return call_with_memory_retry(call)

    monkeypatch.setattr(method_patch, "call_with_memory_retry", call_with_memory_check)
    backend.spoil = exhaust_memory
    gc.disable()
    try:
        with torch.set_grad_enabled(failing_part == "eager module"):
            assert torch.equal(vae.decode(latents).sample, expected)
    finally:
        gc.enable()
    assert (handle.report.backend, len(references)) == ("eager", 1 + (failing_part == "build"))
