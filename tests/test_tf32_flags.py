"""`without_tf32` under each way of setting PyTorch's precision flags."""

from helpers import run_python

# The flags' initial state cannot be set through the public API, so each case runs in a fork.
PROGRAM = """
import multiprocessing, torch
from torch import backends
from vae_accel.torch_state import without_tf32

OPERATORS = ["backends.cudnn.conv", "backends.cudnn.rnn", "backends.cuda.matmul"]
NEW_FLAGS = [f"{name}.fp32_precision" for name in [*OPERATORS, "backends.mkldnn.matmul"]]
LEGACY_FLAGS = [
    "backends.cudnn.allow_tf32",
    "backends.cuda.matmul.allow_tf32",
    "torch.get_float32_matmul_precision()",
]

def read_flag(expression):
    try:
        return eval(expression)
    except RuntimeError:
        return "raises"

def trace_flags(setup, enters):
    exec(setup)
    readable = [flag for flag in LEGACY_FLAGS if read_flag(flag) != "raises"]
    if enters:
        with without_tf32():
            assert {*map(read_flag, NEW_FLAGS)} == {"ieee"}, setup
            assert {*map(read_flag, readable)} <= {False, "highest"}, setup
    history = []
    for change in [
        "pass",
        "backends.fp32_precision = 'ieee'",
        "backends.fp32_precision = 'tf32'",
        "backends.cudnn.fp32_precision = 'ieee'",
    ]:
        exec(change)
        history.append([*map(read_flag, NEW_FLAGS + LEGACY_FLAGS)])
    return history

with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    for setup in [
        "pass",
        "backends.cuda.matmul.allow_tf32 = True",
        "backends.cudnn.allow_tf32 = False",
        "torch.set_float32_matmul_precision('high')",
        "torch.set_float32_matmul_precision('medium')",
        "torch.set_float32_matmul_precision('high'); backends.cuda.matmul.allow_tf32 = False",
        "backends.fp32_precision = 'tf32'",
        "backends.cudnn.fp32_precision = 'tf32'",
        "backends.cudnn.conv.fp32_precision = 'ieee'",
        "backends.cuda.matmul.fp32_precision = 'tf32'",
        "backends.fp32_precision = backends.cuda.matmul.fp32_precision = 'tf32'",
    ]:
        expected, actual = (pool.apply(trace_flags, (setup, enters)) for enters in (False, True))
        assert actual == expected, (setup, actual, expected)
"""


def test_flags_stay_readable_and_keep_their_inheritance():
    process = run_python("-c", PROGRAM)
    assert process.returncode == 0, process.stderr
