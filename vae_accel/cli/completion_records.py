"""The records of which outputs in a directory this command wrote, and from which input.

Their location, keys and hashes are a released format.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from vae_accel.cache import make_key
from vae_accel.errors import InputError
from vae_accel.files import STAGING_PREFIX, checksum, is_metadata, publish

RECORD_DIRECTORY = ".vae-accel"


class OutputTarget:
    """The output of one input: a file, or a directory with the input's name.

    Its record is written before the output is published, so every output has one.
    """

    def __init__(self, output_directory: Path, name: Path, output_format: str) -> None:
        self.file = (output_directory / f"{name}.{output_format}").resolve()
        self._directory = (output_directory / name).resolve()
        self._frame_name = re.compile(rf"\d{{4,}}(_\d{{6,}})?\.{output_format}")
        key = make_key(name.as_posix(), output_format)
        self._record = output_directory / RECORD_DIRECTORY / key[:2] / f"{key}.json"
        self._staging = self._record.with_suffix(".partial")

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        self._record.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._record.with_suffix(".lock")):
            self._remove_staging_directories()  # those of a killed process
            try:
                yield
            finally:
                self._remove_staging_directories()

    def is_complete(self, input_hash: str) -> bool:
        return self.read_record()[1] == input_hash

    def read_record(self) -> tuple[Path, str] | tuple[None, None]:
        """Return the recorded output and its input hash, if that output is unmodified."""
        try:
            record = json.loads(self._record.read_text())
            path = self._directory if record["is_folder"] else self.file
            # A copied dataset has other mtimes, and only then is its content read.
            is_unmodified = record["stamp"] == self._hash_stats(path)
            if is_unmodified or record["checksum"] == self._hash_content(path):
                return path, record["origin"]
        except (OSError, ValueError, LookupError, TypeError):
            pass
        return None, None

    @contextmanager
    def write_output(self, input_hash: str, is_directory: bool, overwrite: bool) -> Iterator[Path]:
        """Yield a path for the output, which is published if nothing raises. Needs the lock."""
        target, previous = self._directory if is_directory else self.file, self.read_record()[0]
        if previous is not None and not overwrite:
            raise InputError(
                f"{previous} is from another model, setting or input;"
                " pass --overwrite to replace it"
            )
        self._check_replaceable(target, previous, is_directory, overwrite)
        yield (output := self._make_staging_directory(target) / "new")
        record = {"origin": input_hash, "is_folder": is_directory}
        record |= {"stamp": self._hash_stats(output), "checksum": self._hash_content(output)}
        staged_record = self._make_staging_directory(self._record) / "record"
        staged_record.write_text(json.dumps(record))
        # Again, since files may have been added during decoding.
        self._check_replaceable(target, previous, is_directory, overwrite)
        target.parent.mkdir(parents=True, exist_ok=True)
        for index, path in enumerate({previous or target, target}):
            if path.exists() and (path == previous or path.is_dir()):
                path.rename(self._make_staging_directory(path) / f"old{index}")
        publish(staged_record, self._record)
        publish(output, target)

    def _check_replaceable(
        self, target: Path, previous: Path | None, is_directory: bool, overwrite: bool
    ) -> None:
        for path in filter(Path.exists, {previous or target, target}):
            if path.is_mount() or Path.cwd().is_relative_to(path):
                raise InputError(f"cannot replace {path}, a mount point or the working directory")
            if path.is_dir():
                recorded = self._list_files(path).values() if path == previous else ()
                if not all(map(is_metadata, {*path.iterdir()}.difference(recorded))):
                    raise InputError(
                        f"{path} holds files that this command did not write; move it away"
                    )
            elif path != previous and (is_directory or not overwrite):
                remedy = "move it away" if is_directory else "pass --overwrite to replace it"
                raise InputError(f"{path} is not what this command wrote; {remedy}")

    def _make_staging_directory(self, target: Path) -> Path:
        """Beside the record, unless a link or a mount puts `target` on another filesystem."""
        parent = next(path for path in target.parents if path.exists())
        is_local = parent.stat().st_dev == self._record.parent.stat().st_dev
        directory = self._staging if is_local else self._get_adjacent_staging(target)
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def _get_adjacent_staging(self, target: Path) -> Path:
        return target.with_name(f"{STAGING_PREFIX}{self._record.stem}")

    def _remove_staging_directories(self) -> None:
        adjacent = map(self._get_adjacent_staging, (self.file, self._directory))
        for directory in {self._staging, *adjacent}:
            shutil.rmtree(directory, ignore_errors=True)

    def _list_files(self, path: Path) -> dict[str, Path]:
        """Other programs add files to a directory, so only names like ours are part of it."""
        if not path.is_dir():
            return {"": path}
        return {file.name: file for file in path.iterdir() if self._frame_name.fullmatch(file.name)}

    def _hash_stats(self, path: Path) -> str:
        stats = {name: file.stat() for name, file in self._list_files(path).items()}
        return make_key({name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()})

    def _hash_content(self, path: Path) -> str:
        return make_key({name: checksum(file) for name, file in self._list_files(path).items()})
