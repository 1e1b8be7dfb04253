"""Hashing a tensor."""

import torch
import xxhash


def digest(tensor: torch.Tensor) -> str:
    """Of its dtype, its shape and every value."""
    values = tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy()
    return f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_128_hexdigest(values.data)}"
