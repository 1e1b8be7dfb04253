"""Patching an image VAE's inner decoder, below slicing and tiling."""

from functools import cache
from typing import Any, override

import torch
from torch import Tensor, nn

from vae_accel.integrations.method_patch import (
    DECODER_REPLACED_REASON,
    TILED_SHAPES,
    MethodPatch,
    find_patch,
)
from vae_accel.models.cloning import unwrap_compiled
from vae_accel.models.diffusers import OwnForward
from vae_accel.models.step import placement
from vae_accel.runtime.decode import DecodeFunction
from vae_accel.runtime.dispatcher import MAX_RESIDENT_SHAPES
from vae_accel.runtime.inputs import blaming_latents


class ForwardPatch(MethodPatch):
    method = "forward"

    def __init__(self, vae: Any, options: dict[str, Any]) -> None:
        super().__init__(vae, unwrap_compiled(vae.decoder), options)

    @override
    def _prepare(self) -> None:
        example, first = self._options.get("example"), getattr(self.vae, "post_quant_conv", None)
        if isinstance(example, Tensor) and example.ndim == 4 and first is not None:
            with torch.no_grad(), blaming_latents(tuple(example.shape[1:])):
                self._options["example"] = first(example.to(*placement(first)))
        self._get_inner_function()
        _register_replacement_hook()

    def _get_inner_function(self) -> DecodeFunction:
        return self._get_function("inner", lambda: OwnForward(self.owner))

    @override
    def _get_latents(self, *args: Any, **kwargs: Any) -> Tensor | str:
        latents, *others = args or (None,)
        if not isinstance(latents, Tensor) or latents.ndim != 4:
            return "the call was not on [N,C,h,w] latents"
        if any(other is not None for other in (*others, *kwargs.values())):
            return "the call had arguments beside the latents"
        return latents

    @override
    def _decode(self, latents: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        decode, tiles = self._get_inner_function(), getattr(self.vae, "use_tiling", False)
        decode.dispatcher.resident_shapes = TILED_SHAPES if tiles else MAX_RESIDENT_SHAPES
        return decode(latents[None])[0]


@cache
def _register_replacement_hook() -> None:
    """No call reaches the patch once `vae.decoder` is replaced, so the assignment is observed."""
    nn.modules.module.register_module_module_registration_hook(_warn_of_replacement)


def _warn_of_replacement(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name != "decoder" or child is None:
        return
    patch = find_patch(parent)
    is_patched = isinstance(patch, ForwardPatch) and patch.vae is parent
    if patch is not None and is_patched and patch.owner not in child.modules():
        patch.warn_once(DECODER_REPLACED_REASON)
        patch.release_builds()
