"""However a decoder is wrapped, patched, hooked, subclassed, cast or mutated, before or after the
first call, it gives what an unaccelerated copy gives, and has the same state afterwards."""

import os
import types
from collections import Counter

import pytest
import torch
from helpers import error
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

pytest.importorskip("diffusers")

from small_vaes import minimal_kl, minimal_wan

from vae_accel import accelerate, make_batched_decode_fn

EXAMPLE_COUNT = int(os.environ.get("EQUIVALENCE_EXAMPLES", "6"))


class Wrapper(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function
        self.config, self.previous = types.SimpleNamespace(scale=0.5), 0

    def forward(self, *args):
        return self.function(self, self.layer(*args))


def smooth(module, features):
    features, module.previous = features + module.previous, features.mean()
    return features


def wrap_layer(function):
    def change(vae, _):
        vae.decoder.conv_out = Wrapper(vae.decoder.conv_out, function).eval()

    return change


def change_config(vae, _):
    for module in vae.modules():
        if isinstance(module, Wrapper):
            module.config.scale *= -1


def patch_method(get_owner, name):
    def change(vae, _):
        method = getattr(owner := get_owner(vae), name)
        setattr(owner, name, lambda z, *args, **kwargs: method(z * 0.5, *args, **kwargs))

    return change


def subclass_method(get_owner, name):
    def change(vae, _):
        base = type(owner := get_owner(vae))

        def method(self, z, *args, **kwargs):
            return getattr(base, name)(self, z + self.offset, *args, **kwargs)

        owner.__class__ = type("Subclass", (base,), {name: method, "offset": 0.25})

    return change


def change_class_attribute(vae, _):
    for module in vae.modules():
        if hasattr(type(module), "offset"):
            type(module).offset = 1.0


def return_fp32(vae, _):
    forward = vae.decoder.forward
    vae.decoder.forward = lambda *args, **kwargs: forward(*args, **kwargs).float()


def write_one_value(vae, _):
    vae.decoder.conv_in.weight.data[1, 2, ..., 1, 1] += 3


def add_logging_hook(vae, log):
    vae.decoder.conv_in.register_forward_hook(lambda _, __, output: log.append(len(output)))


CHANGES = {
    "wrap": wrap_layer(lambda m, x: x * m.config.scale),
    "wrap with state": wrap_layer(smooth),
    "wrap with batch mixing": wrap_layer(lambda _, x: x + x.flip(0)),
    "change a config": change_config,
    "patch decode": patch_method(lambda vae: vae, "decode"),
    "patch _decode": patch_method(lambda vae: vae, "_decode"),
    "patch the decoder": patch_method(lambda vae: vae.decoder, "forward"),
    "patch a layer": patch_method(lambda vae: vae.decoder.conv_in, "forward"),
    "patch the dtype": return_fp32,
    "subclass decode": subclass_method(lambda vae: vae, "decode"),
    "subclass _decode": subclass_method(lambda vae: vae, "_decode"),
    "subclass the decoder": subclass_method(lambda vae: vae.decoder, "forward"),
    "change a class attribute": change_class_attribute,
    "hook the decoder": lambda vae, _: vae.decoder.register_forward_hook(lambda _, __, x: -x),
    "hook a layer": add_logging_hook,
    "cast": lambda vae, _: vae.bfloat16(),
    "cast and cast back": lambda vae, _: vae.bfloat16().float(),
    "write one value": write_one_value,
    "train": lambda vae, _: vae.train(),
    "slice": lambda vae, _: vae.enable_slicing(),
}
# With no call between them, `accelerate` takes a change of class to precede a wrapper of its patch.
change_lists = st.lists(st.sampled_from([*CHANGES]), max_size=2).map(
    lambda names: sorted(names, key=lambda name: not name.startswith("subclass"))
)


def get_state(vae, log):
    previous = [float(m.previous) for m in vae.modules() if isinstance(m, Wrapper)]
    return vae.state_dict(), previous, sum(log)


@pytest.mark.parametrize("interface", ["accelerate", "function"])
@pytest.mark.parametrize("make_vae", [minimal_kl, minimal_wan])
def test_frames_dtype_and_state_match_an_unaccelerated_copy(make_vae, interface, stand_ins):
    is_video, backend_counts = make_vae is minimal_wan, Counter()

    @settings(max_examples=EXAMPLE_COUNT)
    @given(change_lists, change_lists, change_lists, st.booleans())
    def check(before_acceleration, before_first_call, after_first_call, uses_autocast):
        models = [(make_vae(), []), (make_vae(), [])]
        (vae, _), (reference, _) = models

        def apply_changes(names):
            for name in names:
                for model in models:
                    CHANGES[name](*model)

        apply_changes(before_acceleration)
        options = {"use_tensorrt": True, "batch_size": 1}
        handle = (accelerate if interface == "accelerate" else make_batched_decode_fn)(
            vae, **options
        )
        for names in (before_first_call, after_first_call):
            apply_changes(names)
            latents = torch.randn(2, 4, *[2] * is_video, 3, 2).to(vae.dtype)
            with torch.no_grad(), torch.autocast("cpu", enabled=uses_autocast):
                expected = reference.decode(latents).sample
                if interface == "accelerate":
                    actual = vae.decode(latents).sample
                elif is_video:
                    actual = handle(latents.transpose(1, 2)).transpose(1, 2)
                else:
                    actual = handle(latents[None])[0]
            is_exact_dtype = interface == "accelerate" or uses_autocast
            assert actual.dtype == (expected.dtype if is_exact_dtype else vae.dtype)
            is_fp32 = vae.dtype == torch.float32 and not uses_autocast
            assert error(actual, expected) < (1e-4 if is_fp32 else 6e-2)
            torch.testing.assert_close(*(get_state(*model) for model in models), rtol=0, atol=0)
            backend_counts[handle.report.backend] += 1

    check()
    assert backend_counts["tensorrt"]
    assert backend_counts["eager"]
