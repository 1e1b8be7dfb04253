"""The globals, closures and class attributes that a copy of the decoder shares with the caller."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import is_not
from types import CellType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vae_accel.errors import CaptureError
from vae_accel.runtime.dependencies import MISSING, Dependencies
from vae_accel.tensors import digest

type Undo = Callable[[], bool]
"""Restores one value, and returns whether it had changed."""


class SharedState:
    def __init__(self, original: Dependencies, clone: Dependencies) -> None:
        shared_ids = clone.objects.keys() & original.objects.keys()
        self._objects = [(clone.paths[key], clone.objects[key]) for key in shared_ids]
        self._namespaces = [
            *(
                (each.owner, each.attributes)
                for each in clone.namespaces
                if id(each.owner) in shared_ids
            ),
            *((None, namespace) for namespace in clone.function_globals.values()),
        ]
        self._stored_names = {name for code in clone.user_code for name in code.stored_names}
        self._mutates_containers = any(code.mutates_containers for code in clone.user_code)
        for path, value in self._objects:
            if issubclass(type(value), nn.Module) and (value._parameters or value._buffers):
                raise CaptureError(f"the decoder cannot be copied (a copy would still run {path})")

    @contextmanager
    def preserve_values(self) -> Iterator[None]:
        """Undo the writes of a copy that runs inside, and raise `CaptureError` if there were any.

        Only what the decoder's code is able to write is restored, so that a setting that another
        thread changes meanwhile is kept.
        """
        undo_steps = [*self._list_undo_steps()]
        try:
            yield
        finally:
            restored_names = [name for name, undo in undo_steps if undo()]
            for _, value in self._objects:
                if type(value).__name__ == "_lru_cache_wrapper":
                    value.cache_clear()  # it would keep the fake tensors of a trace
        if restored_names:
            raise CaptureError(f"the decoder writes to {min(restored_names)}")

    def _list_undo_steps(self) -> Iterator[tuple[str, Undo]]:
        for owner, attributes in self._namespaces:
            for name in self._stored_names:
                value = attributes.get(name, MISSING)
                yield name, partial(_undo_store, owner, attributes, name, value)
        for path, value in self._objects:
            if type(value) is CellType and path.rpartition(".")[2] in self._stored_names:
                yield path, partial(_undo_cell_write, value, value.cell_contents)
            elif self._mutates_containers and issubclass(type(value), dict | list | set | deque):
                yield path, partial(_undo_mutation, value, _list_items(value))
            elif self._mutates_containers and issubclass(type(value), Tensor):
                yield path, partial(_undo_tensor_write, value, value.detach().clone())
            elif self._mutates_containers and issubclass(type(value), np.ndarray):
                yield path, partial(_undo_array_write, value, value.copy())


def _undo_store(owner: object, attributes: Any, name: str, value: object) -> bool:
    if attributes.get(name, MISSING) is value:
        return False
    if not isinstance(attributes, dict):
        delattr(owner, name) if value is MISSING else setattr(owner, name, value)
    elif value is MISSING:
        del attributes[name]
    else:
        attributes[name] = value
    return True


def _undo_cell_write(cell: CellType, value: object) -> bool:
    has_changed, cell.cell_contents = cell.cell_contents is not value, value
    return has_changed


def _list_items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _undo_mutation(container: Any, items: list[Any]) -> bool:
    actual_items = _list_items(container)
    if len(actual_items) == len(items) and not any(map(is_not, actual_items, items)):
        return False
    container.clear()
    if isinstance(container, dict):
        key_count = len(items) // 2
        container.update(dict(zip(items[:key_count], items[key_count:], strict=True)))
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
    return True


def _undo_tensor_write(tensor: Tensor, saved: Tensor) -> bool:
    if has_changed := digest(tensor) != digest(saved):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(saved)
    return has_changed


def _undo_array_write(array: Any, saved: Any) -> bool:
    if has_changed := bool(array.tobytes() != saved.tobytes()):
        array[...] = saved
    return has_changed
