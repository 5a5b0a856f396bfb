"""The transformers adapter."""

from gen_plugins.errors import require

require("torch", "transformers")
require("transformers", "transformers")

from gen_plugins.hf.beam_search import TrieBeamSearch  # noqa: E402
from gen_plugins.hf.processor import TrieLogitsProcessor  # noqa: E402
from gen_plugins.hf.score import score  # noqa: E402
from gen_plugins.hf.search import search  # noqa: E402
from gen_plugins.hf.streamers import TextIteratorStreamer, TextStreamer  # noqa: E402

__all__ = [
    "TextIteratorStreamer",
    "TextStreamer",
    "TrieBeamSearch",
    "TrieLogitsProcessor",
    "score",
    "search",
]
