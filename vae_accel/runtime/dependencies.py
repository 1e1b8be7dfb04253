"""Everything that a decoder's code can read: attributes, classes, closures, globals and tensors.

The traversal starts at `forward`, and follows an attribute only if reachable code contains its
name. It runs none of that code.
"""

import copyreg
import enum
import logging
import os
import sys
import weakref
from collections import deque
from collections.abc import Buffer, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn.utils import parametrize

from vae_accel.models.adapter import Adapter
from vae_accel.models.clips import CausalDecoder
from vae_accel.models.cloning import get_uncompiled_function, is_compiled_module
from vae_accel.models.diffusers import is_autoencoder
from vae_accel.models.hooks import ENCODER_NAMES, GLOBAL_HOOKS
from vae_accel.runtime.bytecode import CodeSummary, is_observer_hook, summarize_code
from vae_accel.runtime.library_policy import (
    find_impure_call,
    has_opaque_methods,
    is_impure,
    is_opaque,
    is_stateless,
    is_trusted,
)

MAX_OBJECT_COUNT = 200_000
MISSING = object()

_CONSTANT_TYPES = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, type(...), enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, np.generic),
)
_FORWARDING_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
# Python calls the other special methods implicitly, so no code contains their names.
_UNUSED_SPECIAL_METHODS = frozenset(
    f"__{name}__"
    for names in (
        ("init", "new", "del", "repr", "str", "dir", "init_subclass", "class_getitem"),
        ("getstate", "setstate", "reduce", "reduce_ex", "copy", "deepcopy", "slotnames"),
        ("annotate", "annotate_func", "annotations", "annotations_cache", "dict", "weakref"),
        ("doc", "module", "firstlineno", "static_attributes", "dataclass_fields"),
    )
    for name in names
)
# For a module's attributes, all of which are guarded at once. Compiled code is equivalent.
_GUARDED_AS_VIEW = frozenset({"_compiled_call_impl", *_MODULE_TABLES, *_HOOK_TABLES})
# Keeps an item that moves to the next container from going unnoticed.
_SEPARATOR = (None,)


@dataclass
class Namespace:
    """An object's attributes, of which only those in `visited_names` are dependencies."""

    owner: object
    path: str
    attributes: Mapping[str, Any]
    ignored_names: Collection[str] = ()
    visited_names: set[str] = field(default_factory=set)


class Dependencies:
    def __init__(self, decoder: nn.Module) -> None:
        self.containers: list[Collection[object]] = []
        """Live views, whose items must stay the same objects."""
        self.instances: list[object] = []
        """Objects whose class must stay the same."""
        self.identity_readers: list[Callable[[], object]] = []
        self.value_readers: list[Callable[[], object]] = []
        self.tensors: dict[str, Tensor] = {}
        self.description: dict[str, str] = {}
        """Each dependency's value by its path, the same in every process. Tensors are left out."""
        self.objects: dict[int, Any] = {}
        self.paths: dict[int, str] = {}
        self.function_globals: dict[int, dict[str, Any]] = {}
        self.namespaces: list[Namespace] = []
        self.user_code: list[CodeSummary] = []
        self.rejection_reason: str | None = None
        """Set if the decoder reads something whose changes cannot be detected."""
        self._names, self._scratch_names = (
            {"forward", "__call__", "_call_impl", "__getattr__"},
            set[str](),
        )
        self._decoded_vae: object = None
        self._queue = deque[tuple[str, object]]([("", decoder)])
        self._lookups = set[tuple[int, str]]()

        for index, hooks in enumerate(GLOBAL_HOOKS):
            self._visit_hooks(f"global hooks {index}", hooks)
        self._traverse(follows_all_names=False)
        if any(code.has_dynamic_lookups for code in self.user_code):
            # A computed name may be any name. What this reaches need not run, and rejects nothing.
            reason = self.rejection_reason
            self._traverse(follows_all_names=True)
            self.rejection_reason = reason
        if self._queue:
            self._reject(f"it refers to more than {MAX_OBJECT_COUNT:,} objects")
        names = frozenset(self._names)
        for namespace in self.namespaces:
            if namespace.ignored_names is not _GUARDED_AS_VIEW:
                used_names = names.difference(namespace.ignored_names)
                self.value_readers.append(partial(used_names.intersection, namespace.attributes))

    def _traverse(self, follows_all_names: bool) -> None:
        while len(self.objects) < MAX_OBJECT_COUNT:
            if self._queue:
                self._visit(*self._queue.popleft())
                continue
            for namespace in self.namespaces:
                self._scan_namespace(namespace, follows_all_names)
            if not self._queue:
                return

    def _scan_namespace(self, namespace: Namespace, follows_all_names: bool) -> None:
        owner, attributes = namespace.owner, namespace.attributes
        names = self._names.intersection(attributes)
        if follows_all_names and not (isinstance(owner, type) and is_trusted(owner.__module__)):
            names |= {name for name in attributes if not str(name).startswith("__")}
        for name in sorted(names.difference(namespace.visited_names, namespace.ignored_names)):
            namespace.visited_names.add(name)
            if namespace.ignored_names is not _GUARDED_AS_VIEW:
                self._guard_lookup(attributes, name)
            self._enqueue(namespace.path, name, attributes[name])

    def _guard_lookup(self, attributes: Mapping[str, Any], name: str) -> None:
        if (key := (id(attributes), name)) not in self._lookups:
            self._lookups.add(key)
            self.identity_readers.append(partial(attributes.get, name, MISSING))

    def _enqueue(self, path: str, name: object, value: object) -> None:
        self._queue.append((f"{path}.{name}".lstrip("."), value))

    def _reject(self, reason: str) -> None:
        self.rejection_reason = self.rejection_reason or f"the decoder cannot be guarded: {reason}"

    def _visit(self, path: str, value: Any) -> None:
        value_type = type(value)
        if issubclass(value_type, _CONSTANT_TYPES):
            self.description[path] = repr(value)
            if value_type is str and value.isidentifier():
                self._names.add(value)
            return
        self.description[path] = _get_qualified_name(value)
        # A class may have been visited as the type of an instance, without its constructor.
        if id(value) in self.objects and not issubclass(value_type, type):
            return
        self.objects[id(value)], self.paths[id(value)] = value, path
        if issubclass(value_type, nn.Module):
            self._visit_module(path, value)
        elif issubclass(value_type, Tensor):
            self._visit_tensor(path, value)
        elif issubclass(value_type, type):
            self._visit_class(value, set(), is_instantiated=not issubclass(value, nn.Module))
        elif issubclass(value_type, ModuleType):
            if not is_opaque(value.__name__):
                self.namespaces.append(Namespace(value, value.__name__, vars(value)))
        elif value_type is FunctionType:
            self._visit_function(path, value)
        elif value_type is BuiltinFunctionType:
            self._enqueue(path, "__self__", value.__self__)
        elif value_type in _FORWARDING_ATTRIBUTES:
            for name in _FORWARDING_ATTRIBUTES[value_type]:
                self._enqueue(path, name, getattr(value, name))
        elif value_type in (weakref.ref, ContextVar):
            reader = partial(value.get, None) if value_type is ContextVar else value
            self.identity_readers.append(reader)
            self._enqueue(path, "value", reader())
        elif issubclass(value_type, Iterator | np.random.Generator | np.random.RandomState):
            self._reject(f"{path} is an iterator or a random number generator")
        elif issubclass(value_type, Buffer):
            self.value_readers.append(reader := partial(_hash_buffer, value))
            self.description[path] = reader()
        elif not issubclass(value_type, logging.Logger):
            self._visit_object(path, value)

    def _visit_module(self, path: str, module: nn.Module) -> None:
        attributes = vars(module)
        if isinstance(module, Adapter):
            self._decoded_vae = module._modules.get("vae")
        # The `forward` of a VAE whose `decode` is the entry point would lead to its encoder.
        self._visit_class(type(module), {"forward"} if module is self._decoded_vae else set())
        self.instances.append(module)
        if isinstance(module, CausalDecoder):
            self._names |= {"step", "kept", "priming", "count_padding_frames"}
            self._scratch_names |= module.scratch_attributes
        if is_compiled_module(module):
            self._enqueue(path, "_orig_mod", module._modules["_orig_mod"])
        elif is_autoencoder(module):
            # Only its decoding half is a dependency, and `encode` writes to its attributes.
            self._names |= module._modules.keys() - ENCODER_NAMES | {"_hf_hook"}
            ignored_names = {*self._scratch_names, *_MODULE_TABLES}
            self.namespaces.append(Namespace(module, path, attributes, ignored_names))
            self.namespaces += [Namespace(module, path, attributes[key]) for key in _MODULE_TABLES]
        else:
            self.containers.append(attributes.values())
            namespace = Namespace(module, path, attributes, _GUARDED_AS_VIEW)
            self.namespaces.append(namespace)
            for table_name in _MODULE_TABLES:
                self.containers.append(attributes[table_name].values())
                for name, value in attributes[table_name].items():
                    self._enqueue(path, name, value)
        for table_name in _HOOK_TABLES:
            self._visit_hooks(f"{path}.{table_name}", attributes[table_name])

    def _visit_hooks(self, path: str, hooks: Mapping[int, object]) -> None:
        self.containers.append(hooks.values())
        for index, hook in enumerate(hooks.values()):
            if not is_observer_hook(hook):
                self._enqueue(path, index, hook)

    def _visit_tensor(self, path: str, tensor: Tensor) -> None:
        has_own_storage = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if has_own_storage or tensor.layout != torch.strided or tensor.is_quantized:
            self._reject(f"{path} is a sparse, quantized or wrapped tensor")
        else:
            self.tensors[path], self.description[path] = tensor, str([*tensor.shape])
        if vars(tensor):
            self.namespaces.append(Namespace(tensor, path, vars(tensor)))

    def _visit_class(
        self, cls: type, ignored_names: set[str], is_instantiated: bool = False
    ) -> None:
        for base in cls.__mro__:
            if is_opaque(base.__module__):
                continue
            path, attributes = _get_qualified_name(base), vars(base)
            if is_instantiated and not is_trusted(base.__module__) and "__init__" in attributes:
                self._enqueue(path, "__init__", attributes["__init__"])
            if (key := (id(base), "")) in self._lookups:
                continue
            self._lookups.add(key)
            self.objects[id(base)], self.paths[id(base)] = base, path
            if not is_trusted(base.__module__):
                special_names = {name for name in attributes if name.startswith("__")}
                self._names |= special_names - _UNUSED_SPECIAL_METHODS
            ignored = _UNUSED_SPECIAL_METHODS | ignored_names
            self.namespaces.append(Namespace(base, path, attributes, ignored))

    def _visit_function(self, path: str, function: FunctionType) -> None:
        if (uncompiled := get_uncompiled_function(function)) is not None:
            self._enqueue(path, "uncompiled", uncompiled)
            return
        code, namespace = function.__code__, function.__globals__
        module_name = namespace.get("__name__") or "__main__"
        is_user_code = not is_trusted(module_name) and not is_opaque(module_name)
        if function is os.getenv:
            self._enqueue("os", "environ", os.environ)
        if module_name == parametrize.__name__:
            self._guard_lookup(namespace, "_cache_enabled")
            return  # a getter's closure has the module only as the key of that cache
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                self._enqueue(path, name, cell.cell_contents)
                if is_user_code:
                    self.objects[id(cell)], self.paths[id(cell)] = cell, f"{path}.{name}"
                    self.identity_readers.append(partial(getattr, cell, "cell_contents"))
        if is_opaque(module_name):
            return
        summary = summarize_code(code)
        self.description[path] += summary.digest
        self._names |= summary.attribute_names
        for name in ("__defaults__", "__kwdefaults__"):
            self._enqueue(path, name, getattr(function, name))
        if is_user_code:
            self.user_code.append(summary)
            for name in ("__code__", "__defaults__"):
                self.identity_readers.append(partial(getattr, function, name))
            self.function_globals[id(namespace)] = namespace
            self._names |= summary.stored_names  # the caller may read them
            self.namespaces.append(Namespace(function, path, vars(function)))
            if impure_name := find_impure_call(summary, namespace):
                self._reject(f"{function.__qualname__} calls {impure_name}")
        for name in sorted(summary.global_names & namespace.keys()):
            self._guard_lookup(namespace, name)
            self._visit_global(f"{module_name}.{name}", namespace[name], summary, is_user_code)
        for name in sorted(summary.imported_names):
            for imported_name in dict.fromkeys([name, f"{namespace.get('__package__')}.{name}"]):
                if module := sys.modules.get(imported_name):
                    self._visit_global(imported_name, module, summary, is_user_code)

    def _visit_global(
        self, path: str, value: object, code: CodeSummary, is_user_code: bool, depth: int = 0
    ) -> None:
        """A library's attributes are dependencies only for the function that imports it."""
        if not isinstance(value, ModuleType) or not is_opaque(value.__name__):
            if is_user_code and is_impure(value):
                self._reject(f"it reads {path}")
            self._queue.append((path, value))
        # `torch.export` patches `math`, and the names in `sys` are not settings.
        elif value.__name__ not in ("math", "sys") and depth < 3:
            attributes = vars(value)
            for name in sorted(code.attribute_names & attributes.keys()):
                self._guard_lookup(attributes, name)
                if is_user_code or isinstance(attributes[name], ModuleType | FunctionType):
                    child_path = f"{value.__name__}.{name}"
                    self._visit_global(child_path, attributes[name], code, is_user_code, depth + 1)

    def _visit_object(self, path: str, value: Any) -> None:
        cls = type(value)
        if issubclass(cls, dict | MappingProxyType):
            self.containers += [value.keys(), value.values(), _SEPARATOR]
            for index, (key, item) in enumerate(value.items()):
                self._enqueue(path, key if type(key) in (str, int, bytes) else index, item)
        elif issubclass(cls, tuple | list | deque | set | frozenset):
            if not issubclass(cls, tuple | frozenset):
                self.containers += [value, _SEPARATOR]
            items = sorted(value, key=repr) if issubclass(cls, set | frozenset) else value
            for index, item in enumerate(items):
                self._enqueue(path, index, item)
        if is_stateless(cls):
            return
        self._visit_class(cls, set())
        self.instances.append(value)
        slot_names = copyreg._slotnames(cls)  # type: ignore[attr-defined]
        namespaces = [Namespace(value, path, _SlotView(value, slot_names))] if slot_names else []
        with suppress(AttributeError):
            namespaces.append(Namespace(value, path, object.__getattribute__(value, "__dict__")))
        if not namespaces and not is_opaque(cls.__module__) and not hasattr(cls, "__slots__"):
            self._reject(f"{path} is a {cls.__name__}, whose state is not visible to Python")
        for namespace in namespaces:
            if has_opaque_methods(cls):
                self._names.update(namespace.attributes)
            self.namespaces.append(namespace)


class _SlotView(Mapping[str, object]):
    def __init__(self, owner: object, names: Sequence[str]) -> None:
        self._owner, self._names = owner, names

    def __getitem__(self, name: str) -> object:
        try:
            return object.__getattribute__(self._owner, name)
        except AttributeError:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _get_qualified_name(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    named = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def _hash_buffer(buffer: Buffer) -> str:
    view = memoryview(buffer)
    return f"{view.format}{view.shape}{xxhash.xxh3_128_hexdigest(view.tobytes())}"
