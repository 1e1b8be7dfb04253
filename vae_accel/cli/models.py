"""The decoder that a command's options name."""

import logging
from pathlib import Path

import torch
from torch import nn

from vae_accel.errors import InputError
from vae_accel.models.architectures import ARCHITECTURES, seeded_decoder
from vae_accel.models.diffusers import load_vae
from vae_accel.models.owl import get_decoder_only, load_dcae
from vae_accel.models.taehv import VARIANTS, load_taehv
from vae_accel.runtime.inputs import pick_device

logger = logging.getLogger(__name__)


def load_model(
    model: str | None, config: Path | None, checkpoint: Path | None, device_name: str | None
) -> nn.Module:
    """Load a decoder or a diffusers VAE: in bf16 on a GPU, as owl-wms does, else in fp32."""
    device = pick_device(device_name)
    if (model is None) == (config is None) or (config is not None and checkpoint is None):
        raise InputError("expected either --model, or --config with --checkpoint")
    if model is None:
        decoder = get_decoder_only(None, config, checkpoint)
    elif model in VARIANTS:
        if checkpoint is None:
            raise InputError(f"expected a --checkpoint with the weights of {model}")
        decoder = load_taehv(checkpoint, model)
    elif model not in ARCHITECTURES:
        if "/" not in model and not Path(model).is_dir():
            raise InputError(
                f"--model must be one of {', '.join([*ARCHITECTURES, *VARIANTS])}, a Hugging Face"
                f" name or a folder, got {model!r}"
            )
        if checkpoint is not None:
            raise InputError(f"expected no --checkpoint, since {model} has its own weights")
        decoder = load_vae(model)
    elif checkpoint is not None:
        decoder = load_dcae(ARCHITECTURES[model][0], checkpoint)
    else:
        logger.info("%s has seeded, untrained weights; --checkpoint gives it real ones", model)
        decoder = seeded_decoder(*ARCHITECTURES[model], device)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return nn.Module.to(decoder, device, dtype)  # diffusers' override warns about casts
