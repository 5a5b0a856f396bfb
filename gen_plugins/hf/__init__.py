"""The transformers adapter."""
