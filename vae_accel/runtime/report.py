"""What ran, how well, and what else was tried."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tabulate import tabulate


@dataclass(frozen=True)
class Attempt:
    backend: str
    precision: str
    variant: str = ""
    milliseconds: float | None = None
    """For one frame."""
    error: float | None = None
    psnr: float | None = None
    layers: Mapping[str, int] = field(default_factory=dict)
    failure: str | None = None

    @property
    def name(self) -> str:
        return f"{self.backend} ({self.variant})" if self.variant else self.backend


@dataclass(frozen=True)
class Report:
    """Of the latent shape decoded last. Until something is built, `backend` is None."""

    backend: str | None = None
    precision: str | None = None
    variant: str = ""
    error: float | None = None
    """Relative L2 against the original in fp32; None where the original itself runs unchecked."""
    psnr: float | None = None
    from_cache: bool = False
    frames_in_flight: int | None = None
    attempts: Sequence[Attempt] = ()
    rewrites: Mapping[str, int] = field(default_factory=dict)
    layers: Mapping[str, int] = field(default_factory=dict)
    """How many of an engine's layers run in each precision."""
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        if self.backend is None:
            return "Nothing is built yet: the first call gives the latents' shape."
        facts = [f"{self.backend} in {self.precision}"]
        if self.frames_in_flight is not None:
            facts.append(f"{self.frames_in_flight} frame(s) at a time")
        if self.error is not None:
            facts.append(f"error {self.error:.1e} ({self.psnr:.1f} dB)")
        if self.from_cache:
            facts.append("from the cache")
        rows = [
            (a.name, a.precision, a.milliseconds, a.error, a.psnr, self._outcome(a))
            for a in self.attempts
        ]
        headers = ("back end", "precision", "ms a frame", "error", "PSNR", "outcome")
        rewrites = [f"{count:5}  {name}" for name, count in self.rewrites.items()]
        parts = [
            ", ".join(facts),
            tabulate(rows, headers, floatfmt=("", "", ".2f", ".1e", ".1f")) if rows else "",
            "\n".join(["Rewrites:", *rewrites]) if rewrites else "",
            "\n".join(self.notes),
        ]
        return "\n\n".join(filter(None, parts))

    def _outcome(self, attempt: Attempt) -> str:
        chosen = (attempt.backend, attempt.precision, attempt.variant)
        outcome = "chosen" if chosen == (self.backend, self.precision, self.variant) else "slower"
        layers = ", ".join(f"{count} {precision}" for precision, count in attempt.layers.items())
        return attempt.failure or (f"{outcome}; layers: {layers}" if layers else outcome)


def original_report(reason: str) -> Report:
    return Report("eager", "its own precision", notes=[f"The original runs: {reason}"])
