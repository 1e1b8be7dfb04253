"""Finding the latent files of a dataset directory."""

from pathlib import Path

from vae_accel.cli.completion_records import RECORD_DIRECTORY, OutputTarget
from vae_accel.cli.latents import SUFFIXES
from vae_accel.cli.renderer import FORMATS
from vae_accel.errors import InputError
from vae_accel.files import is_metadata


def find_inputs(source: Path, out: Path) -> tuple[dict[Path, int], dict[Path, str]]:
    """Return each input's size, and the reason for each ignored path. Paths are relative."""
    resolved_out = out.resolve()
    if source.resolve().is_relative_to(resolved_out):
        raise InputError(f"expected --out to be a directory that does not hold {source}, got {out}")
    sizes: dict[Path, int] = {}
    ignored: dict[Path, str] = {}
    output_roots: list[Path] = []
    for directory, directory_names, file_names in source.walk(
        on_error=_raise_error, follow_symlinks=True
    ):
        ancestors = {path.resolve() for path in (directory, *directory.parents)}
        if RECORD_DIRECTORY in directory_names:
            output_roots.append(directory)
        names, directory_names[:] = [*directory_names, *file_names], []
        for path in (directory / name for name in names if name != RECORD_DIRECTORY):
            relative_path = path.relative_to(source)
            if is_metadata(path):
                continue
            if path.name.startswith("."):
                ignored[relative_path] = "it is hidden"
            elif root := next((root for root in output_roots if _is_output(root, path)), None):
                ignored[root.relative_to(source)] = "it holds an earlier run's outputs"
            elif path.is_dir():
                if path.resolve() == resolved_out:
                    _check_nested_output_directory(path)
                elif path.resolve() in ancestors:
                    ignored[relative_path] = "it links to a parent directory"
                else:
                    directory_names.append(path.name)
            elif path.suffix.lower() in SUFFIXES:
                sizes[relative_path] = path.stat().st_size if path.exists() else 0
            else:
                ignored[relative_path] = f"expected one of {', '.join(SUFFIXES)}"
    return dict(sorted(sizes.items())), dict(sorted(ignored.items()))


def _is_output(root: Path, path: Path) -> bool:
    """Whether a completion record in `root` describes `path`."""
    if not path.is_relative_to(root):
        return False
    name = path.relative_to(root) if path.is_dir() else path.relative_to(root).with_suffix("")
    return any(
        OutputTarget(root, name, output_format).read_record()[0] == path.resolve()
        for output_format in FORMATS
        if path.is_dir() or path.suffix == f".{output_format}"
    )


def _check_nested_output_directory(out: Path) -> None:
    """`--out` is not searched, so latents in it would be skipped, or replaced by `--overwrite`."""
    if not (out / RECORD_DIRECTORY).is_dir():
        for path in out.rglob("*"):
            if path.suffix.lower() in SUFFIXES and not is_metadata(path):
                raise InputError(f"expected --out to contain no input files, but {path} is one")


def _raise_error(error: OSError) -> None:
    raise error
