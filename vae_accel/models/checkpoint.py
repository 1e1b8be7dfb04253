"""Reading tensors from files, and a decoder's weights from whatever a trainer saved."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from vae_accel.errors import InputError, summarize

type Weights = dict[str, Tensor]

GAIN, DIRECTION = "parametrizations.weight.original0", "parametrizations.weight.original1"
_WRAPPERS = ("module", "_orig_mod")
_MAX_REPEATED_BYTES = 1 << 26


def read_tensors(path: Path) -> object:
    """Load a `.safetensors` or `torch.save` file on the CPU, without running code from it."""
    if not path.is_file():
        raise InputError(f"expected a file at {path}, found none")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"cannot read {path}: expected a PyTorch file of tensors and plain containers,"
            " got a damaged one, another format, or Python objects that are unsafe to load"
        ) from error
    except Exception as error:
        raise InputError(f"cannot read {path}, which seems damaged: {summarize(error)}") from error


def check_stored(tensor: Tensor, path: Path) -> None:
    """A few bytes can declare a huge tensor, by repeating one value or by holding none."""
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not dense or tensor.is_meta or tensor.is_complex():
        raise InputError(f"expected dense, real tensors with values in {path}")
    if tensor.nbytes > _MAX_REPEATED_BYTES + tensor.untyped_storage().nbytes():
        raise InputError(f"{path} declares a tensor of {list(tensor.shape)} that it does not hold")


def read_decoder_weights(path: Path) -> Weights:
    """The decoder's tensors, averaged ones by preference, under their bare names."""
    saved = read_tensors(path)
    for container in ("ema", "model"):
        if isinstance(saved, Mapping) and isinstance(inner := saved.get(container), Mapping):
            saved = inner
            break
    if not isinstance(saved, Mapping):
        raise InputError(f"expected a state dict in {path}, got {type(saved).__name__}")
    weights = {
        ".".join(part for part in str(key).split(".") if part not in _WRAPPERS): value
        for key, value in saved.items()
        if isinstance(value, Tensor)
    }
    for tensor in weights.values():
        check_stored(tensor, path)
    weights = _under("ema_model.", weights) or weights
    weights = _under("decoder.", weights) or weights
    if not weights:
        raise InputError(f"expected a state dict in {path}, got the keys {_some(list(saved))}")
    if any(".down." in key or key.startswith("encoder.") for key in weights):
        raise InputError(f"expected a decoder's weights in {path}, got an encoder's")
    return weights


def load_weights(decoder: nn.Module, weights: Weights, path: Path) -> None:
    """Give the decoder exactly these weights, as fp32, or say how they differ from its own."""
    expected = decoder.state_dict()
    weights = _with_weight_norm(weights, expected)
    problems = {
        "missing": [key for key in expected if key not in weights],
        "unexpected": [key for key in weights if key not in expected],
        "wrong shape": [
            f"{key} is {list(weights[key].shape)}, expected {list(value.shape)}"
            for key, value in expected.items()
            if key in weights and weights[key].shape != value.shape
        ],
        "not floating-point": [
            key
            for key, value in expected.items()
            if key in weights and value.is_floating_point() != weights[key].is_floating_point()
        ],
        "not finite": [key for key, value in weights.items() if not value.float().isfinite().all()],
    }
    found = "; ".join(f"{kind}: {_some(keys)}" for kind, keys in problems.items() if keys)
    if found:
        raise InputError(f"the weights in {path} do not fit the config ({found})")
    # A copy, since safetensors maps the file, which a trainer may overwrite.
    weights = {key: value.to(expected[key].dtype, copy=True) for key, value in weights.items()}
    decoder.load_state_dict(weights, assign=True)


def _with_weight_norm(weights: Weights, expected: Weights) -> Weights:
    """Convert the older spelling of weight norm, and folded weights, where the module has it."""
    converted = {}
    for key, value in weights.items():
        layer, _, name = key.rpartition(".")
        gain, direction = f"{layer}.{GAIN}", f"{layer}.{DIRECTION}"
        if gain not in expected or name not in ("weight", "weight_g", "weight_v"):
            converted[key] = value
        elif name != "weight":
            converted[gain if name == "weight_g" else direction] = value
        elif value.ndim > 1 and value.is_floating_point():
            norm = torch.norm_except_dim(value.float())
            converted[gain], converted[direction] = norm, value.float().masked_fill(norm == 0, 1)
    return converted


def _under(prefix: str, weights: Weights) -> Weights:
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 2} more" if len(names) > 2 else ""
    return ", ".join(map(str, names[:2])) + more
