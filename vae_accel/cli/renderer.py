"""From a file's latents to its frames on disk, a piece at a time."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from vae_accel.cache import make_key
from vae_accel.cli.latents import LatentFormat, LatentReader
from vae_accel.cli.writers import write_mp4, write_png, write_pngs
from vae_accel.errors import InputError
from vae_accel.files import checksum
from vae_accel.models.clips import CausalDecoder, ClipDecoder
from vae_accel.models.identity import hash_model
from vae_accel.models.step import placement
from vae_accel.runtime.decode import DecodeFunction, make_batched_decode_fn
from vae_accel.runtime.delivery import Delivery
from vae_accel.runtime.dispatcher import MAX_RESIDENT_SHAPES
from vae_accel.runtime.inputs import as_decoder
from vae_accel.settings import Settings

FORMATS = ("mp4", "png", "pt")
# A GPU idles between calls, so one call takes as many batches as give this many bytes of frames.
PIECE_BYTES = 64 << 20


@dataclass(frozen=True)
class Recipe:
    latents: LatentFormat
    fps: float
    batch_size: int
    backend: str | None
    precision: str | None
    cache_dir: Path | None


class Renderer:
    """Once it is built, several threads may write through it."""

    decode: DecodeFunction

    def __init__(self, model: nn.Module, kind: str, recipe: Recipe) -> None:
        self.kind, self._model, self._recipe = kind, model, recipe
        self._decoder, self.reader = as_decoder(model), LatentReader(recipe.latents, model)
        self.uses_gpu = placement(model)[0].type == "cuda"
        # More files at once could evict each other's builds at every piece.
        self._decoding = threading.Semaphore(MAX_RESIDENT_SHAPES)
        self._frame_bytes: dict[torch.Size, int] = {}

    def hash_settings(self) -> str:
        """Hash all that determines an output except its input. This is a released format."""
        recipe = self._recipe
        settings = Settings.resolve(backend=recipe.backend, precision=recipe.precision)
        backend_settings = (settings.backend, settings.precision, settings.tensorrt_precision)
        fps = recipe.fps if self.kind == "mp4" else None
        key, layout, scale = recipe.latents.key, recipe.latents.layout, recipe.latents.scale or 1.0
        latent_flags = f"LatentFormat(key={key!r}, layout={layout!r}, scale={scale!r})"
        return make_key(hash_model(self._model), self.kind, latent_flags, fps, backend_settings)

    def hash_input(self, source: Path, settings_hash: str) -> str:
        """Return a completion record's `origin`. An identity transform is not part of it."""
        transform = self.reader.get_transform(source)
        transform_values = () if transform.is_identity else (transform.scale, transform.shift)
        return make_key(settings_hash, checksum(source), *transform_values)

    def read(self, source: Path) -> Tensor:
        latents = self.reader.read(source)
        if self.kind != "pt" and not latents.isfinite().all():  # which bytes would hide
            raise InputError(f"expected finite latents in {source}, got NaNs or infinities")
        if self.kind == "mp4" and not latents.numel():
            raise InputError(f"expected frames for a video in {source}, got {list(latents.shape)}")
        return latents

    def build(self, example: Tensor) -> None:
        self.decode = make_batched_decode_fn(
            self._decoder,
            self._recipe.batch_size,
            backend=self._recipe.backend,
            precision=self._recipe.precision,
            example=example,
            output="float" if self.kind == "pt" else "uint8",
            cache_dir=self._recipe.cache_dir,
        )

    def is_directory(self, latents: Tensor) -> bool:
        return self.kind == "png" or (self.kind == "mp4" and len(latents) > 1)

    def write(self, latents: Tensor, path: Path, advance: Callable[[int], object]) -> int:
        """Returns the number of frames. `advance` hears of each piece's number of latents."""
        with ExitStack() as stack:
            clips: list[Iterator[Tensor]] = [
                stack.enter_context(closing(self._pieces(clip, advance))) for clip in latents
            ]
            if self.kind != "pt":
                return self._encode(clips, path, self.is_directory(latents))
            if latents.numel():
                frames = self._gathered(clips, latents.shape[1])
            else:
                frames = self.decode(latents).cpu()
        torch.save(frames, path)
        return frames.shape[:2].numel()

    def write_image(self, latents: Tensor, path: Path, advance: Callable[[int], object]) -> int:
        """Write the frame of one latent as a PNG file, with the interface of `write`."""
        frames = self.decode(latents)[0]
        if len(frames) != 1:
            raise InputError(f"expected 1 frame for a .png file, got {len(frames)}")
        write_png(frames[0], path)
        advance(1)
        return 1

    def _gathered(self, clips: list[Iterator[Tensor]], length: int) -> Tensor:
        """Each piece goes straight to its place, and leaves its pinned memory to the next."""
        first = next(clips[0])
        if isinstance(decoder := self._decoder, CausalDecoder) and self._is_streamed(length):
            length = sum(decoder.kept(index, None) for index in range(length))
        elif isinstance(decoder, ClipDecoder):
            length = len(first)
        pieces = chain([first], *clips)
        if len(first) == len(clips) * length:  # a copy would take as long as decoding did
            (whole,) = pieces
            return whole[None]
        frames, done = first.new_empty(len(clips), length, *first.shape[1:]), 0
        for piece in pieces:
            frames.flatten(0, 1)[done : done + len(piece)] = piece
            done += len(piece)
        return frames

    def _encode(self, clips: list[Iterator[Tensor]], path: Path, is_directory: bool) -> int:
        if not is_directory:
            return write_mp4(clips[0], path, self._recipe.fps)
        path.mkdir()
        return sum(
            write_mp4(clip, path / f"{i:04}.mp4", self._recipe.fps)
            if self.kind == "mp4"
            else write_pngs(clip, path, f"{i:04}_" if len(clips) > 1 else "")
            for i, clip in enumerate(clips)
        )

    def _pieces(self, clip: Tensor, advance: Callable[[int], object]) -> Generator[Tensor]:
        """A piece's frames are handed on while the next piece is decoded."""
        waiting = deque[tuple[Delivery, int]]()

        def hand_on(kept: int) -> Iterator[Tensor]:
            while len(waiting) > kept:
                delivery, count = waiting.popleft()
                yield delivery.result()
                advance(count)

        with self._decoding:  # and no longer, or the GPU would idle while the last are written
            pieces = clip[None].split(self._piece_length(clip), 1)
            run = self.decode.stream().push if len(pieces) > 1 else self.decode
            for piece in pieces:
                yield from hand_on(1)
                waiting.append((Delivery(run(piece)[0]), piece.shape[1]))
        yield from hand_on(0)

    def _is_streamed(self, length: int) -> bool:
        """Some decoders trim or pad a whole clip by its length, which a stream does not know."""
        decoder = self._decoder
        return (
            isinstance(decoder, CausalDecoder)
            and length > 1
            and not decoder.count_padding_frames(length)
            and all(decoder.kept(i, length) == decoder.kept(i, None) for i in range(length))
        )

    def _piece_length(self, clip: Tensor) -> int:
        if isinstance(self._decoder, ClipDecoder):
            return 1 if self._is_streamed(len(clip)) else max(1, len(clip))
        batch, shape = self._recipe.batch_size, clip.shape[1:]
        if len(clip) > batch and not self.decode.can_split_clips(clip[None]):
            return len(clip)
        if len(clip) <= batch or not self.uses_gpu:
            return batch
        if shape not in self._frame_bytes:
            none = self.decode(clip[None, :0])
            self._frame_bytes[shape] = none.shape[2:].numel() * none.itemsize
        return batch * max(1, PIECE_BYTES // (batch * self._frame_bytes[shape]))
