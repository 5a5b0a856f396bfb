"""Attention over a tree: each node attends to its prompt, and to its own path from the root."""
