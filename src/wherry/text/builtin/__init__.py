"""Prompt formats that Ollama has built in, for its models that carry no template."""
