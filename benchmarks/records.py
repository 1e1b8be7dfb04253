"""What every result file has."""

import csv
import json
import os
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from vae_accel.backends import get_backend
from vae_accel.runtime.inputs import pick_device
from vae_accel.settings import Settings


def machine() -> dict[str, str]:
    device, cores = pick_device(), f"{os.cpu_count()} {platform.machine()} CPU cores"
    found = {"device": torch.cuda.get_device_name() if device.type == "cuda" else cores}
    found |= {"python": platform.python_version(), "torch": version("torch")}
    for name in ("triton", "tensorrt", "onnxruntime"):
        if get_backend(name).why_unavailable(device) is None:
            found |= get_backend(name).identity(Settings.resolve())
    return found


def save(results: dict[str, Any], out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(results, indent=1) + "\n")


def memory() -> dict[str, int]:
    """What this process uses now, in MiB. The host's is read from Linux."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    found = {"host_mib": pages * os.sysconf("SC_PAGE_SIZE") >> 20}
    if torch.cuda.is_available():
        found["tensors_mib"] = torch.cuda.memory_allocated() >> 20
        query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,nounits"]
        for pid, used in csv.reader(subprocess.check_output(query, text=True).splitlines()):
            if pid == str(os.getpid()):
                found["gpu_mib"] = int(used)
    return found
