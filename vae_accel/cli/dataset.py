"""Decoding a directory. Threads take a file each, so reading, decoding and writing overlap."""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from tqdm import tqdm

from vae_accel.cache import make_key
from vae_accel.cli.completion_records import OutputTarget
from vae_accel.cli.input_files import find_inputs
from vae_accel.cli.latents import SUFFIXES
from vae_accel.cli.ranks import Ranks, share
from vae_accel.cli.renderer import Renderer
from vae_accel.errors import InputError, summarize
from vae_accel.runtime.dispatcher import MAX_RESIDENT_SHAPES
from vae_accel.torch_state import cpu_threads

# While a third of them decode, the others read, save and checksum.
THREADS = 3 * MAX_RESIDENT_SHAPES


def decode_directory(
    source: Path, out: Path, load: Callable[[], Renderer], overwrite: bool, ranks: Ranks
) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"expected --out to be a directory, since {source} is one, got {out}")
    sizes, ignored = find_inputs(source, out)
    if ranks.rank == 0:
        for path, reason in ignored.items():
            print(f"ignored: {str(path)!r}: {reason}", file=sys.stderr)
    if not sizes:
        raise InputError(f"expected {', '.join(SUFFIXES)} files in {source}, found none")
    with ranks.joined():
        if len(set(ranks.gather(make_key([*sizes.items()])))) > 1:
            raise InputError(f"expected every rank to find the same files in {source}")
        renderer = load()
        renderer.reader.check_latent_spaces(source / file for file in sizes)
        out.resolve().mkdir(parents=True, exist_ok=True)
        dataset = _Dataset(source, out, sizes, renderer, overwrite, ranks)
        counts = sum(dataset.run(), Counter[str]())
    summary = (
        f"Decoded {counts['decoded']} file(s) to {out}: {counts['frames']} frame(s)."
        f" {counts['skipped']} were there already, and {counts['failed']} failed."
    )
    if ignored:
        summary += f" Ignored {len(ignored)} other path(s)."
    if ranks.rank == 0:
        print(*dataset.reports(), summary, sep="\n\n", flush=True)
        if counts["failed"]:
            sys.exit(1)


class _Dataset:
    def __init__(
        self,
        source: Path,
        out: Path,
        sizes: dict[Path, int],
        renderer: Renderer,
        overwrite: bool,
        ranks: Ranks,
    ) -> None:
        self._source, self._out, self._sizes = source, out, sizes
        self._renderer, self._settings_hash = renderer, renderer.hash_settings()
        self._resolved_inputs = {(source / file).resolve() for file in sizes}
        self._overwrite, self._ranks = overwrite, ranks
        self._names = Counter(file.with_suffix("") for file in sizes)
        if renderer.kind == "png":
            self._names.update({parent for file in sizes for parent in file.parents})
        self._lock, self._stopped, self._built = threading.Lock(), threading.Event(), False
        self._building = threading.Lock()
        self._bar = tqdm(
            total=sum(sizes.values()), unit="B", unit_scale=True, disable=ranks.rank > 0
        )

    def run(self) -> list[Counter[str]]:
        """Each rank's counts."""
        files = iter(share(self._sizes, self._ranks.count)[self._ranks.rank])

        def work(_: int) -> Counter[str]:
            try:
                return sum(map(self._attempt, files), Counter[str]())
            except CancelledError:  # by another thread, which has the reason
                return Counter()

        # Beside a GPU, each thread's OpenMP workers would only spin on the encoders' cores.
        helpers = cpu_threads(1) if self._renderer.uses_gpu else nullcontext()
        with self._bar, helpers, ThreadPoolExecutor(THREADS) as pool:
            try:
                counts = sum(pool.map(work, range(THREADS)), Counter[str]())
            finally:
                self._stopped.set()
            rank_counts = self._ranks.gather(counts, self._show)
            self._show()
            return rank_counts

    def reports(self) -> list[object]:
        return [self._renderer.decode.report] if self._built else []

    def _attempt(self, file: Path) -> Counter[str]:
        left = self._sizes[file]

        def advance(part: float) -> None:
            nonlocal left
            if self._stopped.is_set():
                raise CancelledError
            amount = min(left, int(part * self._sizes[file]))
            left -= amount
            self._show(amount)

        try:
            counts = self._decode(file, advance)
        except Exception as error:
            if self._stopped.is_set():
                raise
            counts = Counter(failed=1)
            tqdm.write(f"error: {str(file)!r}: {summarize(error)}", sys.stderr)
        advance(1)
        return counts

    def _decode(self, file: Path, advance: Callable[[float], None]) -> Counter[str]:
        name, renderer = file.with_suffix(""), self._renderer
        if not (self._source / file).is_file():
            raise InputError("expected a regular file, or a symbolic link to one")
        target = OutputTarget(self._out, name, renderer.kind)
        input_hash = renderer.hash_input(self._source / file, self._settings_hash)
        with target.acquire_lock():
            if target.is_complete(input_hash):
                return Counter(skipped=1)
            if self._names[name] > 1:
                raise InputError(f"another input's output would be named {name} too; rename one")
            if target.file in self._resolved_inputs:
                raise InputError(f"its output would replace the input {target.file}")
            latents = renderer.read(self._source / file)
            total = max(1, latents.shape[:2].numel())
            with target.write_output(
                input_hash, renderer.is_directory(latents), self._overwrite
            ) as path:
                self._build()
                frames = renderer.write(latents, path, lambda count: advance(count / total))
        return Counter(decoded=1, frames=frames)

    def _build(self) -> None:
        """On the first good file of all, so that every rank and every run calibrates alike."""
        with self._building:
            for file in () if self._built else self._sizes:
                try:
                    self._renderer.build(self._renderer.read(self._source / file))
                except InputError as error:
                    failure = error
                    continue
                except BaseException:  # no other file would fare better
                    self._stopped.set()
                    raise
                self._built = True
                return
            if not self._built:
                self._stopped.set()
                raise failure

    def _show(self, amount: int = 0) -> None:
        with self._lock:
            self._bar.update(self._ranks.advance(amount) - self._bar.n)
