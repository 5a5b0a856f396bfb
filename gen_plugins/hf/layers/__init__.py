"""Makes each kind of layer of a transformers model run over a tree."""
