"""Loading decoders as owl-wms does."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from vae_accel.errors import InputError, summarize
from vae_accel.models.architectures import ARCHITECTURES
from vae_accel.models.checkpoint import load_weights, read_decoder_weights
from vae_accel.models.dcae import DcaeDecoder
from vae_accel.models.dcae_config import DcaeConfig, model_id, read_model_section
from vae_accel.settings import PathLike

DIFFUSERS_DCAE = "mit-han-lab/dc-ae-f64c128-mix-1.0-diffusers"
_COD_YT_V2_CHECKPOINT = "checkpoints/cod_yt_v2/step_515000.pt"


def get_decoder_only(
    vae_id: str | None, cfg_path: PathLike | None = None, ckpt_path: PathLike | None = None
) -> nn.Module:
    """Load a decoder from an owl-vaes config and checkpoint: on the CPU, in fp32 and eval mode.

    `vae_id="dcae"` ignores both paths and gives the decoder of diffusers' pretrained DC-AE.
    """
    if vae_id == "dcae":
        return _diffusers_dcae()
    if cfg_path is None or ckpt_path is None:
        raise InputError(f"expected a config and a checkpoint, got {cfg_path!r} and {ckpt_path!r}")
    config_file, checkpoint = Path(cfg_path).expanduser(), Path(ckpt_path).expanduser()
    model = read_model_section(config_file)
    try:
        name = model_id(model)
        config = DcaeConfig.parse(model) if name.lower() == "dcae" else None
    except InputError as error:
        raise InputError(f"in {config_file}, {error}") from error
    if config is None:
        return _upstream_decoder(name, config_file, checkpoint)
    return load_dcae(config, checkpoint)


def get_cod_yt_v2_decoder(checkpoint: PathLike | None = None) -> nn.Module:
    """Load cod_yt_v2, from `checkpoint` or from an owl-vaes checkout."""
    if checkpoint is None:
        roots = [os.environ.get("OWL_VAES_DIR"), "owl-vaes", "third_party/owl-vaes"]
        places = [Path(root).expanduser() / _COD_YT_V2_CHECKPOINT for root in roots if root]
        checkpoint = next((place for place in places if place.is_file()), None)
        if checkpoint is None:
            raise InputError(
                f"expected cod_yt_v2's weights at {' or '.join(map(str, places))}, found none;"
                " pass checkpoint= or set OWL_VAES_DIR"
            )
    return load_dcae(ARCHITECTURES["cod_yt_v2"][0], Path(checkpoint).expanduser())


def load_dcae(config: DcaeConfig, checkpoint: Path) -> nn.Module:
    weights = read_decoder_weights(checkpoint)
    if config.use_middle_block is None:
        found = any(key.startswith("middle_block.") for key in weights)
        config = replace(config, use_middle_block=found)
    # Configs do not state the version; the size of the stem's kernel does.
    stem = [value for key, value in weights.items() if key.startswith("conv_in.")]
    version = 2 if any(value.shape[2:] == (3, 3) for value in stem) else 1
    with torch.device("meta"):
        decoder = DcaeDecoder(config, version)
    load_weights(decoder, weights, checkpoint)
    return decoder.eval()


def _diffusers_dcae() -> nn.Module:
    try:
        from diffusers import AutoencoderDC
    except ImportError as error:
        raise InputError("vae_id='dcae' needs diffusers: install the diffusers extra") from error
    decoder: nn.Module = AutoencoderDC.from_pretrained(DIFFUSERS_DCAE).decoder
    return decoder.float().eval()


def _upstream_decoder(name: str, config_file: Path, checkpoint: Path) -> nn.Module:
    try:
        from owl_vaes.configs import Config
        from owl_vaes.models import get_model_cls
    except ImportError as error:
        raise InputError(
            f"expected model_id 'dcae' in {config_file}, got {name!r}, which needs the owl_vaes"
            f" package on the Python path ({summarize(error)})"
        ) from error
    try:
        decoder: nn.Module = get_model_cls(name)(Config.from_yaml(str(config_file)).model).decoder
    except Exception as error:
        raise InputError(
            f"owl_vaes cannot build model_id {name!r} from {config_file}: {summarize(error)}"
        ) from error
    load_weights(decoder.float(), read_decoder_weights(checkpoint), checkpoint)
    return decoder.cpu().eval()
