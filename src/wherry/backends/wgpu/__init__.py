"""The portable GPU back end: WGSL written from Python, run by wgpu on Metal and Vulkan."""
