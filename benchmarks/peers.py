"""What users would run without this package, each as fast as we know how to make it."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from vae_accel.backends.tensorrt.builder import build_engine, opset
from vae_accel.backends.tensorrt.engine import Engine
from vae_accel.cache import Cache
from vae_accel.graph.program import channels_last
from vae_accel.models.clips import ClipDecoder

type Decode = Callable[[Tensor], Tensor]


def eager(decoder: nn.Module, shape: tuple[int, ...], chunk: int, scratch: Path) -> Decode:
    """As owl-wms or diffusers runs it."""
    return (
        through_diffusers(decoder)
        if isinstance(decoder, ClipDecoder)
        else _in_chunks(decoder, chunk)
    )


def fastvae(decoder: nn.Module, shape: tuple[int, ...], chunk: int, scratch: Path) -> Decode:
    torch.backends.cudnn.benchmark = True
    fast = import_module("fastvae").FastVAEDecoder.from_vae(decoder.vae)
    return lambda z: fast.decode(z.transpose(1, 2)).transpose(1, 2)


def through_diffusers(decoder: nn.Module) -> Decode:
    vae = decoder.vae
    if isinstance(decoder, ClipDecoder):
        return lambda z: vae.decode(z.transpose(1, 2)).sample.transpose(1, 2)
    return lambda z: vae.decode(z.flatten(0, 1)).sample.unflatten(0, z.shape[:2])


def tuned_compile(decoder: nn.Module, shape: tuple[int, ...], chunk: int, scratch: Path) -> Decode:
    """Weight norm folded, channels-last, cuDNN's search, 1x1s as products, and CUDA graphs."""
    torch.backends.cudnn.benchmark = True
    if isinstance(decoder, ClipDecoder):  # whose history a CUDA graph would overwrite
        for weight in decoder.parameters():
            weight.data = channels_last(weight.data)
        # Wan 2.2 breaks the graph, and past the default limit its blocks would be left eager.
        torch._dynamo.config.recompile_limit = 64
        decoder.vae.decoder.compile(dynamic=False, options={"conv_1x1_as_mm": True})
        return through_diffusers(decoder)
    decoder = _folded(decoder).to(memory_format=torch.channels_last)
    options = {"triton.cudagraphs": True, "conv_1x1_as_mm": True}
    compiled = torch.compile(decoder, fullgraph=True, dynamic=False, options=options)
    return _in_chunks(lambda z: compiled(z.contiguous(memory_format=torch.channels_last)), chunk)


def stock_engine(decoder: nn.Module, shape: tuple[int, ...], chunk: int, scratch: Path) -> Decode:
    """The module exported as it is, in fp16 and at a fixed shape, and run in a CUDA graph."""
    latent = torch.zeros(chunk, *shape, device="cuda", dtype=torch.half)
    graph, plan = scratch / "stock.onnx", scratch / "stock.engine"
    torch.onnx.export(
        _folded(decoder).half(), (latent,), graph, opset_version=opset(), verbose=False
    )
    plan.write_bytes(build_engine(graph, [], Cache(scratch)))
    run = Engine(plan, latent.device).runner((shape,), chunk).run
    return _in_chunks(lambda z: run(z)[0], chunk)


def _folded(decoder: nn.Module) -> nn.Module:
    for layer in list(decoder.modules()):
        if parametrize.is_parametrized(layer):
            weight = layer.weight.detach()
            parametrize.remove_parametrizations(layer, "weight")
            del layer.weight
            layer.weight = nn.Parameter(weight, requires_grad=False)
    return decoder


def _in_chunks(run: Decode, chunk: int) -> Decode:
    """A peer's only chunk is returned from its own buffer, which saves it a copy that we make."""

    def decode(latents: Tensor) -> Tensor:
        chunks = latents.flatten(0, 1).split(chunk)
        frames = run(chunks[0]) if len(chunks) == 1 else torch.cat([run(z).clone() for z in chunks])
        return frames.unflatten(0, latents.shape[:2])

    return decode
