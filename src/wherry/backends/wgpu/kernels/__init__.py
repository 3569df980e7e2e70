"""The kernels, each a function from its few compile-time choices to WGSL."""
