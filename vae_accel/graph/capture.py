"""Tracing a step into a `Program`, without touching the caller's module."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import OutputKind
from torch.fx.node import map_aggregate

from vae_accel.errors import CaptureError, summarize
from vae_accel.graph.program import (
    Program,
    arguments_of,
    aten,
    blank,
    is_call,
    named_arguments,
    value,
)
from vae_accel.models.cloning import clone_module
from vae_accel.models.hooks import get_forward_hook_reason
from vae_accel.models.step import Step
from vae_accel.torch_state import PROCESS_STATE

_DROPOUTS = (
    aten.dropout.default,
    aten.feature_dropout.default,
    aten.alpha_dropout.default,
    aten.feature_alpha_dropout.default,
)
_COPIES = (aten.clone.default, aten.contiguous.default, aten.detach.default, aten.alias.default)
_MOVES = (aten.to.device, aten.to.dtype_layout)
_PARTS = (aten.select.int, aten.slice.Tensor, aten.unsqueeze.default)
_CASTS = (aten.to.dtype, aten.type_as.default)


@contextmanager
def tracing() -> Iterator[None]:
    with PROCESS_STATE, warnings.catch_warnings(action="ignore", category=FutureWarning):
        yield


def export(
    module: nn.Module, inputs: list[Tensor], free_axes: Collection[int] = ()
) -> torch.export.ExportedProgram:
    """Trace for every batch size up to that of `inputs`."""
    largest, shapes = len(inputs[0]), torch.export.ShapesCollection()
    batch: dict[int, Any] = (
        {0: torch.export.Dim("batch", min=1, max=largest)} if largest > 1 else {}
    )
    shapes[inputs[0]] = batch | dict.fromkeys(free_axes, torch.export.Dim.DYNAMIC)
    for state in inputs[1:]:
        shapes[state] = batch
    with tracing():
        return torch.export.export(module, tuple(inputs), dynamic_shapes=shapes, strict=False)


def capture(
    step: Step,
    batch: int,
    dtype: torch.dtype,
    device: torch.device,
    sizes: Collection[tuple[int, int]] = (),
) -> Program:
    """The step's graph in `dtype`, bound to the original's uncast weights.

    It also holds for latents of each height and width in `sizes`.
    """
    if reason := get_forward_hook_reason(step.module):
        raise CaptureError(reason)
    inputs = step.blank_inputs(batch, dtype, device)
    free = tuple(a for a in (2, 3) if any(size[a - 2] != inputs[0].shape[a] for size in sizes))
    try:
        exported = export(clone_module(step.module, dtype), inputs, free)
        if free:
            _check_sizes(exported, batch, sizes)
        if any(_mutates(node) for node in exported.graph.nodes):
            with tracing():
                exported = exported.run_decompositions({})
    except Exception as error:
        raise CaptureError(f"the decoder cannot be traced ({summarize(error)})") from error
    # Writing to its own input is harmless: a build's input is our copy.
    kinds = [spec.kind for spec in exported.graph_signature.output_specs]
    if set(kinds) - {OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION}:
        raise CaptureError("the decoder updates its buffers as it runs; is it in training mode?")

    graph = fx.Graph()
    results: Any = graph.graph_copy(exported.graph, {})
    graph.output(
        tuple(r for r, k in zip(results, kinds, strict=True) if k == OutputKind.USER_OUTPUT)
    )
    for node in graph.nodes:
        if node.op == "get_attr":
            raise CaptureError("the decoder has control flow or a change of grad or autocast mode")
        node.meta = {"val": map_aggregate(node.meta.get("val"), _concrete)}
    program = Program(graph, device, free_axes=free)

    weights = dict(step.module.named_parameters(remove_duplicate=False))
    originals: dict[str, Any] = exported.constants | weights
    originals |= dict(step.module.named_buffers(remove_duplicate=False))
    for node, spec in zip(program.inputs, exported.graph_signature.input_specs, strict=True):
        if spec.target is not None:
            if not isinstance(tensor := originals[spec.target], Tensor):
                raise CaptureError(f"the decoder uses {spec.target}, which is no tensor")
            first_call = next(n for n in graph.nodes if n.op in ("call_function", "output"))
            bound = program.insert_constant(first_call, tensor.detach(), value(node).dtype)
            node.replace_all_uses_with(bound)
            graph.erase_node(node)
    _simplify(program)
    return program


def _check_sizes(
    exported: torch.export.ExportedProgram, batch: int, sizes: Collection[tuple[int, int]]
) -> None:
    """Try the trace's assumptions on each size. Export cannot prove them, even for a doubling."""
    name = exported.graph_signature.user_inputs[0]
    shape = next(value(node) for node in exported.graph.nodes if node.name == name).shape
    axes = [axis for axis, size in enumerate(shape) if isinstance(size, torch.SymInt)]
    known = shape[axes[0]].node.shape_env
    assumed = compile(known.produce_guards_expression([shape[a] for a in axes]), "guards", "eval")
    for size in sorted(sizes):
        if not known.evaluate_guards_expression(assumed, [(batch, 0, *size)[a] for a in axes]):
            raise CaptureError(f"one graph cannot serve latents of {size[0]}x{size[1]} too")


def _simplify(program: Program) -> None:
    """Drop what has no effect on values, so that rules see operators side by side."""
    for node in program.calls():
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # back ends choose their own memory layouts
        elif hasattr(node.target, "_schema") and draws_random_numbers(
            node.target, named_arguments(node)
        ):
            raise CaptureError(f"the decoder draws random numbers in {node.target}")
        elif _is_identity(node, program.device):
            program.replace(node, arguments_of(node)[0])
    program.discard_unused()  # assertions about shapes and dtypes


def _is_identity(node: fx.Node, device: torch.device) -> bool:
    if node.target in _COPIES + _DROPOUTS:
        return True
    if node.target in _MOVES:
        stays = named_arguments(node)["device"] == device and _moves_an_input(node)
        return stays and value(node).dtype == value(arguments_of(node)[0]).dtype
    by_one = node.target in (aten.mul.Tensor, aten.div.Tensor) and node.args[1] == 1
    return (by_one or node.target in _CASTS) and value(node).dtype == value(
        arguments_of(node)[0]
    ).dtype


def _moves_an_input(node: fx.Node) -> bool:
    """Or a part of one, which is on the step's device already."""
    while is_call(node := arguments_of(node)[0], *_PARTS):
        pass
    return node.op == "placeholder"


def draws_random_numbers(operator: object, arguments: Mapping[str, Any]) -> bool:
    """Dropout and attention have the tag of a random operator even where they are disabled."""
    if operator in _DROPOUTS:
        return bool(arguments["train"] and arguments["p"])
    if "attention" in str(operator):
        return bool(arguments.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def _mutates(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable


def _concrete(fake: Any) -> Any:
    if isinstance(fake, Tensor):
        return blank(map(_concrete, fake.shape), fake.dtype)
    if isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool):
        if fake.node.hint is None:
            raise CaptureError("the decoder's shapes or branches depend on the latents' values")
        return fake.node.hint
    return fake
