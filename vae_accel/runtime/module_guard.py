"""Detecting that the decoder is no longer the one that was compiled."""

import ctypes
from itertools import chain
from operator import call

import torch

from vae_accel.runtime.dependencies import Dependencies
from vae_accel.runtime.guard import DecoderChanged, Guard
from vae_accel.runtime.weight_guard import WeightGuard


class ModuleGuard:
    def __init__(self, dependencies: Dependencies) -> None:
        # Most are a module's empty tables, which are faster to test than to iterate over.
        self._empty_containers = [each for each in dependencies.containers if not each]
        self._containers = [*filter(None, dependencies.containers)]
        self._instances = dependencies.instances
        self._identity_readers = dependencies.identity_readers
        self._value_readers = dependencies.value_readers
        self._objects = self._read_objects()  # referenced, so that their ids are not reused
        self._ids, self._values = get_ids(self._objects), [*map(call, self._value_readers)]
        self._weight_guard = WeightGuard([*dependencies.tensors.values()])

    def launch_checksums(self, guard: Guard) -> None:
        """Raise `DecoderChanged`, now or through `guard`."""
        self._weight_guard.launch_checksums(guard)

    def check_objects(self) -> None:
        """Raise `DecoderChanged`."""
        self._weight_guard.check_layouts()
        if (
            any(self._empty_containers)
            or get_ids(self._read_objects()) != self._ids
            or [*map(call, self._value_readers)] != self._values
        ):
            raise DecoderChanged

    def check_now(self, device: torch.device) -> None:
        with Guard("", device) as guard:
            self.launch_checksums(guard)
            self.check_objects()

    def _read_objects(self) -> tuple[object, ...]:
        types, lookups = map(type, self._instances), map(call, self._identity_readers)
        return (*chain.from_iterable(self._containers), *types, *lookups)


def get_ids(items: tuple[object, ...]) -> bytes:
    """Each item's `id`, as the tuple stores them. Calling `is` on each takes twice as long."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)
