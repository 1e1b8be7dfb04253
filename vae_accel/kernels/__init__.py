"""GPU kernels, each beside its PyTorch reference. Importing a kernel module needs Triton."""
