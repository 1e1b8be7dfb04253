"""Time vae_accel's back ends beside eager PyTorch, tuned torch.compile and a stock engine."""

import tempfile
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import contender as worker
import torch
import typer
from contender import INDUCTORS_TIMING, OUR_TIMING, Contender
from records import machine, save
from tabulate import tabulate
from tqdm import tqdm
from turns import Turn, release_memory

from vae_accel.backends import get_backend
from vae_accel.errors import summarize
from vae_accel.models.clips import ClipDecoder
from vae_accel.runtime.inputs import pick_device
from vae_accel.settings import BACKENDS
from vae_accel.torch_state import without_tf32

_EVERY_LAYER = {"precision": "fp8", "min_psnr": 20}
CONTENDERS = {
    "eager-peer": Contender("eager", first_timing=None),
    "tuned-compile": Contender("tuned_compile", chunk=1, first_timing=INDUCTORS_TIMING),
    "tuned-compile-8": Contender("tuned_compile", chunk=8, first_timing=INDUCTORS_TIMING),
    "stock-engine": Contender("stock_engine", chunk=1, first_timing=None),
    "fastvae": Contender("fastvae", chunk=1),
    "default": Contender(),
    "no-tensorrt": Contender(options={"use_tensorrt": False}),
    "fp8": Contender(options={"backend": "triton", "precision": "fp8"}),
    "all-fp8": Contender(options={"backend": "triton", **_EVERY_LAYER}),
    "tensorrt-fp8": Contender(
        options={"backend": "tensorrt", **_EVERY_LAYER}, first_timing=None, one_engine=True
    ),
    **{name: Contender(options={"backend": name}, first_timing=None) for name in BACKENDS},
    "triton": Contender(options={"backend": "triton"}),
    "compile": Contender(options={"backend": "compile"}, first_timing=INDUCTORS_TIMING),
}
_CHECKED_FRAMES = 2
CASES = ["1x1", "8x1", "4x2", "8x2"]
_PAIR = ("tuned-compile", "no-tensorrt")
_OWL = ("cod_yt_v2_dec_dist", "owl_vae_f16_c16", "owl_vae_f16_c16_dec_distill")
_UNTUNED = ("cod_yt_v2:5x9:160", "waypoint_1_base:12x20:128")
_ENGINES = ("stock-engine", "tensorrt", "tensorrt-fp8")
# The manual's figures: models, contenders and cases.
SUITES = {
    "base": [
        (["cod_yt_v2"], ["no-tensorrt"], [*CASES, "8x8"]),
        (["cod_yt_v2"], ["eager-peer", "tuned-compile", "tuned-compile-8"], CASES),
        (["cod_yt_v2"], [*_ENGINES, "fp8"], ["1x1"]),
    ],
    "family": [(_OWL + _UNTUNED, _PAIR, ["1x1"])],
    "images": [
        (["sd_vae"], [*_ENGINES, "eager-peer", *_PAIR, "fp8", "all-fp8"], ["1x1"]),
        (["taesd", "sana_dc_ae", "flux_vae", "flux_vae:152x104"], ["eager-peer", *_PAIR], ["1x1"]),
    ],
    "videos": [
        (["wan_2_1:60x104"], ["eager-peer", "fastvae", "no-tensorrt", "all-fp8"], ["5x1"]),
        (["wan_2_2:44x80"], ["fastvae", *_PAIR], ["5x1"]),
        (["qwen_image"], _PAIR, ["1x1"]),
    ],
}
COLUMNS = {
    "model": "model",
    "frames": "frames",
    "batch": "batch",
    "contender": "contender",
    "backend": "ran",
    "ms": "ms",
    "frames_a_second": "frames/s",
    "peak_mib": "peak MiB",
    "error": "error",
    "ready_s": "ready, s",
    "ready_cached_s": "cached, s",
}


def main(
    model: Annotated[list[str] | None, typer.Option(help="NAME[:HxW[:WIDTH]]; may repeat.")] = None,
    only: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(CONTENDERS)}.")] = None,
    case: Annotated[list[str] | None, typer.Option(help="FRAMESxBATCH; may repeat.")] = None,
    suite: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(SUITES)}.")] = None,
    parallel: Annotated[bool, typer.Option(help="Build all but the first side by side.")] = False,
    out: Path = Path("benchmark.json"),
) -> None:
    """Time vae_accel's back ends beside eager PyTorch, tuned torch.compile and a stock engine."""
    for flag, given, known in [("--only", only, CONTENDERS), ("--suite", suite, SUITES)]:
        if unknown := set(given or ()) - set(known):
            raise typer.BadParameter(f"{flag} takes {', '.join(known)}, got {', '.join(unknown)}")
    if suite:
        plan = [part for name in suite for part in SUITES[name]]
    else:
        usual = "cod_yt_v2" if pick_device().type == "cuda" else "tiny"
        plan = [(model or [usual], only or [*filter(_can_run, CONTENDERS)], case or CASES)]
    entries = [(*pair, cases) for specs, names, cases in plan for pair in product(specs, names)]
    models = [*dict.fromkeys(spec for spec, _, _ in entries)]
    results: dict[str, Any] = {
        "machine": machine(),
        "parallel": parallel,
        "rows": [],
        "failures": {},
    }

    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        runs = [
            stack.enter_context(Run(*entry, root / str(i), alone=not (parallel and i)))
            for i, entry in enumerate(entries)
        ]
        references = {
            spec: _reference(spec, length)
            for spec, length in {r.model: r.length for r in runs}.items()
        }
        if parallel:
            _build_side_by_side(runs)
        # From here on only one process works at a time.
        for run in tqdm(runs, desc="timing"):
            try:
                results["rows"] += run.measure(references[run.model])
            except Exception as error:
                results["failures"][f"{run.model} {run.name}"] = summarize(error)
            run.close()
            save(results, out)

    rows = sorted(
        results["rows"], key=lambda r: (models.index(r["model"]), r["batch"], r["frames"])
    )
    formats = ("",) * 5 + (".2f", ".1f", ".0f", ".1e", ".1f", ".1f")
    print(
        tabulate(
            [[row.get(key) for key in COLUMNS] for row in rows],
            list(COLUMNS.values()),
            floatfmt=formats,
        )
    )
    for name, reason in results["failures"].items():
        print(f"{name} failed: {reason}")
    raise typer.Exit(1 if results["failures"] else 0)


class Run:
    """A contender's process, and maybe a second one that starts from the first one's cache."""

    def __init__(self, model: str, name: str, cases: list[str], scratch: Path, alone: bool) -> None:
        self.model, self.name, self.contender = model, name, CONTENDERS[name]
        self._cases = [tuple(map(int, text.split("x"))) for text in cases]
        self.length, self.turn = self._cases[0][0], Turn()
        self.alone = alone or name == "fastvae"  # which times kernels from the start
        scratch.mkdir()
        count = 2 if alone and not (self.contender.peer or self.contender.one_engine) else 1
        start = (get_context("spawn"), worker.warm_up, (model, scratch, self.turn))
        self._processes = [ProcessPoolExecutor(1, *start) for _ in range(count)]
        self._started = [process.submit(int) for process in self._processes]
        self._prepared: Future[dict[str, Any]] | None = None

    def prepare(self) -> Future[dict[str, Any]]:
        self._prepared = self._prepared or self._processes[0].submit(
            worker.prepare, self.contender, self.length, self.alone
        )
        return self._prepared

    def wait_until_idle(self) -> None:
        self.prepare().add_done_callback(lambda _: self.turn.awaited.set())
        self.turn.awaited.wait()

    def measure(self, reference: torch.Tensor) -> list[dict[str, Any]]:
        for started in self._started:
            started.result()
        self.turn.given.set()
        common = {"model": self.model, "contender": self.name} | self.prepare().result()
        first, *again = self._processes
        rows = [
            {"frames": frames, "batch": clips}
            | first.submit(worker.measure, frames, clips, reference).result()
            for frames, clips in self._cases
            if self.contender.takes(frames * clips)
        ]
        for process in again:
            cached = process.submit(worker.prepare, self.contender, self.length, True).result()
            common |= {"ready_cached_s": cached["ready_s"], "from_cache": cached["from_cache"]}
        report = {} if self.contender.peer else first.submit(worker.describe).result()
        return [common | row | (report if i == 0 else {}) for i, row in enumerate(rows)]

    def close(self) -> None:
        self.turn.given.set()
        for process in self._processes:
            process.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _build_side_by_side(runs: list[Run]) -> None:
    """Ours time their kernels one after another, while the peers go on compiling."""
    for run in runs:
        run.prepare()
    ours = [run for run in runs if run.contender.first_timing == OUR_TIMING and not run.alone]
    for run in ours:
        run.wait_until_idle()
    for run in tqdm(ours, desc="tuning"):
        run.turn.given.set()
        run.prepare().exception()
    for run in tqdm(runs, desc="building"):
        run.wait_until_idle()


def _can_run(name: str) -> bool:
    backend = "tensorrt" if name == "stock-engine" else CONTENDERS[name].options.get("backend")
    if name == "fastvae":  # which only takes Wan
        return False
    return backend is None or get_backend(backend).why_unavailable(pick_device()) is None


def _reference(spec: str, length: int) -> torch.Tensor:
    decoder, shape = worker.load_model(spec)
    decoder = decoder.float()
    with without_tf32():
        if isinstance(decoder, ClipDecoder):
            frames = decoder(worker.seeded_latents(1, length, shape).float())[0].cpu()
        else:
            latents = worker.seeded_latents(1, _CHECKED_FRAMES, shape)[0].float()
            frames = torch.cat([decoder(latent[None]) for latent in latents]).cpu()
    del decoder
    release_memory()
    return frames


if __name__ == "__main__":
    typer.run(main)
