"""Each kernel, written once over the kernel language and the instruction sets."""
