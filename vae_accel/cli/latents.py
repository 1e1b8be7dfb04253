"""Reading a file of latents into the layout and the latent space that a model decodes."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from vae_accel.cli import comfyui
from vae_accel.errors import InputError, summarize
from vae_accel.models.checkpoint import check_stored, read_tensors
from vae_accel.models.clips import ClipDecoder
from vae_accel.models.latent_space import LatentTransform, get_denormalization
from vae_accel.runtime.inputs import as_decoder, check_latents, example_shape
from vae_accel.settings import choice

logger = logging.getLogger(__name__)

SUFFIXES = (".safetensors", ".pt", ".pth", ".npy", comfyui.SUFFIX)
# By their number of axes: ours, and then that of diffusers' video pipelines.
_LAYOUTS = {5: ["BTCHW", "BCTHW"], 4: ["TCHW", "CTHW"], 3: ["CHW"]}
_DEFAULT_KEYS = ("latents", "latent")


class LatentSpaceError(InputError):
    """Neither a flag nor the file specifies the latent space."""


@dataclass(frozen=True)
class LatentFormat:
    """The flags `--key`, `--layout`, `--scale` and `--latent-space`."""

    key: str | None = None
    layout: str | None = None
    scale: float | None = None
    space: str | None = None

    def __post_init__(self) -> None:
        axes = "".join(sorted((self.layout or "CHW").upper()))
        if not re.fullmatch("B?CHT?W", axes):
            raise InputError(
                "--layout must have C, H and W, and may have B and T, as in BCTHW;"
                f" got {self.layout!r}"
            )
        if self.scale is not None and not (math.isfinite(self.scale) and self.scale):
            raise InputError(f"--scale must be finite and not 0, got {self.scale}")
        object.__setattr__(self, "space", choice("--latent-space", self.space, ("pipeline", "vae")))

    def read(self, path: Path, model: nn.Module) -> Tensor:
        return LatentReader(self, model).read(path)


class LatentReader:
    """Reads files for one model. Threads may share it, and it does not access the GPU."""

    def __init__(self, flags: LatentFormat, model: nn.Module) -> None:
        decoder = as_decoder(model)
        self._flags, self._model = flags, model
        self._channel_count = (example_shape(decoder, None) or [None])[0]
        self._is_video = isinstance(decoder, ClipDecoder)
        self._denormalization = get_denormalization(model)
        self._warn_once = cache(logger.warning)

    def read(self, path: Path) -> Tensor:
        """Return the file's latents as the model takes them: `[B,T,C,h,w]`, in fp32."""
        tensor = self._select_tensor(_load_file(path), path)
        check_stored(tensor, path)
        if not tensor.is_floating_point():
            raise InputError(f"expected floating-point latents in {path}, got {tensor.dtype}")
        is_comfyui_file = comfyui.is_comfyui_file(path, _read_header_keys(path))
        try:
            layout = self._select_layout(list(tensor.shape), is_comfyui_file)
            latents = _convert_layout(tensor.detach(), layout).float()
            check_latents(latents, "BTChw", self._channel_count)
        except InputError as error:
            raise InputError(f"in {path}, {error}") from error
        latents = LatentTransform((self._flags.scale or 1.0,)).apply(latents)
        return self.get_transform(path).apply(latents)

    def get_transform(self, path: Path) -> LatentTransform:
        """Return what is applied to the file after `--scale`. Only its header is read."""
        space = self._flags.space
        if space is None and self._flags.scale is not None:
            return LatentTransform()
        requested = self._denormalization if space == "pipeline" else LatentTransform()
        if comfyui.is_comfyui_file(path, keys := _read_header_keys(path)):
            transform = comfyui.get_transform(keys, self._model, self._denormalization)
            self._check_comfyui_file(keys, space is not None and transform != requested)
            return transform
        if space is None and not self._denormalization.is_identity:
            raise LatentSpaceError(
                "the model normalizes its latents: pass --latent-space pipeline if they are a"
                " diffusion pipeline's output, or --latent-space vae if they are what vae.decode"
                f" takes; {path} does not specify which"
            )
        return requested

    def check_latent_spaces(self, paths: Iterable[Path]) -> None:
        """Raise if a file needs a flag for its space. An unreadable file fails when it is read."""
        if self._flags.scale is None:
            for path in paths:
                try:
                    self.get_transform(path)
                except LatentSpaceError:
                    raise
                except InputError:
                    continue

    def _check_comfyui_file(self, keys: list[str], contradicts_flag: bool) -> None:
        if contradicts_flag:
            self._warn_once("ComfyUI files specify their latent space; --latent-space is ignored.")
        is_unscaled = comfyui.VERSION_KEY in keys and self._flags.scale is None
        if is_unscaled and comfyui.is_preview_decoder(self._model):
            message = (
                "a tiny decoder takes normalized latents, and ComfyUI saves those of most models"
                " unnormalized: pass the full VAE's scaling factor as --scale, or use that VAE"
            )
            if self._flags.key is None:
                raise LatentSpaceError(message)
            self._warn_once(f"The tensor that --key names is decoded as it is, but {message}.")

    def _select_tensor(self, saved: object, path: Path) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        if not isinstance(saved, Mapping):
            raise InputError(f"expected a tensor or a dict in {path}, got {type(saved).__name__}")
        tensors = {str(key): value for key, value in saved.items() if isinstance(value, Tensor)}
        if self._flags.key is None:
            keys = [key for key in _DEFAULT_KEYS if key in tensors]
            keys = keys or ([comfyui.TENSOR_KEY] if comfyui.TENSOR_KEY in tensors else [*tensors])
        else:
            keys = [key for key in tensors if key == self._flags.key]
        if len(keys) != 1:
            raise InputError(f"expected --key to name a tensor of {path}, which has {[*tensors]}")
        return tensors[keys[0]]

    def _select_layout(self, shape: list[int], is_comfyui_file: bool) -> str:
        if self._flags.layout is not None:
            layout = self._flags.layout.upper()
            if len(layout) != len(shape):
                raise InputError(f"expected latents of {layout}, got {shape}")
            return layout
        layouts = [*_list_matching_layouts(shape, self._channel_count, self._is_video)]
        if is_comfyui_file:
            comfyui_layouts = comfyui.list_layouts(self._model, self._is_video)
            layouts = [layout for layout in layouts if layout in comfyui_layouts] or layouts
        if not layouts:
            expected = "[B,T,C,h,w], [T,C,h,w] or [C,h,w]"
            if self._channel_count:
                expected += f" with {self._channel_count} channels"
            remedy = "--layout names other axes"
            if len(shape) == 3:
                remedy += ", and a pipeline's packed [B,tokens,C] latents must be unpacked first"
            raise InputError(f"expected {expected}, got {shape}; {remedy}")
        if len(layouts) > 1:
            raise InputError(f"{shape} could be {' or '.join(layouts)}; say which with --layout")
        return layouts[0]


def _list_matching_layouts(
    shape: list[int], channel_count: int | None, is_video: bool
) -> Iterator[str]:
    for layout in _LAYOUTS.get(len(shape), [])[: None if channel_count else 1]:
        if channel_count in (None, shape[layout.index("C")]):
            yield layout
            if is_video and layout == "TCHW" and shape[0] > 1:
                yield "BCHW"  # images, which a video decoder must not run together


def _convert_layout(tensor: Tensor, layout: str) -> Tensor:
    output_axes = (axis if axis in layout else "1" for axis in "BTCHW")
    return rearrange(tensor, f"{' '.join(layout)} -> {' '.join(output_axes)}")


def _load_file(path: Path) -> object:
    match path.suffix.lower():
        case ".npy":
            with _translate_read_errors(path, "an array"):
                mapped = np.load(path, mmap_mode="r")  # checks the header against the file's size
                return torch.from_numpy(mapped.astype(mapped.dtype.newbyteorder("="), subok=False))
        case ".npz":
            raise InputError(f"cannot read {path}: expected one of {', '.join(SUFFIXES)}")
        case comfyui.SUFFIX:
            with _translate_read_errors(path, "safetensors"):
                return load_file(path)
    return read_tensors(path)


def _read_header_keys(path: Path) -> list[str]:
    """Return the tensor names of a safetensors file, and none for another format."""
    if path.suffix.lower() not in (".safetensors", comfyui.SUFFIX):
        return []
    with _translate_read_errors(path, "safetensors"), safe_open(path, "pt") as file:
        return list(file.keys())


@contextmanager
def _translate_read_errors(path: Path, file_format: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"cannot read {path} as {file_format}: {summarize(error)}") from error
