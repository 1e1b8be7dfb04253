"""Each kernel at awkward sizes, shared by the numerical tests and the compilation for each GPU."""

from dataclasses import dataclass, replace

import torch

from vae_accel.kernels.attention import Attention
from vae_accel.kernels.base import FP8, Operator
from vae_accel.kernels.dense import Dense
from vae_accel.kernels.duplicate import Duplicate
from vae_accel.kernels.expand_grouped import ExpandGrouped
from vae_accel.kernels.gated import GatedDepthwise
from vae_accel.kernels.group_norm import GroupNorm
from vae_accel.kernels.grouped import GroupedConv
from vae_accel.kernels.growth import Growth
from vae_accel.kernels.linear_attention import LinearAttention
from vae_accel.kernels.pointwise import Pointwise
from vae_accel.kernels.quantize import Quantize
from vae_accel.kernels.rms_norm import RmsNorm
from vae_accel.kernels.subpixels import SortSubpixels
from vae_accel.kernels.taps import TAP_CHANNELS, SumTaps
from vae_accel.kernels.unpatch import Unpatch
from vae_accel.kernels.upsample import Upsample


@dataclass
class Case:
    op: Operator
    shapes: list
    fp8_input: bool = False
    fp8_output: bool = False
    interpreted: bool = True

    @property
    def past(self):
        """How many earlier frames the second input holds."""
        return getattr(self.op, "past", 0)

    def inputs(self, dtype, device):
        dtypes = [FP8 if self.fp8_input else dtype] + [dtype] * (len(self.shapes) - 1)
        return [
            torch.randn(shape, device=device).to(kind, memory_format=torch.channels_last)
            for shape, kind in zip(self.shapes, dtypes, strict=True)
        ]

    def expected(self, inputs):
        results = self.op(*(x if x.dtype == FP8 else x.double() for x in inputs))
        return results if isinstance(results, tuple) else (results,)

    def blank_results(self, expected, dtype):
        dtypes = [FP8 if expected[0].dtype == FP8 else dtype, *(y.dtype for y in expected[1:])]
        return [
            torch.empty_like(y, dtype=kind, memory_format=self.op.output_format).fill_(torch.nan)
            for y, kind in zip(expected, dtypes, strict=True)
        ]

    def runs_on(self, gpu, dtype):
        has_fp8 = dtype == torch.float16 and not 0 < gpu.capability < 89
        if (self.fp8_input or self.fp8_output) and not has_fp8:
            return False
        if not (self.interpreted or gpu.capability):
            return False
        if isinstance(self.op, ExpandGrouped):
            x = torch.empty(self.shapes[0], dtype=FP8 if self.fp8_input else dtype, device="meta")
            return self.op.fits(gpu, x)
        return True


def cases(device):
    def vector(size):
        return torch.randn(size, device=device)

    def weight(*shape):
        return torch.randn(shape, device=device) / torch.Size(shape[1:]).numel() ** 0.5

    def grouped(channels, group, **options):
        return GroupedConv(weight(channels, group, 3, 3), vector(channels), **options)

    def pointwise(inputs, outputs, quarter=0, size=(6, 14), fp8_input=False, **options):
        op = Pointwise(weight(outputs, inputs), shortcut=quarter > 0, **options)
        shapes = [(2, inputs, *size)] + [(2, outputs, *size)] * op.residual
        shapes += [(2, 4 * quarter, size[0] // 2, size[1] // 2)] * op.shortcut
        return Case(op, shapes, fp8_input, op.copy_gain is not None)

    def block(inputs, outputs, size, fp8=False):
        second = grouped(outputs, 16, slope_before=0.01, slope_after=0.2, fp8_output=fp8)
        op = ExpandGrouped(Pointwise(weight(outputs, inputs), vector(outputs)), second)
        return Case(op, [(2, inputs, *size)], fp8, fp8)

    def dense(inputs, outputs, size=(9, 19), fp8_input=False, **options):
        op = Dense(weight(outputs, inputs, 3, 3), **options)
        result = (2, outputs, *(side * (1 + op.doubles) for side in size))
        return Case(op, [(2, inputs, *size)] + [result] * op.residual, fp8_input)

    def causal(inputs, outputs, frames, past, size=(9, 7), **options):
        op = Dense(weight(outputs, inputs, past + 1, 3, 3), **options)
        shapes = [(frames, inputs, *size), (past, inputs, *size)]
        return Case(op, shapes + [(frames, outputs, *size)] * op.residual)

    def norm(channels, groups, **options):
        op = GroupNorm(vector(channels), vector(channels), groups, 1e-6, **options)
        return Case(op, [(2, channels, 9, 35)], fp8_output=op.fp8_gain is not None)

    gain = torch.tensor(20.0, device=device)
    slopes = {"slope_before": 0.01, "slope_after": 0.2}
    return {
        "grouped": Case(grouped(80, 16, **slopes), [(2, 80, 5, 37)]),
        "grouped narrow frame": Case(grouped(64, 16), [(1, 64, 7, 3)]),
        "grouped one pixel": Case(grouped(32, 16, **slopes), [(2, 32, 1, 1)]),
        "grouped by 20": Case(grouped(40, 20, **slopes), [(1, 40, 4, 19)]),
        "grouped by 32": Case(grouped(64, 32), [(1, 64, 3, 9)]),
        "depthwise": Case(grouped(24, 1), [(1, 24, 3, 9)]),
        "grouped to fp8": Case(
            grouped(64, 16, **slopes, fp8_output=True), [(1, 64, 3, 21)], fp8_output=True
        ),
        "product": pointwise(7, 5, size=(3, 5), bias=vector(5)),
        "product with odd epilogue": pointwise(7, 6, 3, bias=vector(6), residual=True, silu=True),
        "residual": pointwise(48, 16, residual=True),
        "shortcut": pointwise(
            80, 144, 36, residual=True, shortcut_bias=vector(144), bias=vector(144)
        ),
        "shortcut, sorted": pointwise(64, 160, 80, residual=True, sort=True),
        "head": pointwise(32, 96, 48, residual=True, silu=True, projection=weight(40, 96)),
        "product from fp8": pointwise(48, 144, fp8_input=True, bias=vector(144)),
        "product with fp8 copy": pointwise(160, 48, fp8_input=True, residual=True, copy_gain=gain),
        "upsample": Case(Upsample(), [(2, 40, 11, 27)]),
        "upsample one pixel": Case(Upsample(), [(1, 3, 1, 1)]),
        "upsample with fp8 copy": Case(Upsample(gain), [(1, 16, 3, 5)], fp8_output=True),
        "taps": Case(SumTaps(vector(3)), [(2, TAP_CHANNELS, 13, 23)]),
        "sort": Case(SortSubpixels(), [(2, 44, 7, 9)]),
        "quantize": Case(Quantize(gain), [(2, 13, 9, 11)], fp8_output=True),
        "dense": dense(32, 144, bias=vector(144), residual=True, activation="relu"),
        "dense with moments": dense(96, 40, moments=True),
        "dense from few": dense(3, 5, (2, 3), bias=vector(5), activation="silu", moments=True),
        "dense doubling": dense(64, 24, doubles=True, bias=vector(24), residual=True, moments=True),
        "deep dense": dense(256, 272, bias=vector(272), moments=True),
        "dense with history": causal(64, 192, 3, 2, bias=vector(192), residual=True),
        "head with history": causal(96, 16, 1, 1),
        "dense from fp8": dense(96, 48, fp8_input=True, doubles=True, bias=vector(48)),
        "dense of many tiles": replace(
            dense(128, 192, (123, 139), bias=vector(192), residual=True, moments=True),
            interpreted=False,
        ),
        **{
            f"packed {name}": replace(case, interpreted=False)
            for name, case in {
                "dense": causal(96, 96, 2, 2, (131, 166), bias=vector(96), residual=True),
                "head": dense(64, 16, (139, 268), bias=vector(16), activation="relu"),
                "dense from fp8": dense(96, 96, (37, 76), fp8_input=True, bias=vector(96)),
                "dense of 40": dense(32, 40, (5, 24)),
            }.items()
        },
        "group norm": norm(144, 8, offset=10 + vector(144), activation="silu"),
        "group norm to fp8": norm(32, 32, fp8_gain=gain),
        "rms norm": Case(RmsNorm(vector(40), vector(40), 1e-5, True, "relu"), [(2, 40, 7, 11)] * 2),
        "rms norm with fp8 copy": Case(
            RmsNorm(vector(96), vector(96), 1e-5, activation="silu", copy_gain=gain),
            [(2, 96, 7, 11)],
            fp8_output=True,
        ),
        "growth": Case(Growth(weight(48, 40, 1), None, 2), [(2, 40, 5, 7)]),
        "growth with history": Case(
            Growth(weight(48, 24, 3), vector(48), 2), [(3, 24, 5, 7), (2, 24, 5, 7)]
        ),
        "duplicate": Case(Duplicate(8, 2, 2), [(2, 20, 5, 7)]),
        "duplicate half": Case(Duplicate(2, 1, 2), [(2, 600, 3, 5)]),
        "unpatch": Case(Unpatch(3, 2, (0.0, 1.0)), [(2, 16, 13, 23)]),
        "drop spare channels": Case(Unpatch(12), [(2, 16, 13, 23)]),
        "gate": Case(GatedDepthwise(weight(144, 1, 3, 3), vector(144)), [(2, 144, 7, 11)]),
        "attention": Case(Attention(), [(2, 8, 7, 11)] * 2),
        "linear attention": Case(LinearAttention(16, 1e-15), [(2, 96, 23, 29)]),
        "block": block(96, 192, (9, 131)),
        "block of one strip": block(40, 80, (1, 64)),
        "deep block": block(320, 640, (70, 65)),
        "block in fp8": block(256, 512, (33, 127), fp8=True),
        "deep block in fp8": block(1024, 256, (5, 70), fp8=True),
    }
