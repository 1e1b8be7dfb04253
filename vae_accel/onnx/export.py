"""Writing a program as an ONNX graph."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from vae_accel.graph.capture import export, tracing
from vae_accel.graph.program import Program, value
from vae_accel.onnx.optimizer import optimize_model
from vae_accel.onnx.qdq import TRANSLATIONS


def export_onnx(program: Program, path: Path, opset: int = 21) -> None:
    """Weights go to `<path>.data`."""
    inputs = [torch.zeros_like(value(node), device=program.device) for node in program.inputs]
    with tracing(), _quiet():
        exported = torch.onnx.export(
            export(program.module(), inputs, program.free_axes),
            input_names=["latent", *(f"state_{i}" for i in range(len(inputs) - 1))],
            output_names=["frames", *(f"next_state_{i}" for i in range(len(program.results) - 1))],
            opset_version=opset,
            optimize=False,
            custom_translation_table=TRANSLATIONS,
            verbose=False,
        )
    assert exported is not None
    optimize_model(exported.model)
    exported.save(path, external_data=True)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about torchvision operators that no decoder uses."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
