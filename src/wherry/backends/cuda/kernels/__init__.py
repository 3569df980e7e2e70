"""The Triton kernels. Counts are read from memory, so that one capture serves many steps."""
