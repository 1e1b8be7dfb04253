"""Hooks and method overrides that change what a call of a module does."""

import re
from collections.abc import Iterable, Iterator
from inspect import getattr_static
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

GLOBAL_HOOKS = (
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
)
ENCODER_NAMES = frozenset({"encoder", "quant_conv"})
OFFLOAD_REASON = "the decoder is offloaded, and a build would keep its weights on the GPU"
_LIBRARY_PACKAGES = ("torch.", "diffusers.", "vae_accel.")


def list_decoding_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Depth first, without an autoencoder's encoder, which may have another device or dtype."""
    yield module
    skipped_names = ENCODER_NAMES if hasattr(type(module), "decode") else frozenset()
    for name, child in module._modules.items():
        if child is not None and name not in skipped_names:
            yield from list_decoding_modules(child)


def get_diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {})


def is_offloaded(module: nn.Module) -> bool:
    """Model, sequential and group offload each hook a module on the way to the first weight."""
    for submodule in list_decoding_modules(module):
        if "_hf_hook" in vars(submodule) or any(
            "offload" in n for n in get_diffusers_hooks(submodule)
        ):
            return True
        if submodule._parameters:
            break
    return False


def get_weight_hook_reason(module: nn.Module) -> str | None:
    """Set if the weights are moved, cast or cached for each call."""
    if is_offloaded(module):
        return OFFLOAD_REASON
    if any("layerwise_casting" in get_diffusers_hooks(each) for each in module.modules()):
        return "the decoder uses layerwise casting"
    if parametrize._cache_enabled and any(map(parametrize.is_parametrized, module.modules())):
        return "the call was inside parametrize.cached(), whose weights a copy would share"
    return None


def get_forward_hook_reason(module: nn.Module) -> str | None:
    if any(GLOBAL_HOOKS):
        return "every module has a global forward hook, which a build would skip"
    for path, submodule in module.named_modules():
        for hook in (*submodule._forward_pre_hooks.values(), *submodule._forward_hooks.values()):
            if not isinstance(hook, WeightNorm):
                name = strip_adapter_path(path) or "the decoder"
                return f"{name} has a forward hook, which a build would skip"
    return None


def strip_adapter_path(path: str) -> str:
    """A submodule's path as the caller knows it."""
    return re.sub(r"^(module(\.|$))*", "", path)


def is_library_model(module: nn.Module) -> bool:
    """Whether only PyTorch's, diffusers' and our layers run, none of which mixes a batch."""
    return get_forward_hook_reason(module) is None and all(
        type(each).__module__.startswith(_LIBRARY_PACKAGES)
        and not isinstance(each, nn.modules.batchnorm._BatchNorm)
        and not isinstance(vars(each).get("forward"), FunctionType | MethodType)
        for each in module.modules()
    )


def find_overridden_method(
    module: nn.Module, names: Iterable[str], package: str, class_only: bool = False
) -> str | None:
    """The first of `names` that a subclass, the instance or a patch of the class has replaced."""
    for name in names:
        function = None if class_only else vars(module).get(name)
        if function is None or getattr_static(function, "is_method_patch", False):
            function = getattr(type(module), name)
        elif isinstance(function, MethodType) and function.__self__ is module:
            function = function.__func__
        if not _is_library_function(function, name, package):
            return name
    return None


def _is_library_function(function: object, name: str, package: str) -> bool:
    # `functools.wraps` copies `__module__`, but not the globals.
    if not isinstance(function, FunctionType) or function.__name__ != name:
        return False
    if not function.__globals__.get("__name__", "").startswith(f"{package}."):
        return False
    wrapped = getattr(function, "__wrapped__", None)
    return wrapped is None or _is_library_function(wrapped, name, package)
