"""`vae-accel cache`."""

from datetime import datetime
from pathlib import Path

from tabulate import tabulate

from vae_accel.cache import Cache, Listing
from vae_accel.settings import cache_directory


def describe(folder: Path | None) -> str:
    cache = Cache(cache_directory(folder))
    entries = cache.entries()
    rows = [
        (
            e.key[:12],
            e.size / 2**20,
            f"{datetime.fromtimestamp(e.last_used):%Y-%m-%d %H:%M}",
            e.label,
        )
        for e in entries
    ]
    headers = ("key", "MiB", "last used", "holds")
    table = f"{tabulate(rows, headers, floatfmt='.1f', disable_numparse=[0])}\n\n" if rows else ""
    return f"{table}{_total(entries)} in {cache.root}"


def shrink(folder: Path | None, max_bytes: int) -> str:
    cache = Cache(cache_directory(folder))
    return f"Removed {_total(cache.prune(max_bytes))} from {cache.root}"


def _total(entries: list[Listing]) -> str:
    return f"{len(entries)} entries, {sum(entry.size for entry in entries) / 2**20:.1f} MiB"
