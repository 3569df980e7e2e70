"""Runs a graph on NVIDIA cards, with Triton kernels over PyTorch's memory and streams."""
