"""Reads the catalog files that people keep."""
