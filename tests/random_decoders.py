"""Decoders made of the operators that our rules match, and of their near misses."""

import random

import torch
import torch.nn.functional as F
from helpers import Function
from torch import nn


def convolution(pick, inputs, outputs, keeps_size=True):
    size = pick([1, 1, 3, 3, 3, 5])
    groups = pick(
        [g for g in (1, 1, 1, 2, inputs // 8, inputs) if g and not (inputs % g or outputs % g)]
    )
    options = pick([{}] * 6 + [{"padding_mode": "replicate"}, {"dilation": 2}, {"padding": "same"}])
    if not keeps_size:
        options = pick([{"stride": 2}, {"padding": size // 2 + 1}, {"padding": (size // 2, size)}])
    padding = size // 2 * options.get("dilation", 1)
    options = {"padding": padding, "groups": groups, "bias": pick([True, True, False])} | options
    layer = nn.Conv2d(inputs, outputs, size, **options)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return nn.utils.parametrizations.weight_norm(layer) if pick([0, 0, 1]) else layer


def activation(pick):
    slope = pick([0.01, 0.1, 0.2, 0.0, 1.5, -0.3])
    return pick(
        [nn.LeakyReLU(slope)] * 3 + [nn.SiLU(), nn.SiLU(), nn.ReLU(inplace=False), nn.GELU()]
    )


def resize(pick):
    options = pick(
        [
            *[{"mode": "nearest"}, {"mode": "bicubic"}] * 3,
            {"mode": "nearest-exact"},
            {"mode": "bilinear"},
            {"mode": "bicubic", "align_corners": True},
            {"mode": "bicubic", "scale_factor": 1.5},
            {"mode": "nearest", "scale_factor": (2, 1)},
            {"mode": "nearest-exact", "scale_factor": 1.7},
        ]
    )
    return Function(lambda _, x: F.interpolate(x, **{"scale_factor": 2} | options))


def norm(pick, width):
    def last(m, x):
        return m.inner(x.movedim(1, -1)).movedim(-1, 1)

    def by_hand(m, x):
        x = x.movedim(1, -1)
        return (x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 1e-2) * m.gain).movedim(-1, 1)

    def unit(m, x):
        return F.normalize(x, power, dim=1) * m.gain[:, None, None] * width**0.5

    axis, power, gain = pick([-1, -1, 2]), pick([2, 2, 1]), nn.Parameter(torch.ones(width))
    layer = pick(
        [
            nn.GroupNorm(pick([1, 2, 4]), width, affine=pick([True, False])),
            nn.GroupNorm(2, width, eps=0.1),
            Function(last, inner=pick([nn.RMSNorm, nn.LayerNorm])(width, 1e-2)),
            Function(pick([by_hand, unit]), gain=gain),
        ]
    )
    for parameter in layer.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return layer


def residual(pick, width):
    def forward(m, x):
        wide = m.first(m.before(x))
        y = m.last(m.b(m.middle(m.a(wide))))
        y = torch.add(x, y, alpha=alpha) if swapped else y + x
        return y + wide[:, :width] if reused else y

    alpha, swapped, reused = pick([1, 1, 0.5]), pick([True, False]), pick([0, 0, 1])
    owl = pick([True, False])
    return Function(
        forward,
        before=nn.Identity() if owl else nn.Sequential(norm(pick, width), activation(pick)),
        first=nn.Conv2d(width, 2 * width, 1) if owl else convolution(pick, width, 2 * width),
        a=activation(pick) if owl else norm(pick, 2 * width),
        middle=nn.Conv2d(
            2 * width, 2 * width, 3, padding=1, groups=pick([width // 4, width // 8 or 1])
        )
        if owl and width % 8 == 0
        else convolution(pick, 2 * width, 2 * width),
        b=activation(pick),
        last=convolution(pick, 2 * width, width),
    )


def shortcut(pick, width):
    def forward(m, x):
        y = m.conv(F.interpolate(x, scale_factor=2, mode=mode))
        return y + spelling(m, x)

    mode = pick(["nearest", "bicubic"])
    spelling = pick(
        [
            lambda m, x: F.pixel_shuffle(x.repeat_interleave(4, 1), 2),
            lambda m, x: F.pixel_shuffle(x.repeat(1, 4, 1, 1), 2),
            lambda m, x: F.pixel_shuffle(x, 2).repeat(1, 4, 1, 1),
            lambda m, x: F.pixel_shuffle(x, 2).repeat_interleave(4, 1),
            lambda m, x: F.pixel_shuffle(m.side(x), 2),
        ]
    )
    parts = {"conv": convolution(pick, width, width), "side": convolution(pick, width, 4 * width)}
    return Function(forward, **parts)


def gate(pick, width):
    def forward(m, x):
        a, b = m.conv(x).chunk(2, 1)[::order]
        return a * F.silu(b)

    order, groups = pick([1, 1, -1]), pick([2 * width, 2 * width, width])
    depthwise = nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=groups)
    return Function(forward, conv=nn.Sequential(convolution(pick, width, 2 * width), depthwise))


def random_decoder(seed, widths=(8, 12, 16, 32), sides=(2, 3, 5, 7)):
    """A decoder, and the shape of its latents."""
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    shape, width = (pick([3, 4, 16]), pick(sides), pick(sides)), pick(widths)
    layers, doublings = [convolution(pick, shape[0], width)], 0
    for _ in range(pick([2, 3, 4])):
        kind = pick(["residual"] * 3 + ["norm", "gate", "change", "resize", "shortcut"])
        if kind in ("resize", "shortcut") and (doublings := doublings + 1) > 2:
            continue
        if kind in ("resize", "change"):
            layers += [resize(pick)] * (kind == "resize")
            layers.append(convolution(pick, width, width := pick(widths), kind == "resize"))
        else:
            layers.append(globals()[kind](pick, width))
        layers += [activation(pick)] * pick([0, 1])
    layers.append(convolution(pick, width, pick([1, 3, 3, 4, 5])))
    return nn.Sequential(*layers).eval(), shape
