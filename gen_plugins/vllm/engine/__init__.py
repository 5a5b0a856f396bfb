"""Runs in the engine core, beside the scheduler."""
