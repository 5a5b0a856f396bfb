"""Runs the search's tree on any torch model. It imports neither engine.

An engine implements `runner.Runner`, or `tree.TreeRunner` if its nodes share one copy of their
prompt. `search.py`, `score.py` and `self_check.py` are written once against that.
"""
