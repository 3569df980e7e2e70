"""Lowering: turns fused ops into dispatches on fixed buffers."""
