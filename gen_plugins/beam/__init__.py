"""The one beam search, for a batch of prompts. It knows no engine, and imports no torch.

Each prompt's beams are nodes of a tree that hangs from the prompt. `search.py` holds the state of
the search, `ranking.py` picks the best moves of a step, and `passes.py` plans which nodes the model
runs next. The glossary in docs/architecture.md defines these words.
"""
