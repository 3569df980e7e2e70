"""The paged KV cache and the prefix cache, in memory and on disk."""
