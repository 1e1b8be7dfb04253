"""Copies of the caller's module, which compilation runs and traces instead of it."""

import copy
from collections.abc import Callable
from inspect import getattr_static
from itertools import chain
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from vae_accel.errors import CaptureError, summarize
from vae_accel.models.step import tensors_of

# A key of `deepcopy`'s memo, which tells our method patches to copy the method that they replaced.
WITHOUT_PATCHES = id(_WITHOUT_PATCHES_KEY := object())


def clone_module(
    module: nn.Module,
    dtype: torch.dtype | None,
    device: torch.device | None = None,
    share_parameters: bool = True,
) -> nn.Module:
    """An uncompiled, unaccelerated copy in `dtype`, or in the module's own dtypes if it is None.

    Parameters that need no cast may share memory. Buffers never do, since a call may update them.
    """
    memo: dict[int, Any] = {WITHOUT_PATCHES: True}
    for tensor in tensors_of(module):
        cast = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        is_parameter = isinstance(tensor, nn.Parameter)
        is_shared = is_parameter and share_parameters
        value = tensor.detach().to(device or tensor.device, cast, copy=not is_shared)
        if value.is_inference():
            value = value.clone()
        if is_parameter:
            value = nn.Parameter(value, requires_grad=False)
        vars(value).update(vars(tensor))
        memo[id(tensor)] = value
    try:
        clone = copy.deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise CaptureError(f"the decoder cannot be copied ({summarize(error)})") from error
    owned_ids = {*map(id, chain(module.modules(), tensors_of(module)))}
    for submodule in clone.modules():
        attributes = vars(submodule)
        for table in (attributes, submodule._forward_pre_hooks, submodule._forward_hooks):
            for key, value in [*table.items()]:
                table[key] = _rebind_callable(value, owned_ids, memo)
        if is_compiled_module(submodule):
            attributes["forward"] = submodule.get_submodule("_orig_mod").__call__
    return clone


def is_compiled_module(module: object) -> bool:
    """Whether it is a wrapper that `torch.compile` returned."""
    return isinstance(module, nn.Module) and "dynamo_ctx" in vars(module)


def unwrap_compiled(module: nn.Module) -> nn.Module:
    while is_compiled_module(module):
        module = module._modules["_orig_mod"]  # type: ignore[assignment]
    return module


def get_uncompiled_function(function: object) -> Callable[..., Any] | None:
    """The argument of `torch.compile`, if `function` is its result."""
    if not isinstance(function, FunctionType) or "_dynamo" not in function.__code__.co_filename:
        return None
    return vars(function).get("_torchdynamo_orig_callable")


def _rebind_callable(value: Any, owned_ids: set[int], memo: dict[int, Any]) -> Any:
    """`deepcopy` shares functions, so a patch that wraps a method would call the caller's."""
    if (uncompiled := get_uncompiled_function(value)) is not None:
        return _rebind_callable(copy.deepcopy(uncompiled, memo), owned_ids, memo)
    if id(value) in owned_ids:
        return memo[id(value)]
    if isinstance(value, MethodType):
        parts = (value.__func__, value.__self__)
        function, owner = (_rebind_callable(part, owned_ids, memo) for part in parts)
        is_same = function is value.__func__ and owner is value.__self__
        return value if is_same else MethodType(function, owner)
    if isinstance(value, FunctionType):
        if id(value) not in memo:
            memo[id(value)] = value  # ends the recursion of a function that refers to itself
            memo[id(value)] = _rebind_function(value, owned_ids, memo)
        return memo[id(value)]
    return copy.deepcopy(value, memo) if getattr_static(value, "is_method_patch", False) else value


def _rebind_function(
    function: FunctionType, owned_ids: set[int], memo: dict[int, Any]
) -> FunctionType:
    code, namespace = function.__code__, function.__globals__
    cells = dict(enumerate(function.__closure__ or ()))
    references: dict[str, dict[Any, Any]] = {
        "globals": {name: namespace[name] for name in code.co_names if name in namespace},
        "cells": {index: cell.cell_contents for index, cell in cells.items() if cell != CellType()},
        "defaults": dict(enumerate(function.__defaults__ or ())),
        "keywords": function.__kwdefaults__ or {},
    }
    changes = {
        group: {
            key: rebound
            for key, value in values.items()
            if (rebound := _rebind_callable(value, owned_ids, memo)) is not value
        }
        for group, values in references.items()
    }
    if not any(changes.values()):
        return function
    cells |= {index: CellType(value) for index, value in changes["cells"].items()}
    clone = FunctionType(
        code,
        namespace | changes["globals"] if changes["globals"] else namespace,
        function.__name__,
        tuple((references["defaults"] | changes["defaults"]).values()),
        tuple(cells.values()),
    )
    clone.__kwdefaults__ = references["keywords"] | changes["keywords"]
    return clone
