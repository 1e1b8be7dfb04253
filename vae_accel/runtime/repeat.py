"""A short way for a call that is like the last one, as most are."""

from torch import Tensor

from vae_accel.backends.protocol import Runner
from vae_accel.backends.replay import Replay
from vae_accel.runtime.guard import Guard
from vae_accel.runtime.output import Output
from vae_accel.runtime.plan import Plan


class Repeat:
    """Launches the graph first, since the GPU idles for as long as the host prepares a call."""

    def __init__(self, plan: Plan, replay: Replay, latents: Tensor, output: Output) -> None:
        self._plan, self._output = plan, output
        self._kind, self._leading = _kind(latents), tuple(latents.shape[:2])
        self._run = replay.bound(self._leading)

    @classmethod
    def of(cls, plan: Plan, latents: Tensor, output: Output) -> "Repeat | None":
        """For `[B,T,C,h,w]` latents that passed every check, if they fill one of the batches."""
        runner = plan.build.runner
        fits = plan.is_settled and latents.shape[:2].numel() in runner.batch_sizes
        if not (fits and isinstance(runner.run, Replay)):
            return None
        return cls(plan, runner.run, latents, output)

    def __call__(self, latents: object) -> Tensor | None:
        """None leaves the call to the long way, where the plan raises any failure again."""
        if not isinstance(latents, Tensor) or _kind(latents) != self._kind:
            return None
        try:
            return self._plan.decode(latents, self._feed, self._output)
        except Exception as error:
            self._plan.failures.append(error)
            return None

    def _feed(self, _: Runner, latents: Tensor, output: Output, guard: Guard | None) -> Tensor:
        (frames,) = self._run(latents)
        output = output.for_decoder_in(self._plan.get_frames_dtype(latents))
        output.write(result := output.blank(frames, *self._leading), frames, guard)
        return result


def _kind(latents: Tensor) -> tuple[object, ...]:
    return latents.shape, latents.dtype, latents.device, latents.layout, latents.requires_grad
