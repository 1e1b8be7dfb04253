"""Feeds in small files that declare huge things, with 1 GiB and 20 s of CPU time to spare."""

import resource
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from helpers import GOLDEN, small_decoder
from safetensors.torch import load_file

from vae_accel import InputError, export_bundle, get_decoder_only, load_engine
from vae_accel import make_batched_decode_fn as make
from vae_accel.cli.latents import LatentFormat

folder, case = Path(sys.argv[1]), GOLDEN / "v1_square_middle"
config, checkpoint = case / "config.yml", case / "decoder.safetensors"
one = torch.ones(1)


def with_config(text):
    (folder / "c.yml").write_text(text)
    get_decoder_only(None, folder / "c.yml", checkpoint)


def with_model(**changes):
    model = {"model_id": "dcae", "sample_size": 8, "channels": 3, "latent_channels": 8}
    model |= {"ch_0": 8, "ch_max": 8, "decoder_blocks_per_stage": [1]}
    with_config(f"model: {model | changes}")


def nested(first, repeat):
    levels = [f"a{i + 1}: {repeat(i)}" for i in range(30)]
    return "\n".join([f"a0: {first}", *levels])


def with_weights():
    torch.save(load_file(checkpoint) | {"x": one.half().expand(1 << 20, 1 << 15)}, folder / "w.pt")
    get_decoder_only(None, config, folder / "w.pt")


def with_latents(name):
    if name == "z.pt":
        torch.save(one.expand(1 << 20, 8, 32, 32), folder / name)
    else:
        with (folder / name).open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 20, 8, 32, 32)}
            np.lib.format.write_array_header_1_0(file, header)
    LatentFormat().read(folder / name, small_decoder())


def with_manifest():
    with (folder / "manifest.json").open("wb") as file:
        file.truncate(1 << 33)
    load_engine(folder, device="cpu")


cases = [
    partial(with_model, decoder_blocks_per_stage=[10**9]),
    partial(with_model, ch_0=1 << 16, ch_max=1 << 16, decoder_blocks_per_stage=[21] * 12),
    partial(with_config, nested("&a0 [1]", lambda i: f"&a{i + 1} [*a{i}, *a{i}]")),
    partial(
        with_config,
        nested("x", lambda i: f"'${{a{i}}}${{a{i}}}${{a{i}}}'") + "\nmodel: {model_id: '${a30}'}",
    ),
    with_weights,
    partial(with_latents, "z.pt"),
    partial(with_latents, "z.npy"),
    with_manifest,
    lambda: make(small_decoder())(one.expand(1, 1, 4, 1 << 16, 1 << 16)),
    lambda: make(small_decoder())(one.expand(1 << 16, 1 << 16, 4, 8, 8)),
    lambda: make(small_decoder(), example=(4, 1 << 16, 1 << 16)),
    lambda: export_bundle(small_decoder(), folder / "b", ["4x8x99999"]),
]
torch.set_num_threads(1)
used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20,) * 2)
for attempt in cases:
    try:
        attempt()
    except InputError as error:
        print(time.process_time(), error, file=sys.stderr)
        assert "alloc" not in str(error).lower() and "MemoryError" not in str(error)
        print("refused")
