"""Runs a graph on NVIDIA GPUs, with Triton kernels over PyTorch's memory and streams."""
