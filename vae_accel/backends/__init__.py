"""The back ends, each imported only when it is asked for."""

from importlib import import_module

from vae_accel.backends.protocol import Backend


def get_backend(name: str) -> Backend:
    return import_module(f"{__name__}.{name}").BACKEND  # type: ignore[no-any-return]
