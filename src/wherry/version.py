"""Version numbers."""

VERSION = "0.1.0"
# Clients compare /api/version with Ollama's releases to decide which features they may use.
OLLAMA_API_VERSION = "0.24.0"
