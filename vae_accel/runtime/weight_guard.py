"""A checksum of every byte of the decoder's tensors. Version counters miss writes to `.data`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched
from operator import attrgetter

import torch
import xxhash
from torch import Tensor, nn

from vae_accel.runtime.guard import DecoderChanged, Guard, runs_kernels
from vae_accel.timing import synchronize
from vae_accel.torch_state import on_device

# These bound the temporary memory of casting tensors, and of the checksum without Triton.
_TENSORS_PER_CAST, _BYTES_PER_GROUP = 16, 1 << 24
_WORDS_PER_ROW = 4096

_get_shape = attrgetter("shape")


class WeightGuard:
    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors, self._has_changed = tensors, False
        self._value_hash = self._hash_values()
        self._bind_storage()

    def launch_checksums(self, guard: Guard) -> None:
        """Raise `DecoderChanged`, now or through `guard`."""
        # SDXL casts its VAE up and back around each decode, which moves tensors but keeps values.
        if self._has_changed or [*map(Tensor.data_ptr, self._tensors)] != self._addresses:
            self._rebind_storage()
        for compare in self._comparisons:
            compare(guard)

    def check_layouts(self) -> None:
        if self._read_layouts() != self._layouts:
            self._rebind_storage()

    def _rebind_storage(self) -> None:
        self._has_changed = self._has_changed or self._hash_values() != self._value_hash
        if self._has_changed:
            raise DecoderChanged
        self._bind_storage()

    def _read_layouts(self) -> list[object]:
        return [*map(Tensor.stride, self._tensors), *map(_get_shape, self._tensors)]

    def _bind_storage(self) -> None:
        self._addresses = [*map(Tensor.data_ptr, self._tensors)]
        self._layouts = self._read_layouts()
        self._comparisons = [_make_comparison(spans) for spans in _group_byte_spans(self._tensors)]

    def _hash_values(self) -> list[object]:
        """The same after a lossless cast of the whole decoder, or a change of memory format."""
        dtypes = [
            tensor.dtype
            for tensor in self._tensors
            if isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        ]
        return [
            [(tensor.shape, tensor.device) for tensor in self._tensors],
            [dtype == dtypes[0] for dtype in dtypes],
            hash_tensor_values(self._tensors),
        ]


def hash_tensor_values(tensors: Sequence[Tensor]) -> list[list[int]]:
    checksums = [
        compute_checksums(spans)
        for group in batched(tensors, _TENSORS_PER_CAST)
        for spans in _group_byte_spans([*map(_to_canonical_form, group)])
    ]
    return [checksum.tolist() for checksum in checksums]


def compute_checksums(spans: Sequence[Tensor]) -> Tensor:
    """Of 1-D `uint8` tensors on one device."""
    device = spans[0].device
    if device.type == "cpu":
        return torch.tensor(
            [xxhash.xxh3_64_intdigest(s.numpy().data) >> 1 for s in spans], device=device
        )
    if not runs_kernels(device):
        return compute_checksums_with_aten(spans)
    from vae_accel.kernels.weight_check import WeightChecksum

    with on_device(device):
        return WeightChecksum(spans).checksums


def compute_checksums_with_aten(spans: Sequence[Tensor]) -> Tensor:
    """A multilinear hash of each row of words, in few launches."""
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(1 << 62, (_WORDS_PER_ROW,), generator=generator, device="cpu") | 1
    keys, row_bytes = keys.to(spans[0].device), 4 * _WORDS_PER_ROW
    padding, checksums = spans[0].new_zeros(row_bytes), []
    for group in _split_into_groups(spans):
        words = torch.cat([*group, padding[: -sum(map(len, group)) % row_bytes]]).view(torch.int32)
        checksums.append((words.view(-1, _WORDS_PER_ROW) * keys).sum(1))
    return torch.cat(checksums)


def _split_into_groups(spans: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    group, byte_count = list[Tensor](), 0
    for chunk in (chunk for span in spans for chunk in span.split(_BYTES_PER_GROUP)):
        if byte_count + len(chunk) > _BYTES_PER_GROUP:
            yield group
            group, byte_count = [], 0
        group.append(chunk)
        byte_count += len(chunk)
    yield group


def _make_comparison(spans: list[Tensor]) -> Callable[[Guard], None]:
    if not runs_kernels(device := spans[0].device):
        return partial(_compare_checksums, spans, compute_checksums(spans))
    from vae_accel.kernels.weight_check import WeightChecksum

    with on_device(device):
        checksum = WeightChecksum(spans)
    synchronize(device)  # the next call may be on another stream

    def compare(guard: Guard) -> None:
        if guard.device == device:
            with on_device(device):
                checksum.compare(guard.changed, guard.fork_stream())
        else:
            _compare_checksums(spans, checksum.checksums, guard)

    return compare


def _compare_checksums(spans: list[Tensor], expected: Tensor, guard: Guard) -> None:
    guard.limit((compute_checksums(spans) != expected).any(), 0, DecoderChanged)


def _to_canonical_form(tensor: Tensor) -> Tensor:
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    return tensor.detach().to(torch.float32 if is_narrow else tensor.dtype).contiguous()


def _group_byte_spans(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """For each device, the bytes from each tensor's first element to its last."""
    spans = defaultdict(list)
    for tensor in tensors:
        if tensor.numel() and not tensor.is_meta:
            extents = zip(tensor.shape, tensor.stride(), strict=True)
            element_count = 1 + sum((size - 1) * stride for size, stride in extents)
            elements = tensor.detach().as_strided((element_count,), (1,))
            spans[tensor.device].append(elements.view(torch.uint8))
    return [*spans.values()]
