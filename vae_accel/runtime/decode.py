"""`make_batched_decode_fn`, and the function that it returns."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor, nn

from vae_accel.backends.protocol import Timing
from vae_accel.errors import BackendError, InputError
from vae_accel.models.clips import CausalDecoder, ClipDecoder
from vae_accel.runtime.chunks import Feed, decode_frames, decode_whole_clips, run_in_chunks
from vae_accel.runtime.dispatcher import Dispatcher
from vae_accel.runtime.eager_call import decode_eagerly, push_eagerly
from vae_accel.runtime.fallback_policy import call_with_memory_retry
from vae_accel.runtime.inputs import (
    as_decoder,
    calibration_latents,
    check_latents,
    detached,
    example_shape,
    is_transformed,
)
from vae_accel.runtime.output import Output
from vae_accel.runtime.plan import Plan
from vae_accel.runtime.recurrence import START, Continuation, Position
from vae_accel.runtime.repeat import Repeat
from vae_accel.runtime.report import Report
from vae_accel.runtime.stream import Stream
from vae_accel.settings import (
    DEFAULT_MIN_PSNR,
    PathLike,
    Settings,
    check_size,
    choice,
)
from vae_accel.shapes import Shape
from vae_accel.timing import synchronize
from vae_accel.torch_state import is_recorded, plain_mode


class EagerFallback(Exception):
    """Tells a method patch to call the method that it replaced."""


def make_batched_decode_fn(
    decoder: nn.Module,
    batch_size: int = 8,
    use_tensorrt: bool | None = None,
    *,
    backend: str | None = None,
    precision: str | None = None,
    example: Tensor | Sequence[int] | None = None,
    output: Literal["float", "uint8"] = "float",
    guard: bool = True,
    cache_dir: PathLike | None = None,
    min_psnr: float = DEFAULT_MIN_PSNR,
    output_size: tuple[int, int] | None = None,
) -> "DecodeFunction":
    """Return a fast, verified function from `[B,T,C,h,w]` latents to `[B,T,C,H,W]` frames.

    Args:
        decoder: Any module from `[N,C,h,w]` to `[N,C,H,W]`, a diffusers VAE, or a TAEHV.
        batch_size: The most frames in flight at once.
        use_tensorrt: True tries TensorRT first, False leaves it out, and None lets it compete.
        backend: `triton`, `tensorrt`, `onnxruntime`, `compile` or `eager`: that one, or an error.
        precision: `fp32`, `fp16`, `bf16`, `fp8` or `int8`. By default fp16 on a GPU, else fp32.
        example: Latents, or their shape, to build for at once. fp8 and int8 calibrate on them.
        output: `"uint8"` gives `[B,T,H,W,C]` bytes, scaled from the decoder's range.
        guard: False never synchronises, and so uses bf16 and does not follow the decoder.
        cache_dir: Where builds are kept.
        min_psnr: The floor for fp8 and int8, in dB against the original in fp32.
        output_size: A height and width to resize the frames to, bilinearly.
    """
    decoder = as_decoder(decoder)
    settings = Settings.resolve(
        batch_size,
        use_tensorrt,
        backend=backend,
        precision=precision,
        min_psnr=min_psnr,
        guard=guard,
        cache_dir=cache_dir,
    )
    as_bytes = choice("output", output, ("float", "uint8")) == "uint8"
    check_size("output_size", output_size)
    form = Output(torch.uint8 if as_bytes else torch.float32, output_size)
    if isinstance(decoder, ClipDecoder):
        form = Output(form.dtype, output_size or decoder.output_size, decoder.frame_range)
    return DecodeFunction(decoder, settings, form, example)


class DecodeFunction:
    """Call it on latents. Calls from several threads are serialized."""

    def __init__(
        self,
        decoder: nn.Module,
        settings: Settings,
        output: Output,
        example: Tensor | Sequence[int] | None,
    ) -> None:
        self._decoder, self._output = decoder, output
        self.frames_are_independent = not isinstance(decoder, ClipDecoder)
        shape = example_shape(decoder, example)
        self._channels = None if shape is None else shape[0]
        calibration = calibration_latents(example) if settings.quantizes else None
        self.dispatcher = Dispatcher(decoder, settings, output, calibration)
        if shape is not None and all(shape):
            self._prepare(shape, example)

    @property
    def report(self) -> Report:
        return self.dispatcher.report

    def _prepare(self, shape: Shape, example: Tensor | Sequence[int] | None) -> None:
        latents = example if isinstance(example, Tensor) else None
        given = example.shape if isinstance(example, Tensor) else example or ()
        length = given[-4] if len(given) > 3 else 0
        if self._takes_whole_clips(length, shape):
            if not length:
                return
            shape = (length, *shape)
        if not self.dispatcher.is_bypassed(shape[-2:]):
            self.dispatcher.get_plan(shape, latents, is_example=True)

    def __call__(self, latents: Tensor) -> Tensor:
        """New contiguous frames on the decoder's device, in its compute dtype, without autograd."""
        if is_recorded(latents) or is_transformed():
            return self._decode_checked(partial(self._decode_eager, batch_size=None), latents)
        dispatcher = self.dispatcher
        with dispatcher.lock:  # once, or finished frames would wait for another thread's call
            frames = dispatcher.repeat(latents) if dispatcher.repeat else None
            if frames is not None:
                return frames
            frames = self._decode_checked(lambda z: self._decode_clips(detached(z)), latents)
            plan = dispatcher.plans.get(latents.shape[2:]) if self.frames_are_independent else None
            if isinstance(plan, Plan) and plan.report is dispatcher.report:
                dispatcher.repeat = Repeat.of(plan, detached(latents), self._output)
            return frames

    def can_split_clips(self, latents: Tensor) -> bool:
        """Whether parts of these `[B,T,C,h,w]` clips may be decoded in separate calls."""
        check_latents(latents, "BTChw", self._channels)
        if not (self.frames_are_independent and latents.numel()):
            return self.frames_are_independent
        with self.dispatcher.lock:
            return self.dispatcher.get_behavior(detached(latents[0])).is_independent

    def stream(self) -> Stream:
        """An independent stream, which takes a clip in pieces."""
        self._check_can_stream()
        return Stream(self._advance)

    def profile(self) -> list[Timing]:
        """Time each kernel of the shape decoded last. Needs the `triton` back end on a GPU."""
        with self.dispatcher.lock:
            plan = next(reversed(self.dispatcher.plans.values()), None)
            if (
                not isinstance(plan, Plan)
                or plan.build.runner.profile is None
                or plan.workload.device.type != "cuda"
            ):
                raise BackendError("a profile needs a build of the triton back end on a GPU")
            with plain_mode(plan.workload.device):
                return plan.build.runner.profile()

    def close(self) -> None:
        """Free every build's memory. A later call loads its build again."""
        with self.dispatcher.lock:
            self.dispatcher.drop_plans()
            torch.cuda.empty_cache()

    def _decode_checked(self, decode: Callable[[Tensor], Tensor], latents: Tensor) -> Tensor:
        check_latents(latents, "BTChw", self._channels)
        if self.frames_are_independent and not latents.numel():
            return decode_frames(lambda frames: decode(frames[None])[0], latents)
        return decode_whole_clips(decode, latents)

    def _check_can_stream(self) -> None:
        if isinstance(decoder := self._decoder, ClipDecoder) and (
            reason := decoder.why_no_stream or decoder.get_bypass_reason(None)
        ):
            raise InputError(f"the decoder cannot stream exactly: {reason}")

    def _advance(self, latents: Tensor, start: Position) -> tuple[Tensor, Position]:
        if not isinstance(self._decoder, CausalDecoder):
            frames = self(latents)
            if not is_recorded(latents):
                plan = self.dispatcher.plans.get(latents.shape[2:])
                if plan is not None and plan.behavior.mixes_frames:
                    reason = plan.behavior.rejection_reason
                    raise InputError(f"the decoder cannot stream exactly: {reason}")
            return frames, start
        if torch.compiler.is_dynamo_compiling():  # the state belongs to a build
            return torch.compiler.disable(self._advance)(latents, start)  # type: ignore[no-any-return]
        check_latents(latents, "BTChw", self._channels)
        self._check_can_stream()
        if is_recorded(latents) or is_transformed():
            raise InputError("a push cannot be captured, since a replay would not move the stream")
        clips, length, *shape = latents.shape
        if start.index and (clips, *shape) != start.shape:
            raise InputError(
                f"expected B,C,h,w to stay {list(start.shape)} until the stream is reset,"
                f" got latents of {list(latents.shape)}"
            )
        feed = Continuation(self._decoder, start if clips * length else START)

        def decode(latents: Tensor) -> Tensor:
            decode_fp32 = partial(push_eagerly, feed, latents, Output(torch.float32))
            frames = self.dispatcher.decode_compiled(latents, tuple(shape), feed, decode_fp32)
            return frames if isinstance(frames, Tensor) else self._push_eager(latents, feed)

        with self.dispatcher.lock:
            frames = decode_whole_clips(decode, detached(latents))
        return frames, feed.end if clips * length else start

    def _takes_whole_clips(self, length: int, shape: Shape) -> bool:
        """A lone latent needs no state, which would cost an image more than decoding it."""
        if isinstance(self._decoder, CausalDecoder):
            return (
                length == 1
                and shape not in self.dispatcher.plans
                and not self._decoder.starts_blank
            )
        return isinstance(self._decoder, ClipDecoder)

    def _decode_clips(self, clips: Tensor) -> Tensor:
        shape, decoder = tuple(clips.shape[2:]), self._decoder
        decode_eager = partial(self._decode_eager, clips)
        if self.dispatcher.is_bypassed(shape[1:]):
            return decode_eager(None)
        latents, feed = clips, cast(Feed, run_in_chunks)
        if self.frames_are_independent:
            latents = clips.flatten(0, 1)
        elif self._takes_whole_clips(clips.shape[1], shape):
            shape = (clips.shape[1], *shape)
        else:
            feed = Continuation(cast(CausalDecoder, decoder))
        decode_fp32 = partial(decode_eagerly, decoder, clips, Output(torch.float32), 1)
        result = self.dispatcher.decode_compiled(latents, shape, feed, decode_fp32)
        if not isinstance(result, Tensor):
            return decode_eager(result)
        return result.unflatten(0, clips.shape[:2]) if self.frames_are_independent else result

    def _decode_eager(self, clips: Tensor, batch_size: int | None) -> Tensor:
        if self.dispatcher.is_patch:
            raise EagerFallback
        decode = partial(decode_eagerly, self._decoder, clips, self._output, batch_size)
        return decode() if is_recorded(clips) else call_with_memory_retry(decode)

    def _push_eager(self, latents: Tensor, feed: Continuation) -> Tensor:
        if self.dispatcher.is_patch:
            raise EagerFallback
        frames = call_with_memory_retry(partial(push_eagerly, feed, latents, self._output))
        # It may read a build's buffer, which the next call is free to overwrite.
        synchronize(frames.device)
        return frames
