"""Runs in each worker, beside the model."""
