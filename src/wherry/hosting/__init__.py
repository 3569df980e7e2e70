"""The hosts that hold loaded models: in runner processes, or in the caller's own."""
