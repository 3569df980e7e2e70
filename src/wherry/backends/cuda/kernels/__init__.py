"""The Triton kernels. Counts are read from memory, so that one recording serves many steps."""
