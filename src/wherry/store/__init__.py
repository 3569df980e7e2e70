"""Models on disk, in Ollama's layout, and the ways in which they get there."""
