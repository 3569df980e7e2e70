"""Runs language models on your own machine."""
