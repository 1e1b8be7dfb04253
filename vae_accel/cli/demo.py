"""`make demo`: decode seeded latents with a seeded decoder, and save the frames as one picture."""

from pathlib import Path

import torch
from einops import rearrange

from vae_accel import make_batched_decode_fn
from vae_accel.cli.main import show_progress
from vae_accel.cli.models import load_model
from vae_accel.cli.writers import write_png
from vae_accel.models.architectures import ARCHITECTURES
from vae_accel.runtime.inputs import pick_device

if __name__ == "__main__":
    show_progress()
    name = "cod_yt_v2" if pick_device().type == "cuda" else "tiny"
    decode = make_batched_decode_fn(load_model(name, None, None, None), output="uint8")
    frames = decode(
        torch.randn(
            1, 4, ARCHITECTURES[name][0].latent_channels, 8, 8, generator=torch.manual_seed(0)
        )
    )
    write_png(rearrange(frames[0], "(y x) h w c -> (y h) (x w) c", y=2), Path("demo.png"))
    print(f"\n{decode.report}\n\nWrote demo.png. The weights are untrained, so it shows texture.")
