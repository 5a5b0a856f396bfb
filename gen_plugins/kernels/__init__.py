"""Masking of logits."""
