"""Running a causal decoder's steps in order."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from vae_accel.backends.protocol import Runner
from vae_accel.models.clips import CausalDecoder
from vae_accel.runtime.guard import Guard
from vae_accel.runtime.output import Output
from vae_accel.shapes import Shape


@dataclass(frozen=True)
class Position:
    """After `index` latents of `shape`, with a state for each clip."""

    index: int = 0
    shape: Shape = ()
    states: Sequence[Sequence[Tensor]] = field(default=(), repr=False)


START = Position()


class Continuation:
    """Decodes whole clips, or goes on from `start`. Each call starts there, and sets `end`."""

    def __init__(self, decoder: CausalDecoder, start: Position | None = None) -> None:
        self.decoder, self.start, self.end = decoder, start, START

    def __call__(
        self,
        runner: Runner,
        clips: Tensor,
        output: Output,
        guard: Guard | None = None,
    ) -> Tensor:
        start, (batch, length, *shape) = self.start or START, clips.shape
        indices = range(start.index, start.index + length)
        counts = [self.decoder.kept(i, None if self.start else length) for i in indices]
        while not counts[-1]:  # no frame depends on a whole clip's trimmed latents
            counts.pop()
        padding_count = 0 if self.start else self.decoder.count_padding_frames(length)
        result, states = None, []
        for i in range(batch):
            state, done = start.states[i] if start.index else (), 0
            for t, count in enumerate(counts):
                for _ in range(1 if indices[t] else 1 + self.decoder.priming):
                    frames, *state = runner.run(clips[i, t : t + 1], *state)
                if result is None:
                    frame_count = sum(counts) + padding_count
                    result = output.blank(frames, batch, frame_count, shuffle=runner.shuffle)
                # All of the state feeds the last frame, so an overflow in it shows there.
                output.write(
                    result[i, done : done + count], frames[0, -count:], guard, runner.shuffle
                )
                done += count
            if self.start is not None:
                states.append(runner.keep(state))
        self.end = Position(indices.stop, (batch, *shape), states)
        assert result is not None
        if padding_count:
            result[:, -padding_count:] = 0
        return result
