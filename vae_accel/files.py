"""File checksums, and atomic writes of files and directories."""

import errno
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

STAGING_PREFIX = ".vae-accel-partial-"
_METADATA_PREFIXES = ("._", STAGING_PREFIX)
_METADATA_NAMES = {".ds_store", ".directory", "desktop.ini", "ehthumbs.db", "icon\r", "thumbs.db"}


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def is_metadata(path: Path) -> bool:
    """Whether `path` is a file manager's by-product, or one of our staging directories."""
    if path.name.lower() in _METADATA_NAMES or path.name.startswith(_METADATA_PREFIXES):
        return path.name.startswith(STAGING_PREFIX) or not path.is_dir()
    return False


def is_empty_directory(path: Path) -> bool:
    """Whether `path` is a directory that contains only metadata."""
    return path.is_dir() and all(map(is_metadata, path.iterdir()))


@contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """Yield a temporary directory on the filesystem where `target` will be."""
    target = target.resolve()
    # An existing directory may be a mount point, or have a read-only parent.
    parent = target if target.is_dir() else target.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=parent) as directory:
        yield Path(directory)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path for a new file or directory, which is published if nothing raises."""
    with staging_folder(target) as directory:
        yield (source := directory / (target.resolve().name or "output"))
        publish(source, target)


def publish(source: Path, target: Path) -> None:
    """Flush `source` and rename it to `target`, following symbolic links in `target`.

    An existing directory must be empty, and receives the entries of `source` one by one. Replacing
    it would fail on Windows and at a mount point, and would unlink a process's working directory.
    """
    for path in filter(Path.is_file, [source, *source.rglob("*")]):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    target = target.resolve()
    if not (source.is_dir() and target.is_dir()):
        source.replace(target)
        return
    if not is_empty_directory(target):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(target))
    for entry in sorted(source.iterdir()):
        entry.replace(target / entry.name)
    source.rmdir()
