"""A checksum of every byte of many tensors, in one launch.

Each program hashes one chunk as the sum of its words, each times a key for its position. Keys are
odd, so a change to one word always changes the sum, and a change to several does unless they
cancel, with a probability of about 2^-32.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from vae_accel.kernels.launch import launch

CHUNK_BYTES, BLOCK_WORDS, WARP_COUNT = 1 << 17, 4096, 4
_ALIGNMENT = 16


class WeightChecksum:
    def __init__(self, spans: Sequence[Tensor]) -> None:
        """`spans` are 1-D `uint8` tensors on the current device."""
        self._spans = spans  # referenced, since the table has only their addresses
        chunks = [chunk for span in spans for chunk in _split_span(span.data_ptr(), len(span))]
        self._table = torch.tensor(chunks, device=spans[0].device)
        self.checksums = self._table.new_empty(len(chunks))
        self._grid = (len(chunks), 1, 1)
        self._launch_comparison: Callable[..., None] | None = None
        launch(_hash_chunks, self._grid, *self._get_arguments(None), num_warps=WARP_COUNT)

    def compare(self, error_flag: Tensor, stream: torch.cuda.Stream | None = None) -> None:
        """Set `error_flag` if a checksum has changed. By default on the current stream."""
        arguments = self._get_arguments(error_flag)
        if self._launch_comparison is not None:  # skips Triton's dispatch
            self._launch_comparison(*arguments, stream=stream and stream.cuda_stream)
            return
        with stream or nullcontext():
            compiled = launch(_hash_chunks, self._grid, *arguments, num_warps=WARP_COUNT)
        self._launch_comparison = compiled and compiled[self._grid]

    def _get_arguments(self, error_flag: Tensor | None) -> tuple[object, ...]:
        """Without an `error_flag`, the kernel stores the checksums."""
        return self._table, self.checksums, error_flag, BLOCK_WORDS


def _split_span(address: int, byte_count: int) -> Iterator[tuple[int, int]]:
    """Addresses and sizes: aligned chunks, and the bytes before and after them."""
    head_bytes = min(-address % _ALIGNMENT, byte_count)
    tail_bytes = (byte_count - head_bytes) % _ALIGNMENT
    end = address + byte_count - tail_bytes
    if head_bytes:
        yield address, head_bytes
    for start in range(address + head_bytes, end, CHUNK_BYTES):
        yield start, min(CHUNK_BYTES, end - start)
    if tail_bytes:
        yield end, tail_bytes


@triton.jit
def _make_keys(index: tl.tensor) -> tl.tensor:
    keys = (index + 1).to(tl.uint32) * 0x2C1B3C6D
    keys = (keys ^ (keys >> 15)) * 0x297A2D39
    return (keys ^ (keys >> 15)) | 1


@triton.jit(do_not_specialize_on_alignment=["error_flag"])
def _hash_chunks(
    table: tl.tensor, checksums: tl.tensor, error_flag: tl.tensor, block_words: tl.constexpr
) -> None:
    chunk = tl.program_id(0)
    address, byte_count = tl.load(table + 2 * chunk), tl.load(table + 2 * chunk + 1).to(tl.int32)
    if byte_count < 16:
        byte_index = tl.arange(0, 16)
        values = tl.load(
            address.to(tl.pointer_type(tl.uint8)) + byte_index, byte_index < byte_count, 0
        )
        total = tl.sum(values.to(tl.uint64) * _make_keys(byte_index).to(tl.uint64))
    else:
        source = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16)
        word_count, index = byte_count // 16 * 4, tl.arange(0, block_words)
        keys = _make_keys(index)
        sums = tl.zeros((block_words,), tl.uint64)
        for start in range(0, word_count, block_words):
            offsets = start + index
            words = tl.load(
                source + offsets, offsets < word_count, 0, eviction_policy="evict_first"
            )
            sums += words.to(tl.uint64) * keys.to(tl.uint64)
            keys = keys * 0x19660D + 0x3C6EF35E  # odd times odd plus even
        total = tl.sum(sums)
    checksum = total.to(tl.int64, bitcast=True)
    if error_flag is None:
        tl.store(checksums + chunk, checksum)
    elif checksum != tl.load(checksums + chunk):
        tl.store(error_flag, 1)
