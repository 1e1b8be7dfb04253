"""Authentication of directories on filesystems whose ownership does not identify the writer."""

import hashlib
import hmac
import json
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

_SIGNATURE = "signature"
_SECRET_BYTES = 32


def is_private(path: Path) -> bool:
    """Whether the filesystem reports that only this user can write to `path`."""
    if os.name != "posix":
        return True
    status = path.lstat()
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def sign_directory(directory: Path, context: str) -> None:
    """Add a signature of the files and `context`. Raise `OSError` if there is no secret."""
    (directory / _SIGNATURE).write_bytes(_compute_signature(directory, context))


def has_signature(directory: Path) -> bool:
    return (directory / _SIGNATURE).is_file()


def verify_directory(directory: Path, context: str) -> bool:
    """Whether this user signed these files for `context`. Removes the signature file."""
    signature = (directory / _SIGNATURE).read_bytes()
    (directory / _SIGNATURE).unlink()
    return hmac.compare_digest(signature, _compute_signature(directory, context))


def _compute_signature(directory: Path, context: str) -> bytes:
    digests = {}
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            digests[str(path.relative_to(directory))] = hashlib.file_digest(
                file, "sha256"
            ).hexdigest()
    message = json.dumps([context, digests], sort_keys=True).encode()
    return hmac.digest(_load_secret(), message, "sha256")


def _load_secret() -> bytes:
    """From the first location with reliable ownership. The home directory may be a mount too."""
    state_directory = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    for directory in (
        Path(state_directory) / "vae_accel",
        Path(tempfile.gettempdir()) / f"vae_accel-{os.geteuid()}",
    ):
        with suppress(OSError, RuntimeError):  # the second if there is no home directory
            directory = directory.expanduser()
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if is_private(directory):
                return _read_or_create_secret(directory / "cache.key")
    raise PermissionError("no directory is private to this user, so entries cannot be signed")


def _read_or_create_secret(path: Path) -> bytes:
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=path.parent) as file, suppress(FileExistsError):
            file.write(secrets.token_bytes(_SECRET_BYTES))
            file.flush()
            path.hardlink_to(file.name)  # atomic, and the first of concurrent processes wins
    secret = path.read_bytes()
    if len(secret) != _SECRET_BYTES or not is_private(path) or path.stat().st_mode & 0o077:
        raise PermissionError(f"expected {path} to hold {_SECRET_BYTES} private bytes")
    return secret
