"""The rewrites that a graph gets on its way to ONNX."""

from vae_accel.graph.attention import spell_out_attention
from vae_accel.graph.epsilons import upcast_epsilons
from vae_accel.graph.groups import widen_groups
from vae_accel.graph.nearest import fold_nearest_into_convolutions
from vae_accel.graph.norms import decompose_rms_norm
from vae_accel.graph.program import Program
from vae_accel.graph.ranks import lower_ranks
from vae_accel.graph.resizes import (
    antialias_by_matrices,
    double_by_matrices,
    landscape_by_matrices,
    plain_nearest,
)
from vae_accel.graph.sana import fold_repeats_into_convolutions, repeat_by_gathering
from vae_accel.graph.scalars import promote_where_scalars
from vae_accel.settings import Rewrites

_GROUP_WIDTH = 32


def rewrite_for_engine(program: Program, wanted: Rewrites, by_subpixel: bool = False) -> None:
    """Forms that every runtime can parse and build, and then those that run faster."""
    if wanted.landscape:
        landscape_by_matrices(program)
    if wanted.sana:
        fold_repeats_into_convolutions(program)
        repeat_by_gathering(program)
    if wanted.attention:
        spell_out_attention(program)
    antialias_by_matrices(program)
    plain_nearest(program)
    lower_ranks(program)
    widen_groups(program, _GROUP_WIDTH)
    double_by_matrices(program)
    fold_nearest_into_convolutions(program, by_subpixel)
    promote_where_scalars(program)
    upcast_epsilons(program)
    decompose_rms_norm(program)
