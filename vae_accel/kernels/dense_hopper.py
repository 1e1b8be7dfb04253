"""The dense 3x3 on Hopper, where the taps of one column share a window in shared memory.

A tile is 64 channels of a patch 16 pixels wide. One partition fetches. Two others take tiles in
turn, so that one multiplies while the other finishes.
"""

import math
from dataclasses import dataclass

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from vae_accel.kernels.base import Gpu
from vae_accel.kernels.compat import span, tma_load, tma_store
from vae_accel.kernels.launch import launch
from vae_accel.kernels.moments import COLUMNS, ROWS, TILE_COLUMNS, TILE_ROWS, tile_count
from vae_accel.kernels.packing import packed
from vae_accel.kernels.tiles import activate

CHANNELS = 64
_BLOCK = gl.constexpr(CHANNELS)
_RING_BYTES = 192 * 1024
# A stage is lines of 16 pixels: the window, and at its end the weights of three taps.
_LINES = gl.constexpr(32)


@dataclass(frozen=True)
class Patches:
    """A tile's rows, the bytes of each pixel that one step multiplies, and the pixels in a pack."""

    rows: int
    depth: int
    pack: int = 1


@dataclass(frozen=True)
class _Sizes:
    """What a kernel is compiled for. Channels are those of a whole pack."""

    rows: int
    depth: int
    inputs: int
    channels: int
    step: int
    past: int
    pack: int


def patch_configs(gpu: Gpu, out: Tensor, x: Tensor, moments: bool) -> list[Patches]:
    (frames, channels, height, width), pixel_bytes = out.shape, x.shape[1] * x.element_size()
    if gpu.capability != 90 or channels % 8:
        return []

    def heights(pack: int) -> list[int]:
        """Shorter tiles only where the tallest would leave multiprocessors idle."""
        tallest = frames * height * width // (16 * TILE_COLUMNS * pack)
        waves = tallest * triton.cdiv(pack * channels, CHANNELS) / gpu.multiprocessors
        return [16] * (waves > 0.4) + [8] * (waves < 4) + [4] * (waves < 0.4 and not moments)

    depths = [128] * (pixel_bytes > 64) + [64] * (0 < pixel_bytes % 128 <= 64)
    configs = [Patches(rows, depth) for rows in heights(1) for depth in depths]
    pack = max(CHANNELS // math.gcd(channels, CHANNELS), 128 // math.gcd(pixel_bytes, 128))
    if channels % CHANNELS and width == x.shape[3] and width % pack == 0 and not moments:
        return [Patches(rows, 128, pack) for rows in heights(pack)] + configs
    return configs


def convolve(
    config: Patches,
    gpu: Gpu,
    operands: tuple[Tensor, Tensor | None, Tensor],
    vectors: tuple[Tensor | None, Tensor | None],
    residual: Tensor | None,
    out: Tensor,
    moments: Tensor | None,
    activation: str | None,
) -> None:
    """`operands` are the frames, those before them and the weight, `vectors` a scale and a bias."""
    x, history, weight = operands
    x, out = packed(x, config.pack), packed(out, config.pack)
    history, residual = (t if t is None else packed(t, config.pack) for t in (history, residual))
    (frames, inputs, height, width), channels = x.shape, out.shape[1]
    step, depth = out.shape[2] // height, config.depth // x.element_size()
    past = 0 if history is None else len(history)

    def tiled(tensor: Tensor, *block: int) -> TensorDescriptor:
        size = tensor.element_size()
        layout = gl.NVMMASharedLayout(block[-1] * size, 8 * size, rank=len(block))
        return TensorDescriptor.from_tensor(tensor, [*block], layout)

    def windows(source: Tensor | None) -> list[TensorDescriptor | None]:
        return [
            None if source is None else tiled(source.permute(0, 2, 3, 1), 1, n, TILE_COLUMNS, depth)
            for n in (config.rows, 2)
        ]

    def sub_pixels(result: Tensor) -> TensorDescriptor:
        """From any pixel on, every `step`th row and column."""
        pitch = step * width * channels
        layout = gl.NVMMASharedLayout(128, 16, rank=4)
        return TensorDescriptor(
            result,
            [result.numel() // channels, height, width, channels],
            [channels, step * pitch, step * channels, 1],
            [1, min(config.rows, TILE_ROWS), TILE_COLUMNS, CHANNELS],
            layout,
        )

    down, across = triton.cdiv(height, config.rows), triton.cdiv(width, TILE_COLUMNS)
    blocks, programs = triton.cdiv(channels, CHANNELS), gpu.multiprocessors
    tiles = frames * down * across * step * step * blocks
    # A pack's blocks differ in cost, so each program must take its share of every one.
    while config.pack > 1 and math.gcd(programs, blocks) > 1:
        programs -= 1
    launch(
        _dense_hopper,
        (min(tiles, programs),),
        *(*windows(x), *windows(history), tiled(weight, CHANNELS, depth), sub_pixels(out)),
        *(None if residual is None else sub_pixels(residual), *vectors, moments),
        *(height, width, tiles, tile_count(height, width) * step * step),
        sizes=_Sizes(config.rows, depth, inputs, channels, step, past, config.pack),
        activation=activation,
        stages=_RING_BYTES // (_LINES.value * TILE_COLUMNS * config.depth),
        launch_pdl=True,
        num_warps=4,
    )


@gluon.jit
def _locate(tile: gl.tensor, geometry: gl.tuple, sizes: gl.constexpr) -> gl.tuple:
    """Its frame, top, left, sub-pixel and first channel. Neighbours share their input."""
    height, width, _, _ = geometry
    blocks: gl.constexpr = (sizes.channels + _BLOCK - 1) // _BLOCK
    phases: gl.constexpr = sizes.step * sizes.step
    patch = tile // (blocks * phases)
    across, down = gl.cdiv(width, COLUMNS), gl.cdiv(height, sizes.rows)
    top, left = patch // across % down * sizes.rows, patch % across * COLUMNS
    return patch // (across * down), top, left, tile // blocks % phases, tile % blocks * _BLOCK


@gluon.jit
def _band(tile: gl.tensor, sizes: gl.constexpr) -> gl.tuple:
    """Of the inputs of three packs in a row, the span on which a tile's weights are not zero."""
    inputs: gl.constexpr = sizes.inputs // sizes.pack
    outputs: gl.constexpr = sizes.channels // sizes.pack
    first = tile % (sizes.channels // _BLOCK) * _BLOCK
    leftmost, rightmost = first // outputs, (first + _BLOCK - 1) // outputs
    return (sizes.pack + leftmost - 1) * inputs, (sizes.pack + rightmost + 2) * inputs


@gluon.jit
def _steps(tile: gl.tensor, sizes: gl.constexpr) -> gl.tensor:
    """How many stages are fetched for a tile."""
    depth: gl.constexpr = sizes.depth
    if sizes.pack == 1:
        return (sizes.past + 1) * ((sizes.inputs + depth - 1) // depth) * (4 - sizes.step)
    else:
        start, stop = _band(tile, sizes)
        return (sizes.past + 1) * (gl.cdiv(stop, depth) - start // depth)


@gluon.jit
def _lines(
    stage: gl.shared_memory_descriptor, start: gl.constexpr, count: gl.constexpr
) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [count * COLUMNS, stage.shape[1]]
    layout: gl.constexpr = stage.layout
    return span(stage, _LINES, start, count, shape, layout)


@gluon.jit
def _tap(stage: gl.shared_memory_descriptor, dy: gl.constexpr) -> gl.shared_memory_descriptor:
    count: gl.constexpr = _BLOCK // COLUMNS
    return _lines(stage, _LINES - (dy + 1) * count, count)


@gluon.jit
def _load_window(
    source: gl.tuple,
    corner: gl.tuple,
    stage: gl.shared_memory_descriptor,
    filled: gl.shared_memory_descriptor,
) -> None:
    """In two parts, since a block's sides are powers of two."""
    frame, top, left, channel = corner
    rows: gl.constexpr = source[0].block_shape[1]
    layout: gl.constexpr = source[0].layout
    body: gl.constexpr = [1, rows, COLUMNS, stage.shape[1]]
    edge: gl.constexpr = [1, 2, COLUMNS, stage.shape[1]]
    target = span(stage, _LINES, 0, rows, body, layout)
    tma_load(source[0], [frame, top, left, channel], filled, target)
    target = span(stage, _LINES, rows, 2, edge, layout)
    tma_load(source[1], [frame, top + rows, left, channel], filled, target)


@gluon.jit
def _fetch(operands: gl.tuple, ring: gl.tuple, geometry: gl.tuple, sizes: gl.constexpr) -> None:
    source, history, weight = operands
    buffers, filled, emptied = ring
    stages: gl.constexpr = filled.shape[0]
    inputs: gl.constexpr = sizes.inputs
    past: gl.constexpr = sizes.past
    size: gl.constexpr = 4 - sizes.step
    total: gl.constexpr = (
        source[0].block_type.nbytes + source[1].block_type.nbytes + size * weight.block_type.nbytes
    )
    turn = 0
    for tile in range(gl.program_id(0), geometry[2], gl.num_programs(0)):
        frame, top, left, phase, first = _locate(tile, geometry, sizes)
        top, left = top + phase // 2 - 1, left + phase % 2 - 1
        for time in range(past + 1):
            for channel in range(0, inputs, sizes.depth):
                lowest, end = 0, size
                if sizes.pack > 1:
                    start, stop = _band(tile, sizes)
                    lowest = gl.maximum(start - channel - sizes.depth + inputs, 0) // inputs
                    end = gl.cdiv(stop - channel, inputs)
                for dx in range(lowest, end):
                    slot = turn % stages
                    mbarrier.wait(emptied.index(slot), (turn // stages & 1) ^ 1)
                    barrier, stage = filled.index(slot), buffers.index(slot)
                    mbarrier.expect(barrier, total)
                    if past > 0 and frame + time < past:
                        _load_window(
                            history, (frame + time, top, left + dx, channel), stage, barrier
                        )
                    else:
                        _load_window(
                            source, (frame + time - past, top, left + dx, channel), stage, barrier
                        )
                    for dy in gl.static_range(size):
                        column = ((time * size + dy) * size + dx) * inputs + channel
                        tma_load(
                            weight,
                            [phase * sizes.channels + first, column],
                            barrier,
                            _tap(stage, dy),
                        )
                    turn += 1


@gluon.jit
def _multiply(
    ring: gl.tuple,
    turn: gl.tensor,
    steps: gl.tensor,
    size: gl.constexpr,
    rows: gl.constexpr,
    next_turn: gl.shared_memory_descriptor,
    layout: gl.constexpr,
) -> gl.tensor:
    buffers, filled, emptied = ring
    stages: gl.constexpr = filled.shape[0]
    total = warpgroup_mma_init(gl.zeros([_BLOCK, rows * COLUMNS], gl.float32, layout))
    for i in range(steps):
        slot = (turn + i) % stages
        mbarrier.wait(filled.index(slot), (turn + i) // stages & 1)
        stage = buffers.index(slot)
        for dy in gl.static_range(size):
            window = _lines(stage, dy, rows).permute([1, 0])
            total = warpgroup_mma(_tap(stage, dy), window, total, is_async=True)
            if dy == 0:  # the step before has ended by now
                total = warpgroup_mma_init(warpgroup_mma_wait(1, [total]))
                mbarrier.arrive(emptied.index((turn + i + stages - 1) % stages), pred=i > 0)
    mbarrier.arrive(next_turn)
    y = warpgroup_mma_wait(0, [total])
    mbarrier.arrive(emptied.index((turn + steps - 1) % stages))
    return y


@gluon.jit
def _store_moments(
    slot: gl.tensor,
    y: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    channel: gl.tensor,
    channels: gl.constexpr,
) -> None:
    """As `moments.store_moments`, with explicit layouts, and no masks on a whole tile."""
    pixel = gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    count = (gl.minimum(rows, ROWS) * gl.minimum(columns, COLUMNS)).to(gl.float32)
    if count == ROWS * COLUMNS:
        mean = gl.sum(y, 1) / count
        deviation = y - mean[:, None]
        squares = gl.sum(deviation * deviation, 1)
    else:
        inside = (pixel // COLUMNS < rows) & (pixel % COLUMNS < columns)
        mean = gl.sum(gl.where(inside, y, 0.0), 1) / count
        deviation = gl.where(inside, y - mean[:, None], 0.0)
        squares = gl.sum(deviation * deviation, 1)
    wanted = (channel < channels) & (rows > 0)
    gl.store(slot + channel, count, wanted)
    gl.store(slot + channels + channel, mean, wanted)
    gl.store(slot + 2 * channels + channel, squares, wanted)


@gluon.jit
def _compute(
    ring: gl.tuple,
    shared: gl.tuple,
    results: gl.tuple,
    geometry: gl.tuple,
    own: gl.constexpr,
    sizes: gl.constexpr,
    activation: gl.constexpr,
) -> None:
    rows: gl.constexpr = sizes.rows
    channels: gl.constexpr = sizes.channels
    step: gl.constexpr = sizes.step
    staging, arrived, turns = shared[0].index(own), shared[1].index(own), shared[2]
    out, residual, scale, bias, moments = results
    height, width, tiles, slots = geometry
    packing: gl.constexpr = 32 // ring[0].dtype.primitive_bitwidth
    piece: gl.constexpr = out.block_shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, rows * COLUMNS, 8 * packing]
    )
    narrow: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, piece * COLUMNS, 8 * packing]
    )
    pixels = staging.reshape([piece * COLUMNS, _BLOCK]).permute([1, 0])
    turn = gl.to_tensor(own * _steps(gl.program_id(0), sizes))

    for tile in range(gl.program_id(0) + own * gl.num_programs(0), tiles, 2 * gl.num_programs(0)):
        count = tile // (2 * gl.num_programs(0))
        frame, top, left, phase, first = _locate(tile, geometry, sizes)
        origin = ((frame * height) * step + phase // 2) * width * step + phase % 2
        channel = first + gl.arange(0, _BLOCK, gl.SliceLayout(1, narrow))
        if scale is not None:
            gain = gl.load(scale + phase * channels + channel, channel < channels, 0.0)
        if bias is not None:
            shift = gl.load(bias + channel, channel < channels, 0.0)
        if residual is not None:
            tma.store_wait(0)
            mbarrier.expect(arrived, residual.block_type.nbytes)
            tma_load(residual, [origin, top, left, first], arrived, staging)

        mbarrier.wait(turns.index(own), (count & 1) ^ (1 - own))
        steps = _steps(tile, sizes)
        total = _multiply(ring, turn, steps, 4 - step, rows, turns.index(1 - own), layout)
        turn += steps + _steps(tile + gl.num_programs(0), sizes)
        parts = (total,)
        if rows > piece:
            parts = gl.split(total.reshape([_BLOCK, 2, piece * COLUMNS]).permute([0, 2, 1]))
        for i in gl.static_range(rows // piece):
            y = gl.convert_layout(parts[i], narrow, assert_trivial=True)
            corner = [origin, top + i * piece, left, first]
            if scale is not None:
                y *= gain[:, None]
            if bias is not None:
                y += shift[:, None]
            if residual is not None:
                if i > 0:
                    tma.store_wait(0)
                    mbarrier.expect(arrived, residual.block_type.nbytes)
                    tma_load(residual, corner, arrived, staging)
                mbarrier.wait(arrived, (count * (rows // piece) + i) & 1)
                y += pixels.load(narrow).to(gl.float32)
            else:
                tma.store_wait(0)
            y = activate(y, activation)
            pixels.store(y.to(out.dtype))
            fence_async_shared()
            tma_store(out, corner, staging)
            if moments is not None:
                slot = ((top // ROWS + i) * gl.cdiv(width, COLUMNS) + left // COLUMNS) * (
                    step * step
                ) + phase
                place = moments + (frame.to(gl.int64) * slots + slot) * (3 * channels)
                _store_moments(place, y, height - top - i * piece, width - left, channel, channels)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["height", "width", "tiles", "slots"])
def _dense_hopper(
    source: gl.base_value,
    source_edge: gl.base_value,
    history: gl.base_value,
    history_edge: gl.base_value,
    weight: gl.base_value,
    out: gl.base_value,
    residual: gl.base_value,
    scale: gl.tensor,
    bias: gl.tensor,
    moments: gl.tensor,
    height: gl.tensor,
    width: gl.tensor,
    tiles: gl.tensor,
    slots: gl.tensor,
    sizes: gl.constexpr,
    activation: gl.constexpr,
    stages: gl.constexpr,
) -> None:
    buffers = gl.allocate_shared_memory(
        weight.dtype, [stages, _LINES * COLUMNS, sizes.depth], weight.layout
    )
    staging = gl.allocate_shared_memory(
        out.dtype, [2, 1, out.block_shape[1], COLUMNS, _BLOCK], out.layout
    )
    filled, emptied, arrived, turns = (
        _barriers(stages),
        _barriers(stages),
        _barriers(2),
        _barriers(2),
    )
    ring, shared = (buffers, filled, emptied), (staging, arrived, turns)
    operands = ((source, source_edge), (history, history_edge), weight)
    results, geometry = (out, residual, scale, bias, moments), (height, width, tiles, slots)
    # Launched while the kernel before it ends, it waits here for that one's results.
    gl.inline_asm_elementwise(
        "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;",
        "=r",
        [],
        gl.int32,
        False,
        1,
    )
    gl.warp_specialize(
        [
            (_compute, (ring, shared, results, geometry, 0, sizes, activation)),
            (_compute, (ring, shared, results, geometry, 1, sizes, activation)),
            (_fetch, (operands, ring, geometry, sizes)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _barriers(count: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(barriers.index(i), 1)
    return barriers
