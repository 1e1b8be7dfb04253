"""Patching a video VAE's `decode`, where whole clips can be seen."""

import copy
from typing import Any, cast, override

from torch import Tensor

from vae_accel.integrations.method_patch import TILED_SHAPES, MethodPatch
from vae_accel.models.diffusers import decoder_of, family_of
from vae_accel.models.video_vaes import CAUSAL, LTX, SVD, VideoAdapter, WanDecoder
from vae_accel.runtime.decode import DecodeFunction

_SECOND_ARGUMENT = {SVD: ["num_frames"], LTX: ["temb"]}


class DecodePatch(MethodPatch):
    method = "decode"

    def __init__(self, vae: Any, options: dict[str, Any]) -> None:
        super().__init__(vae, vae, options)
        self._family = family_of(vae) or ""
        self._decoder = cast(VideoAdapter, decoder_of(vae, is_patched=True))
        self._names = ["z", *_SECOND_ARGUMENT.get(self._family, ()), "return_dict"]
        example = options.get("example")
        if isinstance(example, Tensor) and example.ndim == 5:
            options["example"] = example.transpose(1, 2)
        elif isinstance(example, list | tuple) and len(example) == 5 and self._family != SVD:
            options["example"] = (example[2], example[1], *example[3:])

    @override
    def _prepare(self) -> None:
        self._get_clip_function()

    def _get_clip_function(self) -> DecodeFunction:
        return self._get_function("whole", lambda: self._decoder)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._names, args, strict=False)) | kwargs

    @override
    def _get_latents(self, *args: Any, **kwargs: Any) -> Tensor | str:
        # Another `decode` may take other arguments, or return another type.
        tiling_methods = (
            ["tiled_decode"]
            if self._family in CAUSAL and getattr(self.vae, "use_tiling", False)
            else []
        )
        if reason := self._decoder.get_override_reason(*tiling_methods):
            return reason
        given = self._named(args, kwargs)
        z, length = given.get("z"), given.get("num_frames")
        unusual = len(given) < len(args) + len(kwargs) or given.keys() - self._names
        if unusual:
            return "the call had arguments beside the latents"
        if given.get("temb") is not None or self.vae.config.get("timestep_conditioning"):
            return "the decoder takes a timestep"
        if not isinstance(z, Tensor) or z.ndim != (4 if self._family == SVD else 5):
            return "the call was not on clips of latents"
        if self._family == SVD:
            whole = isinstance(length, int) and length > 0 and len(z) % length == 0
            return z.unflatten(0, (-1, length)) if whole else "the call was not on whole clips"
        if self.vae.use_tiling and self._family not in CAUSAL:
            return "tiling is on, and its blending is too long to trace"
        return z.transpose(1, 2)

    @override
    def _decode(self, latents: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        from diffusers.models.autoencoders.vae import DecoderOutput

        if isinstance(self._decoder, WanDecoder):
            self.vae.clear_cache()  # as `decode` does, which a later caller may rely on
            if self._decoder.is_tiled(*latents.shape[3:]):
                return type(self.vae).decode(self._with_streams(), *args, **kwargs)
        frames = self._get_clip_function()(latents)
        frames = (
            frames.flatten(0, 1) if self._family == SVD else frames.transpose(1, 2).contiguous()
        )
        wants_dict = self._named(args, kwargs).get("return_dict", True)
        return DecoderOutput(sample=frames) if wants_dict else (frames,)

    def _with_streams(self) -> Any:
        """A view of the VAE for diffusers' own tiling, whose cleared cache starts a new stream."""
        decode = self._get_function(
            "tiles", lambda: WanDecoder(self.vae, self._family, True, bare=True)
        )
        decode.dispatcher.resident_shapes = TILED_SHAPES

        def decoder(latents: Tensor, feat_cache: list[Any], **_: object) -> Tensor:
            feat_cache[0] = stream = feat_cache[0] or decode.stream()
            return stream.push(latents.transpose(1, 2)).transpose(1, 2)

        view = copy.copy(self.vae)
        vars(view)["decoder"] = decoder
        return view
