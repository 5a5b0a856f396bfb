"""Search and score with any PyTorch model, given as a function that takes one step."""

from gen_plugins.errors import require

require("torch", "torch")

from gen_plugins.pytorch.calls import score, search  # noqa: E402

__all__ = ["score", "search"]
