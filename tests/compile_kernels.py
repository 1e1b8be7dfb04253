"""Compile every kernel for one GPU without having it: `compile_kernels.py 90 [CASE ...]`."""

import os
import re
import sys
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from kernel_cases import cases
from triton.backends.compiler import GPUTarget

from vae_accel.backends.triton.tuning import call
from vae_accel.kernels.base import Gpu
from vae_accel.kernels.dense import Windows
from vae_accel.kernels.dense_hopper import Patches
from vae_accel.kernels.launch import compile_only
from vae_accel.kernels.present import copy_frames, present
from vae_accel.kernels.weight_check import WeightChecksum

SHARED_KIB = {80: 163, 89: 99, 90: 227, 120: 99}
# Hopper gets nearly every case. The others get each kernel, at its hungriest for shared memory.
EVERYWHERE = {
    *("grouped", "grouped to fp8", "shortcut", "head", "product with fp8 copy", "upsample", "taps"),
    *("sort", "quantize", "dense with history", "dense from fp8", "group norm", "rms norm", "gate"),
    *("linear attention", "unpatch", "duplicate"),
}
LIKE_OTHERS = {
    *("dense with moments", "deep dense", "head with history", "block of one strip", "deep block"),
    *("packed head", "packed dense from fp8", "packed dense of 40", "upsample one pixel"),
    *("grouped narrow frame", "grouped one pixel", "grouped by 32"),
}
OTHER_DTYPES_TOO = ("grouped", "grouped by 32", "head")


def overwrites_operands_in_flight(ir):
    """A loop that leaves a product running on registers which its next turn loads again."""
    from_registers = re.search(r"warp_group_dot .*isAsync = true.*dot_op", ir)
    return from_registers and re.search(r"warp_group_dot_wait .*pendings = [1-9]", ir)


def compile_all(capability, only=()):
    gpu = Gpu(capability, 100, SHARED_KIB[capability] * 1024)
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    for name, case in cases("cpu").items():
        others = name in OTHER_DTYPES_TOO and capability in (89, 90)
        for dtype in [torch.float16] + [torch.bfloat16, torch.float32] * others:
            selected = name not in LIKE_OTHERS if capability == 90 else name in EVERYWHERE
            if name == "grouped by 32":  # in fp32 it needs the most shared memory
                selected = (capability, dtype) == (89, torch.float32)
            if not ((name in only if only else selected) and case.runs_on(gpu, dtype)):
                continue
            inputs = case.inputs(dtype, "cpu")
            results = case.blank_results(case.expected(inputs), dtype)
            configs = case.op.configs(gpu, results[0], inputs[0])
            # Each of these takes seconds, and the cases between them have every tile.
            spare = [config for config in configs if isinstance(config, Patches)][1:]
            spare += [c for c in configs if isinstance(c, Windows) and not case.interpreted]
            for config in (c for c in configs if c not in spare or name == "dense"):
                with compile_only() as kernels:
                    call(case.op.prepare(config, gpu, results[0], inputs[0]), results, inputs)
                for kernel in kernels:
                    assert kernel.asm["cubin"]
                    assert kernel.metadata.shared <= gpu.shared_memory, (
                        name,
                        config,
                        kernel.metadata.shared,
                    )
                    assert not overwrites_operands_in_flight(kernel.asm["ttgir"]), (name, config)
                    print(kernel.name)
    with compile_only() as kernels:
        frames, alarm = torch.empty(1, 3, 4, 4), torch.empty(1, dtype=torch.int32)
        present(torch.empty(1, 5, 7, 3, dtype=torch.uint8), frames, alarm, 0.0, 1.0)
        present(torch.empty(1, 8, 8, 1, dtype=torch.uint8), frames[:, [0] * 4], None, 0.0, 1.0, 2)
        copy_frames(frames.bfloat16(), frames, alarm)
        WeightChecksum([frames.flatten().view(torch.uint8)]).compare(alarm)
    print(*(kernel.name for kernel in kernels))


if __name__ == "__main__":
    compile_all(int(sys.argv[1]), sys.argv[2:])
