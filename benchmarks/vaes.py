"""diffusers' VAEs at full size, with seeded weights."""

import torch
from torch import nn

from vae_accel.models.diffusers import decoder_of

_KL = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
}
_FLUX = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
_SANA = {
    "decoder_block_types": ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
    "upsample_block_type": "interpolate",
}
_WAN_2_2 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
_WAN_2_2 |= {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
# The class, its config, and the side of its usual latent.
VAES = {
    "sd_vae": ("AutoencoderKL", _KL, 64),
    "flux_vae": ("AutoencoderKL", _KL | _FLUX, 128),
    "sana_dc_ae": ("AutoencoderDC", _SANA, 32),
    "taesd": ("AutoencoderTiny", {}, 64),
    "wan_2_1": ("AutoencoderKLWan", {}, 60),
    "wan_2_2": ("AutoencoderKLWan", _WAN_2_2, 44),
    "qwen_image": ("AutoencoderKLQwenImage", {}, 128),
}


def seeded_vae(name: str) -> tuple[nn.Module, int]:
    """Its decoder, and the side of its usual latent."""
    import diffusers

    family, config, side = VAES[name]
    torch.manual_seed(0)
    vae = getattr(diffusers, family)(**config).eval()
    vae.encoder = nn.Identity()  # which would count towards every peak
    return decoder_of(vae), side
