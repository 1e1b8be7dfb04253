"""A back end that runs the captured graph in PyTorch, and can be told to misbehave."""

import time

from vae_accel.backends.protocol import Backend, Runner
from vae_accel.backends.replay import Replay


class StandIn(Backend):
    def __init__(self):
        self.builds, self.chunks = [], []
        self.version, self.missing, self.build_error = "1", None, None
        self.delay, self.spoil = 0, lambda frames: frames

    def why_unavailable(self, device):
        return self.missing

    def identity(self, settings):
        return {"version": self.version}

    def build(self, job, folder):
        (folder / "artifact").write_bytes(bytes(1 << 20))
        if self.build_error is not None:
            raise self.build_error
        self.builds.append(job.precision)
        return self.load(job, folder)

    def load(self, job, folder):
        module = job.program().module()

        def step(latent, *state):
            self.chunks.append(len(latent))
            time.sleep(self.delay)
            frames, *state = module(latent, *state)
            return [self.spoil(frames), *state]

        return Runner(Replay(step, job.blank_inputs(), job.batch_sizes), job.batch_sizes)
