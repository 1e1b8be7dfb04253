"""Builds and verdicts on disk: locked, atomic, checksummed and private to the user."""

import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from vae_accel.errors import summarize
from vae_accel.files import checksum, publish
from vae_accel.signing import has_signature, is_private, sign_directory, verify_directory

logger = logging.getLogger(__name__)

_OURS = re.compile(r"[0-9a-f]{32}\.(entry|partial)")
_CHECKSUMS, _RECORD = "checksums.json", "record.json"
_LOCK_SECONDS = 3600

type Record = dict[str, Any]


def make_key(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


@dataclass
class Entry:
    """A stored folder with its record, or an empty one to fill. Setting `record` stores it."""

    folder: Path
    record: Record | None = None


@dataclass(frozen=True)
class Listing:
    key: str
    label: str
    size: int
    last_used: float


class Cache:
    def __init__(self, root: Path, max_bytes: int = 0) -> None:
        self.root, self.max_bytes = root, max_bytes
        self._warned = False

    @contextmanager
    def open(self, key: str) -> Iterator[Entry]:
        """Hold the key's lock. Where the cache cannot be written, the entry is a temporary one."""
        stored, partial = self.root / f"{key}.entry", self.root / f"{key}.partial"
        with ExitStack() as stack:
            try:
                self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(self._lock(key, _LOCK_SECONDS))
                entry = _load_entry(stored, stack)
                if entry is None:
                    shutil.rmtree(partial, ignore_errors=True)
                    partial.mkdir(mode=0o700)
                    stack.callback(shutil.rmtree, partial, ignore_errors=True)
                    # Another user could change files in `partial` before they were signed.
                    entry = Entry(partial if is_private(partial) else _make_temporary(stack))
                else:
                    stored.touch()
                is_new = entry.record is None
            except OSError as error:
                self._warn(error)
                entry, is_new = _load_entry(stored, stack) or Entry(_make_temporary(stack)), False
            yield entry
            if is_new and entry.record is not None:
                self._store(key, entry)

    def recall(self, key: str) -> Record | None:
        with ExitStack() as stack:
            entry = _load_entry(self.root / f"{key}.entry", stack)
        return None if entry is None else entry.record

    def remember(self, key: str, record: Record) -> None:
        self.remove(key)
        with suppress(OSError), self.open(key) as entry:
            entry.record = record

    def entries(self) -> list[Listing]:
        """Our entries, least recently used first."""
        found = []
        for folder in self.root.glob("*"):
            if _OURS.fullmatch(folder.name):
                with suppress(OSError):  # removed by another process meanwhile
                    size = sum(path.stat().st_size for path in folder.rglob("*"))
                    found.append(Listing(folder.stem, _label(folder), size, folder.stat().st_mtime))
        return sorted(found, key=lambda listing: listing.last_used)

    def prune(self, max_bytes: int, keep: str | None = None) -> list[Listing]:
        """Remove the least recently used entries down to a size, and return them."""
        entries, removed = self.entries(), []
        excess = sum(listing.size for listing in entries) - max_bytes
        for listing in entries:
            if (excess > 0 or not max_bytes) and listing.key != keep and self.remove(listing.key):
                excess -= listing.size
                removed.append(listing)
        return removed

    def remove(self, key: str) -> bool:
        """Remove an entry, unless it is in use."""
        if not self.root.is_dir():
            return False
        try:
            with self._lock(key, 0):
                for suffix in ("entry", "partial"):
                    with suppress(FileNotFoundError):
                        shutil.rmtree(self.root / f"{key}.{suffix}")
        except OSError:
            return False
        return True

    def _lock(self, key: str, seconds: float) -> FileLock:
        return FileLock(self.root / f"{key}.lock", timeout=seconds, mode=0o600)

    def _store(self, key: str, entry: Entry) -> None:
        stored, partial = self.root / f"{key}.entry", self.root / f"{key}.partial"
        try:
            (entry.folder / _RECORD).write_text(json.dumps(entry.record))
            checksums = _checksums(entry.folder)
            (entry.folder / _CHECKSUMS).write_text(json.dumps(checksums))
            if entry.folder != partial:
                sign_directory(entry.folder, stored.name)
                _copy_files(entry.folder, partial)
            shutil.rmtree(stored, ignore_errors=True)
            publish(partial, stored)
        except OSError as error:
            self._warn(error)
            return
        # Only a build prunes. The small records that follow it must not evict it.
        if self.max_bytes and len(checksums) > 1:
            self.prune(self.max_bytes, keep=key)

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            logger.warning("Cannot cache builds in %s (%s)", self.root, summarize(error))
        self._warned = True


def _load_entry(stored: Path, stack: ExitStack) -> Entry | None:
    """Return the entry if it is intact and this user wrote it, since an engine is native code.

    Where ownership does not show that, a signature does. It is verified on a private copy, which
    lasts as long as `stack`, so that nobody can change the files before they are loaded.
    """
    try:
        directory = stored
        if not is_private(stored):
            if not has_signature(stored):
                return None
            _copy_files(stored, directory := _make_temporary(stack))
            if not verify_directory(directory, stored.name):
                return None
        if _checksums(directory) != json.loads((directory / _CHECKSUMS).read_text()):
            return None
        return Entry(directory, json.loads((directory / _RECORD).read_text()))
    except (OSError, ValueError):
        return None


def _make_temporary(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory()))


def _copy_files(source: Path, target: Path) -> None:
    """Unlike `shutil.copytree`, this leaves the mode of `target` and of each directory private."""
    for path in sorted(source.rglob("*")):
        copy = target / path.relative_to(source)
        if path.is_symlink():
            raise OSError(f"expected no symbolic link in a cache entry, got {path}")
        if path.is_dir():
            copy.mkdir(mode=0o700)
        else:
            shutil.copyfile(path, copy)


def _checksums(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path != folder / _CHECKSUMS)
    return {str(path.relative_to(folder)): checksum(path) for path in files if not path.is_dir()}


def _label(folder: Path) -> str:
    try:
        return str(json.loads((folder / _RECORD).read_text())["label"])
    except (OSError, ValueError, LookupError, TypeError):
        return "unfinished or damaged"
