"""Prompts for the models that name one of Ollama's built-in formats and carry no template.

The markup is each vendor's. The instructions inside it are in our own words.
"""
