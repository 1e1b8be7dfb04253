"""Neighbouring pixels as one pixel with all their channels, so that odd widths fill whole tiles."""

from itertools import product

from torch import Tensor


def packed(x: Tensor, pack: int) -> Tensor:
    """A view of channels-last frames, with each `pack` pixels of a row as one."""
    frames, channels, height, width = x.shape
    rows = x.permute(0, 2, 3, 1).view(-1)
    return rows.view(frames, height, width // pack, pack * channels).permute(0, 3, 1, 2)


def packed_weights(weight: Tensor, pack: int) -> Tensor:
    """The same 3x3 on packed frames. Outside a band of its inputs, each output's taps are zero."""
    outputs, inputs, *taps = weight.shape
    wide = weight.new_zeros(pack, outputs, pack, inputs, *taps)
    for pixel, dx in product(range(pack), range(3)):
        neighbour, source = divmod(pack + pixel + dx - 1, pack)
        wide[pixel, :, source, ..., neighbour] = weight[..., dx]
    return wide.view(pack * outputs, pack * inputs, *taps)
