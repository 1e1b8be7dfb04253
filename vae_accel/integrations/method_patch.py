"""Replacing a method on a VAE or its decoder, and falling back to the method that was replaced."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from vae_accel.errors import InputError
from vae_accel.models.cloning import WITHOUT_PATCHES, unwrap_compiled
from vae_accel.models.hooks import OFFLOAD_REASON, is_offloaded
from vae_accel.models.step import placement
from vae_accel.runtime.decode import DecodeFunction, EagerFallback, make_batched_decode_fn
from vae_accel.runtime.fallback_policy import WarningLog, call_with_memory_retry
from vae_accel.runtime.inputs import is_transformed
from vae_accel.runtime.report import Report, original_report
from vae_accel.torch_state import is_recorded

# A tiled decode has up to three heights and three widths.
TILED_SHAPES = 9
DECODER_REPLACED_REASON = "vae.decoder was replaced; call accelerate again"


class InstanceMethod:
    """A callable in an instance's `__dict__`, which hides its class's method of that name."""

    is_method_patch = True
    method: str
    owner: Any

    def get_replaced_method(self) -> Callable[..., Any]:
        return getattr(type(self.owner), self.method).__get__(self.owner)  # type: ignore[no-any-return]

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.get_replaced_method())

    @property
    def is_installed(self) -> bool:
        return getattr(self.owner, "__dict__", {}).get(self.method) is self

    @property
    def can_install(self) -> bool:
        """Whether nothing else hides the method. A removed hook leaves it on the instance."""
        attribute = vars(self.owner).get(self.method)
        function = getattr(type(self.owner), self.method)
        return attribute is None or getattr(attribute, "__func__", None) is function

    def install(self) -> None:
        vars(self.owner)[self.method] = self

    def remove(self) -> None:
        """If a hook has since wrapped it, it stays."""
        if self.is_installed:
            del vars(self.owner)[self.method]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self | MethodType:
        if WITHOUT_PATCHES in memo:
            function = getattr(type(self.owner), self.method)
            return MethodType(function, copy.deepcopy(self.owner, memo))
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[call-overload]
        return clone


class MethodPatch(InstanceMethod, ABC):
    """A copy or a pickle of it, as in a copy of the VAE, makes its own builds."""

    def __init__(self, vae: Any, owner: nn.Module, options: dict[str, Any]) -> None:
        self.vae, self.owner, self._options = vae, owner, options
        self._functions: dict[str, DecodeFunction] = {}
        self.last_function: DecodeFunction | None = None
        self._bypass_reason: str | None = None
        self._is_removed, self._warnings = False, WarningLog()
        self._outermost_id: int | None = None
        self._wrapped_function: Callable[..., Any] | None = None
        self._move_hooks = [DeviceMoveHook(self, m) for m in {vae, unwrap_compiled(vae.decoder)}]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_functions": {}, "last_function": None, "_wrapped_function": None}

    @abstractmethod
    def _prepare(self) -> None:
        """Check the options, and build if they have an example."""

    @abstractmethod
    def _get_latents(self, *args: Any, **kwargs: Any) -> Tensor | str:
        """The call's latents, or why only the replaced method can take the call."""

    @abstractmethod
    def _decode(self, latents: Tensor, /, *args: Any, **kwargs: Any) -> Any: ...

    def _get_function(self, name: str, make_decoder: Callable[[], nn.Module]) -> DecodeFunction:
        if name not in self._functions:
            self._functions[name] = make_batched_decode_fn(make_decoder(), **self._options)
        self.last_function = self._functions[name]
        return self.last_function

    @property
    def report(self) -> Report:
        if self._is_removed:
            return original_report("the acceleration was removed")
        if reason := self._get_detachment_reason():
            self.warn_once(reason)
        if reason := reason or self._bypass_reason:
            return original_report(reason)
        return Report() if self.last_function is None else self.last_function.report

    def _get_detachment_reason(self) -> str | None:
        """Set if calls of the VAE may no longer reach this patch."""
        if self.owner is not self.vae and self.owner not in self.vae.decoder.modules():
            return DECODER_REPLACED_REASON
        if not self.is_installed and id(vars(self.owner).get(self.method)) != self._outermost_id:
            return f"something else has replaced the {self.method} method"
        return None

    def warn_once(self, reason: str) -> None:
        self._warnings.warn_once(reason, f"Not accelerating the VAE: {reason}.")

    def install(self) -> None:
        if is_offloaded(self.vae):
            self._options.pop("example", None)
        self._prepare()
        super().install()
        for hook in self._move_hooks:
            if hook.can_install:
                hook.install()

    def remove(self) -> None:
        super().remove()
        for hook in self._move_hooks:
            hook.remove()
        self.release_builds()
        self._is_removed = True

    def release_builds(self) -> None:
        for function in self._functions.values():
            function.close()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not self._is_removed:
                self._bypass_reason = self._warn_while_tracing()
            return getattr(type(self.owner), self.method)(self.owner, *args, **kwargs)
        self._outermost_id = id(vars(self.owner).get(self.method))
        function = self._get_replaced_function()
        if function is not getattr(type(self.owner), self.method):
            self._bypass_reason = f"the class's {self.method} method changed under a wrapper"
        elif not self._is_removed:
            latents = self._get_latents(*args, **kwargs)
            reason = latents if isinstance(latents, str) else self._get_bypass_reason(latents)
            self._bypass_reason = reason
            if reason is None:
                assert isinstance(latents, Tensor)
                try:
                    return self._decode(latents, *args, **kwargs)
                except EagerFallback:
                    pass  # the function has warned, and its report has the reason
                except InputError as error:
                    # If the input is at fault, the replaced method raises its own error.
                    self._bypass_reason = str(error)
        result = call_with_memory_retry(partial(function, self.owner, *args, **kwargs))
        if self._bypass_reason is not None and not self._is_removed:
            self.warn_once(self._bypass_reason)
        return result

    def _get_replaced_function(self) -> Callable[..., Any]:
        """A wrapper of this patch would hold a bound method, whatever the class becomes."""
        function: Callable[..., Any] = getattr(type(self.owner), self.method)
        self._wrapped_function = None if self.is_installed else self._wrapped_function or function
        return self._wrapped_function or function

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _warn_while_tracing(self) -> str:
        """Dynamo runs this once for each graph, instead of tracing it."""
        self.warn_once(reason := "the call was inside torch.compile")
        return reason

    def _get_bypass_reason(self, latents: Tensor) -> str | None:
        if is_transformed() or type(latents) not in (Tensor, nn.Parameter):
            return "the call was traced or transformed, or had a tensor subclass"
        if is_recorded(latents):
            return "the call was inside a CUDA graph's capture"
        if torch.is_grad_enabled() and any(
            x.requires_grad for x in chain([latents], self.owner.parameters())
        ):
            return "the call needed gradients; use torch.no_grad() if it does not"
        if is_offloaded(self.vae):
            if self._bypass_reason != OFFLOAD_REASON:
                self.release_builds()
            return OFFLOAD_REASON
        return None if latents.numel() else "the call had no latents"


class DeviceMoveHook(InstanceMethod):
    """`Module.to` and its like end in `_apply`. A move to another device must free the builds."""

    method = "_apply"

    def __init__(self, patch: MethodPatch, owner: nn.Module) -> None:
        self.patch, self.owner = patch, owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = placement(self.owner)[0]
        result = self.get_replaced_method()(*args, **kwargs)
        if placement(self.owner)[0] != device:
            self.patch.release_builds()
        return result


def find_patch(vae: nn.Module) -> MethodPatch | None:
    for module in (vae, vae._modules.get("decoder")):
        hook = module is not None and vars(unwrap_compiled(module)).get("_apply")
        if isinstance(hook, DeviceMoveHook):
            return hook.patch
    return None
