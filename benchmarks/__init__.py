"""A package in its own right, so that no installed package of this name can hide it."""
