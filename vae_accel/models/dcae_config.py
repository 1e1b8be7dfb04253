"""The `model:` section of an owl-vaes config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from vae_accel.errors import InputError, summarize

MAX_CONFIG_BYTES, MAX_REFERENCES = 1 << 20, 16
_REFERENCE = re.compile(r"\$\{(?!(oc\.)?env:)")
_MAX_SIZE, _MAX_STAGES, _MAX_DEPTH = 1 << 16, 12, 256


@dataclass(frozen=True)
class DcaeConfig:
    sample_size: tuple[int, int]
    channels: int
    latent_channels: int
    latent_size: int | None
    ch_0: int
    ch_max: int
    depths: tuple[int, ...]
    use_middle_block: bool | None = False
    """None where the file leaves it to the weights."""
    skip_residuals: bool = False

    @property
    def widths(self) -> list[int]:
        stages = len(self.depths)
        return [min(self.ch_0 << (stages - i), self.ch_max) for i in range(stages + 1)]

    @classmethod
    def parse(cls, model: Mapping[str, Any]) -> "DcaeConfig":
        size = _value(model, "sample_size")
        size = [size, size] if isinstance(size, int) else size
        height, width = _integers("sample_size", size, 1, _MAX_SIZE, range(2, 3))
        stages = _value(model, "decoder_blocks_per_stage")
        depths = _integers(
            "decoder_blocks_per_stage", stages, 0, _MAX_DEPTH, range(1, _MAX_STAGES + 1)
        )
        if sum(depths) > _MAX_DEPTH:
            raise InputError(f"expected at most {_MAX_DEPTH} blocks in all, got {sum(depths)}")
        # Only a hint for building early, so a missing or odd one is no error.
        side = _value(model, "latent_size", required=False)
        config = cls(
            sample_size=(height, width),
            channels=_size(model, "channels"),
            latent_channels=_size(model, "latent_channels"),
            latent_size=side if type(side) is int and 0 < side <= 256 else None,
            ch_0=_size(model, "ch_0"),
            ch_max=_size(model, "ch_max"),
            depths=depths,
            use_middle_block=_boolean(model, "use_middle_block"),
            skip_residuals=bool(_boolean(model, "skip_residuals")),
        )
        config._check_widths()
        return config

    def _check_widths(self) -> None:
        if self.widths[0] != self.ch_max:
            raise InputError(
                f"ch_max must be at most ch_0 doubled for each stage ({self.widths[0]}),"
                f" got {self.ch_max}"
            )
        if not self.skip_residuals and self.ch_max % self.latent_channels:
            raise InputError(
                f"ch_max must be a multiple of latent_channels ({self.latent_channels}),"
                f" got {self.ch_max}"
            )
        for width in self.widths:
            if width < 8 or 2 * width % (width // 8):
                raise InputError(
                    f"ch_0 and ch_max give a width of {width}, whose double cannot be split into"
                    f" {width // 8} groups; use multiples of 8"
                )


def read_model_section(path: Path) -> Mapping[str, Any]:
    """Values resolve as they are read, so `${env:...}` in other keys does no harm."""
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MAX_CONFIG_BYTES:
                raise InputError(f"it is larger than {MAX_CONFIG_BYTES} bytes")
            document = OmegaConf.load(file)
        if len(_REFERENCE.findall(str(document))) > MAX_REFERENCES:  # nested, they multiply
            raise InputError(f"it has more than {MAX_REFERENCES} references to other keys")
        model = document.get("model") if isinstance(document, DictConfig) else None
    except Exception as error:
        raise InputError(f"cannot read {path} as a YAML config: {summarize(error)}") from error
    if not isinstance(model, DictConfig):
        raise InputError(f"expected a 'model:' section in {path}, found none")
    return model


def model_id(model: Mapping[str, Any]) -> str:
    return str(_value(model, "model_id"))


def _value(model: Mapping[str, Any], key: str, required: bool = True) -> Any:
    try:
        value = model.get(key)
        value = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
    except Exception as error:
        raise InputError(f"cannot resolve model.{key}: {summarize(error)}") from error
    if value is None and required:
        raise InputError(f"expected the key model.{key}, found none")
    return [*map(_unquoted, value)] if isinstance(value, list) else _unquoted(value)


def _unquoted(value: object) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value) else value


def _size(model: Mapping[str, Any], key: str) -> int:
    value = _value(model, key)
    if type(value) is not int or not 0 < value <= _MAX_SIZE:
        raise InputError(f"model.{key} must be an integer from 1 to {_MAX_SIZE}, got {value!r}")
    return value


def _integers(key: str, values: Any, low: int, high: int, lengths: range) -> tuple[int, ...]:
    if not (
        isinstance(values, list | tuple)
        and len(values) in lengths
        and all(type(value) is int and low <= value <= high for value in values)
    ):
        count = lengths[0] if len(lengths) == 1 else f"{lengths[0]} to {lengths[-1]}"
        raise InputError(
            f"model.{key} must be a list of {count} integers from {low} to {high}, got {values!r}"
        )
    return tuple(values)


def _boolean(model: Mapping[str, Any], key: str) -> bool | None:
    value = _value(model, key, required=False)
    if value is not None and not isinstance(value, bool):
        raise InputError(f"model.{key} must be true or false, got {value!r}")
    return value
