"""Lowering: turns fused ops into kernel launches on fixed buffers."""
