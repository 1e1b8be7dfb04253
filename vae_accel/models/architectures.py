"""Built-in architectures, and seeded weights for demos and benchmarks."""

import torch
from torch import nn

from vae_accel.models.checkpoint import DIRECTION, GAIN
from vae_accel.models.dcae import DcaeDecoder
from vae_accel.models.dcae_config import DcaeConfig

ARCHITECTURES = {
    "cod_yt_v2": (DcaeConfig((360, 640), 4, 128, 8, 256, 2048, (4,) * 6), 1),
    "cod_yt_v2_dec_dist": (DcaeConfig((360, 640), 3, 128, 8, 96, 1536, (1,) * 6), 1),
    "1x_no_depth": (DcaeConfig((512, 512), 3, 128, 8, 256, 2048, (4,) * 6), 1),
    "owl_vae_f16_c16": (DcaeConfig((360, 640), 3, 16, 32, 256, 2048, (4, 4, 4, 8)), 2),
    "owl_vae_f16_c16_dec_distill": (DcaeConfig((360, 640), 3, 16, 32, 128, 1024, (1,) * 4), 2),
    "waypoint_1_base": (DcaeConfig((512, 512), 4, 64, 16, 256, 2048, (4, 4, 8, 8, 8)), 2),
    "tiny": (DcaeConfig((180, 320), 3, 16, 8, 16, 128, (1,) * 5), 1),
}

# Row norms that keep activations within a few units, and every branch in play.
_GAINS = {"conv1": 1.4, "conv2": 1.4, "conv3": 0.3, "conv_out": 0.1}
_OTHER_GAIN = 0.5


def seeded_decoder(
    config: DcaeConfig, version: int, device: torch.device | str = "cpu"
) -> nn.Module:
    """The same untrained weights on every call for a kind of device."""
    with torch.device("meta"):
        decoder = DcaeDecoder(config, version)
    generator = torch.Generator(device).manual_seed(0)
    weights = {}
    for key, blank in decoder.state_dict().items():
        if key.endswith(GAIN):
            gain = next((_GAINS[part] for part in key.split(".") if part in _GAINS), _OTHER_GAIN)
            weights[key] = torch.full(blank.shape, gain, device=device)
        else:
            noise = torch.randn(blank.shape, generator=generator, device=device)
            weights[key] = noise if key.endswith(DIRECTION) else 0.1 * noise
    decoder.load_state_dict(weights, assign=True)
    return decoder.eval()
