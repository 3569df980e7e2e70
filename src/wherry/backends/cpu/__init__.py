"""The CPU back end: kernels staged in Python and compiled by LLVM at run time."""
