"""Small seeded VAEs of each of diffusers' image families."""

import diffusers
import torch


def autoencoder_kl(**options):
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(32, 64),
        norm_num_groups=8,
        sample_size=16,
        **options,
    ).eval()


def autoencoder_dc():
    return diffusers.AutoencoderDC(
        latent_channels=4,
        attention_head_dim=16,
        encoder_block_out_channels=(16, 32),
        encoder_layers_per_block=(1, 1),
        encoder_qkv_multiscales=((), ()),
        decoder_block_types=("ResBlock", "EfficientViTBlock"),
        decoder_block_out_channels=(16, 32),
        decoder_layers_per_block=(1, 1),
        decoder_qkv_multiscales=((), (5,)),
        upsample_block_type="interpolate",
    ).eval()


def autoencoder_tiny():
    return diffusers.AutoencoderTiny(
        encoder_block_out_channels=(16, 16),
        decoder_block_out_channels=(16, 16),
        num_encoder_blocks=(1, 1),
        num_decoder_blocks=(1, 1),
    ).eval()


FAMILIES = {
    "sd": autoencoder_kl,
    "flux": lambda: autoencoder_kl(use_quant_conv=False, use_post_quant_conv=False),
    "sana": autoencoder_dc,
    "taesd": autoencoder_tiny,
}


def wan(**options):
    return diffusers.AutoencoderKLWan(
        **{"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1} | options
    ).eval()


def minimal_wan():
    """The same weights at each call."""
    torch.manual_seed(0)
    return wan(
        base_dim=4,
        dim_mult=[1, 2],
        num_res_blocks=0,
        temperal_downsample=[True],
        scale_factor_spatial=2,
    )


def minimal_kl():
    """The same weights at each call."""
    torch.manual_seed(0)
    options = {"layers_per_block": 0, "mid_block_add_attention": False}
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, **options).eval()


def wan_2_2():
    patches = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    return wan(is_residual=True, decoder_base_dim=8, **patches)


def qwen_image():
    return diffusers.AutoencoderKLQwenImage(
        base_dim=8, z_dim=4, dim_mult=[1, 2, 2, 2], num_res_blocks=1
    ).eval()


CAUSAL = {"wan 2.1": wan, "wan 2.2": wan_2_2, "qwen": qwen_image}
_NARROW = {"block_out_channels": (8,) * 4, "latent_channels": 4, "layers_per_block": 1}
WHOLE_CLIPS = {
    "hunyuan": lambda: diffusers.AutoencoderKLHunyuanVideo(**_NARROW, norm_num_groups=2).eval(),
    "cogvideox": lambda: diffusers.AutoencoderKLCogVideoX(**_NARROW, norm_num_groups=2).eval(),
    "ltx": lambda **options: diffusers.AutoencoderKLLTXVideo(
        **options,
        **_NARROW | {"layers_per_block": (1,) * 5},
        decoder_block_out_channels=(8,) * 4,
        decoder_layers_per_block=(1,) * 5,
        patch_size=1,
    ).eval(),
    "svd": lambda: diffusers.AutoencoderKLTemporalDecoder(block_out_channels=(32,)).eval(),
}
