"""Which libraries' code is traversed for dependencies, and which calls cannot be guarded."""

import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from vae_accel.runtime.bytecode import CodeSummary

_OPAQUE_PACKAGES = sys.stdlib_module_names.union(
    ("torch", "numpy", "einops", "omegaconf", "packaging", "vae_accel")
)
_TRANSPARENT_MODULES = ("torch.nn.modules.", "torch.nn.utils.", "vae_accel.models.")
_STATELESS_PACKAGES = ("builtins", "numpy", "torch", "vae_accel", "typing")
_PLAIN_BASE_MODULES = ("builtins", "argparse", "abc", "typing")
_TRUSTED_PACKAGES = ("torch", "diffusers", "vae_accel")
_IMPURE_MODULES = ("time", "datetime", "random", "secrets", "uuid", "numpy.random", "subprocess")
_IMPURE_BUILTINS = frozenset({"open", "input", "eval", "exec", "globals"})
_IMPURE_ATTRIBUTES = frozenset(
    {"read_text", "read_bytes", "loadtxt", "fromfile"}
    | {"is_autocast_enabled", "is_inference_mode_enabled"}  # a build runs outside both modes
)


def is_opaque(module_name: str) -> bool:
    """Whether a module's code is taken to depend on its arguments alone."""
    # `torch.export` patches `nn.Module` for the whole process while it runs.
    if module_name == nn.Module.__module__ or module_name.startswith("diffusers.utils."):
        return True
    package = module_name.partition(".")[0]
    return package in _OPAQUE_PACKAGES and not module_name.startswith(_TRANSPARENT_MODULES)


def is_trusted(module_name: str) -> bool:
    """Whether a module's decoding code is known to compute no names and read no clock or file."""
    return module_name.partition(".")[0] in _TRUSTED_PACKAGES


def is_stateless(cls: type) -> bool:
    """Whether an instance holds no setting of the user's, other than a container's items."""
    return is_opaque(cls.__module__) and cls.__module__.startswith(_STATELESS_PACKAGES)


def has_opaque_methods(cls: type) -> bool:
    """If so, the names of the attributes that an instance's methods read are unknown."""
    return not issubclass(cls, dict | SimpleNamespace) and any(
        is_opaque(base.__module__) and base.__module__ not in _PLAIN_BASE_MODULES
        for base in cls.__mro__
    )


def is_impure(value: object) -> bool:
    """Whether it belongs to a module of clocks, random numbers or processes."""
    owner = value.__self__ if isinstance(value, BuiltinFunctionType | MethodType) else value
    if isinstance(owner, ModuleType):
        module_name = owner.__name__
    else:
        module_name = (owner if isinstance(owner, type | FunctionType) else type(owner)).__module__
    return any(f"{module_name}.".startswith(f"{name}.") for name in _IMPURE_MODULES)


def find_impure_call(code: CodeSummary, function_globals: dict[str, Any]) -> str | None:
    builtin_names = code.global_names - function_globals.keys()
    names = (builtin_names & _IMPURE_BUILTINS) | (code.attribute_names & _IMPURE_ATTRIBUTES)
    return min(names, default=None)
