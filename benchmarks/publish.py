"""Write the figures in benchmarks/results into the README and the manual."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tabulate import tabulate

type Result = dict[str, Any]

ROOT = Path(__file__).parent.parent
_REGION = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_PEERS = {
    "eager-peer": "Eager bf16",
    "tuned-compile": "Tuned compile",
    "stock-engine": "Stock TensorRT",
    "fastvae": "fastvae",
}
_OURS = "no-tensorrt"
_NOTHING = "No result is recorded."


def table(rows: list[Any], headers: Any, digits: str | list[str] = ".2f") -> str:
    return tabulate(rows, headers, "github", floatfmt=digits)


def headline_times(results: list[Result]) -> dict[str, dict[str, float]]:
    """For each model with a peer in the same run, each contender's time for one clip."""
    found = {}
    for result in results:
        models: dict[str, dict[str, float]] = {}
        for row in result.get("rows", ()):  # a contender's first case is its smallest
            models.setdefault(row["model"], {}).setdefault(row["contender"], row["ms"])
        for model, times in models.items():
            if _OURS in times and times.keys() & _PEERS:
                found[model] = times
    return found


def lead(times: dict[str, float]) -> float:
    return min(ms for name, ms in times.items() if name in _PEERS) / times[_OURS]


def headline(results: list[Result]) -> str:
    rows = [
        [model, *map(times.get, _PEERS), times[_OURS], f"{lead(times):.2f}x"]
        for model, times in headline_times(results).items()
    ]
    if not rows:
        return "No comparison on a GPU is recorded yet, so there is no figure to quote."
    headers = ["ms a call", *_PEERS.values(), "vae_accel", "Over the best peer"]
    devices = " and ".join(dict.fromkeys(r["machine"]["device"] for r in results if "rows" in r))
    chart = "![Speed over the best peer](docs/speed.svg)"
    return f"{chart}\n\nOn {devices}, with seeded weights:\n\n{table(rows, headers)}"


def draw(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    leads = {model: lead(times) for model, times in headline_times(results).items()}
    figure = Figure((9, 1 + 0.35 * len(leads)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh([*leads], [*leads.values()]), fmt="%.2fx", padding=3)
    axes.axvline(1, color="black")
    axes.set(xlabel="Speed over the best peer in the same run", xmargin=0.12)
    axes.invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


def decoders(result: Result) -> str:
    columns = ["model", "contender", "backend", "frames", "batch", "ms_a_frame", "error", "psnr"]
    columns += ["peak_mib", "ready_s", "ready_cached_s"]
    rows = [[row.get(key) for key in columns] for row in result["rows"]]
    digits = [""] * 5 + [".2f", ".2e", ".1f", ".0f", ".1f", ".1f"]
    return table(rows, [key.replace("_", " ") for key in columns], digits)


def pushes(result: Result) -> str:
    rows = [
        (name, row["median_ms"], row["p99_ms"], row["levels_off"])
        for name, row in result["pushes"].items()
    ]
    return table(rows, ("Contender", "Median, ms", "99th percentile, ms", "RMS error, levels"))


def interfaces(result: Result) -> str:
    return table(result["interfaces"], ("What", "ms", "Beside", "ms"))


def folders(result: Result) -> str:
    jobs = [
        (what, ms, decoding, writing, ms / max(decoding, writing) - 1)
        for what, ms, decoding, writing in result["folders"]
    ]
    headers = ("What", "ms", "Decoding alone", "Writing alone", "Over the slower")
    return table(jobs, headers, ["", ".0f", ".0f", ".0f", ".0%"])


def environments(result: Result) -> str:
    columns = ("environment", "model", "backend", "ms", "baseline", "baseline_ms", "error")
    rows = [[row.get(key) for key in columns] for row in result["environments"]]
    headers = ("Environment", "Model", "Backend", "ms", "Baseline", "ms", "Error")
    return table(rows, headers, ["", "", "", ".2f", "", ".2f", ".1e"])


def scaling(result: Result) -> str:
    gpu, ms, formats = (result["scaling"][key] for key in ("gpu", "ms_a_frame", "formats"))
    costs = [(kind, cost["core_ms"], cost["bytes"] / 1e3) for kind, cost in formats.items()]
    needs = [
        [count, round(count * 1e3 / ms)]
        + [f"{count * core / ms:.1f} cores, {count * kb / ms:,.1f} MB/s" for _, core, kb in costs]
        for count in (1, 8, 64)
    ]
    return (
        f"{table(costs, ('Measured', 'Core ms a frame', 'kB a frame'), '.1f')}\n\n"
        f"On paper, for {gpu}, at {ms} ms a frame:\n\n"
        f"{table(needs, ['GPUs', 'Frames a second', *(f'{kind} needs' for kind in formats)])}"
    )


def decodes(result: Result) -> str:
    tally = {"right": 0, "wrong": 0} | result["decodes"]
    rounds = result["memory_by_round"]
    rows = [(key.replace("_mib", ", MiB"), *(r[key] for r in rounds)) for key in rounds[0]]
    counts = ", ".join(f"{count:,} {name}" for name, count in tally.items())
    return f"Decodes: {counts}.\n\n{table(rows, ['After round', *range(1, len(rounds) + 1)])}"


_SECTIONS: dict[str, Callable[[Result], str]] = {
    "rows": decoders,
    "pushes": pushes,
    "interfaces": interfaces,
    "folders": folders,
    "environments": environments,
    "scaling": scaling,
    "decodes": decodes,
}


def filled(text: str, results: list[Result]) -> str:
    """A region is named `headline`, or after the key that its kind of result file has."""

    def region(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        if name == "headline":
            return f"{start}{headline(results)}\n{end}"
        parts = [
            f"{', '.join(f'{k} {v}' for k, v in r['machine'].items()).removeprefix('device ')}:"
            f"\n\n{_SECTIONS[name](r)}"
            for r in results
            if name in r
        ]
        return f"{start}{'\n\n'.join(parts) or _NOTHING}\n{end}"

    return _REGION.sub(region, text)


def recorded() -> list[Result]:
    return [json.loads(p.read_text()) for p in sorted(ROOT.glob("benchmarks/results/*.json"))]


def pages() -> list[Path]:
    return [ROOT / "README.md", *ROOT.glob("docs/*.md")]


if __name__ == "__main__":
    for page in pages():
        page.write_text(filled(page.read_text("utf-8"), recorded()), "utf-8")
    if headline_times(recorded()):
        draw(recorded(), ROOT / "docs" / "speed.svg")
