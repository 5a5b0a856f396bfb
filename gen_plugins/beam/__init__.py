"""The one beam search, for a batch of prompts. It knows no engine.

`search.py` keeps the books, on the host. `passes.py` plans which nodes the model runs next. An
engine runs those nodes and scores their moves.
"""
