"""The three ways to run nodes through a transformers model, and the choice among them.

`tree.py` is the fast one. `plain.py` works for any model, and `forced.py` for any with gradients.
"""
