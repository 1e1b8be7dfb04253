import gc
import os
import sys
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))

OUR_VARIABLES = ("TENSORRT_", "VAE_ACCEL_", "REPLACE_", "SIMPLIFY_ATTENTION", "OWL_VAES_DIR")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    # Every build collects garbage, and walking all that is imported would take half of its time.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Each test has an empty cache, default settings and the same seed."""
    for name in list(os.environ):
        if name.startswith(OUR_VARIABLES):
            monkeypatch.delenv(name)
    monkeypatch.setenv("VAE_ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    torch.manual_seed(0)
    return tmp_path / "cache"


@pytest.fixture
def device(monkeypatch):
    """Where kernels run: the GPU, or else the CPU through Triton's interpreter."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    # It patches the whole language anew at each nested call, which takes most of its time.
    original = interpreter.InterpretedFunction.__call__

    def call(self, *args, **kwargs):
        if self.fn.__module__.startswith("vae_accel"):
            return self.rewrite()(*args, **kwargs)
        return original(self, *args, **kwargs)

    # Its rounding to fp8 halves the values that should carry into the next power of two.
    convert = interpreter._convert_float

    def round_right(values, source, target, mode):
        if not target.is_fp8e4nv():
            return convert(values, source, target, mode)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    # It tests each integer operation for overflow, and then drops the answer.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    monkeypatch.setattr(interpreter, "_convert_float", round_right)
    return torch.device("cpu")


@pytest.fixture
def stand_ins(monkeypatch):
    """Stand-ins for the back ends that a CPU call can reach, by name."""
    from stand_in import StandIn

    found = {name: StandIn() for name in ("onnxruntime", "tensorrt", "compile")}
    for name, backend in found.items():
        monkeypatch.setattr(import_module(f"vae_accel.backends.{name}"), "BACKEND", backend)
    return found


@pytest.fixture
def command(monkeypatch, capsys):
    """Gives what a command printed, or the message with which it exited."""
    from vae_accel.cli.main import main

    monkeypatch.setattr("vae_accel.cli.main.show_progress", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["vae-accel", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or capsys.readouterr().out

    return run
