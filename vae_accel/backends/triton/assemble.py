"""From a job to a runner. Only decisions are stored; Triton caches the compiled kernels."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from vae_accel.backends.protocol import Job, Run, Runner
from vae_accel.backends.replay import Replay
from vae_accel.backends.triton.alternatives import choose_alternatives
from vae_accel.backends.triton.executor import Executor
from vae_accel.backends.triton.fp8 import Fp8Products, fuse_copies
from vae_accel.backends.triton.fusion import fuse, fuse_moments
from vae_accel.backends.triton.heads import fuse_unpatching, leave_shuffle, widen_heads
from vae_accel.backends.triton.history import History
from vae_accel.backends.triton.homes import write_state_home
from vae_accel.backends.triton.lowering import lower
from vae_accel.backends.triton.memory import shrink_early
from vae_accel.backends.triton.nodes import operator_nodes
from vae_accel.backends.triton.tuning import Tuner
from vae_accel.errors import RangeError
from vae_accel.graph.overflow import expose_overflow
from vae_accel.graph.program import Program, blank, channels_last
from vae_accel.graph.resizes import landscape_by_matrices
from vae_accel.graph.sana import fold_repeats_into_convolutions

_DECISIONS = "decisions.json"


def assemble(job: Job, folder: Path) -> Runner:
    stored = folder / _DECISIONS
    decisions = json.loads(stored.read_text()) if stored.exists() else {"timings": {}}
    tuner = Tuner(job.device, decisions["timings"])

    program = job.program(watched=False)
    if job.settings.rewrites.landscape:
        landscape_by_matrices(program)
    if job.settings.rewrites.sana:
        fold_repeats_into_convolutions(program)
    lower(program)
    fuse(program)
    fuse_unpatching(program)
    expose_overflow(program, locally=True)
    notes = []
    if job.precision == "fp8":
        if 0 < tuner.gpu.capability < 89:
            raise RangeError(f"fp8 needs compute capability 8.9, got {tuner.gpu.capability / 10}")
        scheme = Fp8Products(job.precision)
        if "ranges" not in decisions:
            decisions["ranges"] = scheme.calibrate(
                program, job.samples, job.settings.min_psnr, job.sample_state()
            )
        notes.append(scheme.quantize(program, decisions["ranges"]))
    widen_heads(program)
    shuffle = leave_shuffle(program, tuner.gpu) if job.may_leave_shuffle else None
    fuse_moments(program)
    choose_alternatives(program, tuner)
    fuse_copies(program)
    tuner.measure(operator_nodes(program))
    if not stored.exists():
        stored.write_text(json.dumps(decisions))

    runner = _runner(job, program, tuner)
    return replace(runner, notes=[*notes, *runner.notes], shuffle=shuffle)


def _runner(job: Job, program: Program, tuner: Tuner) -> Runner:
    shrink_early(program)
    history = _history(job, program) if job.step.results > 1 else None
    notes, executor = _general_path(program), Executor(program, tuner)
    latent = job.blank_inputs()[0]
    inputs = [channels_last(latent) if latent.ndim == 4 else latent]
    run: Run
    if history is None:
        executor.compile([[inputs[0][:size]] for size in job.batch_sizes])
        run = Replay(executor, inputs, job.batch_sizes)
    else:
        inputs += [*(() if job.successor else history.states[0]), history.buffers[1]]
        executor.compile([inputs])
        run = (history.first_step if job.successor else history.steady_step)(executor, inputs[0])
    profile = partial(executor.profile, *inputs)
    return Runner(run, job.batch_sizes, program.rewrites, notes, profile, keeper=history)


def _history(job: Job, program: Program) -> History:
    """A clip's first step fills the buffers of the steady one."""
    if job.successor is not None:
        history = job.successor.keeper
        assert isinstance(history, History)
        write_state_home(program, history.layout)
        return history
    like = [channels_last(blank((1, *shape), job.dtype)) for shape in job.step.shapes[1:]]
    return History(write_state_home(program, None), like, job.device)


def _general_path(program: Program) -> list[str]:
    names = Counter(
        f"{node.target.overloadpacket.__name__}{node.meta.get('refusal', '')}"
        for node in program.graph.nodes
        if not getattr(node.target, "is_view", True) and "sym_size" not in str(node.target)
    )
    listed = ", ".join(f"{count} {name}" for name, count in names.items())
    return [f"On PyTorch's general path: {listed}"] if names else []
