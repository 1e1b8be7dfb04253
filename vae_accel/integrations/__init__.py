"""Working with diffusers and torch.distributed."""
