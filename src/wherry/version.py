"""Version numbers."""

VERSION = "0.1.0"
# Clients and registries compare it with Ollama's releases, to decide what they may send.
OLLAMA_API_VERSION = "0.40.0"
