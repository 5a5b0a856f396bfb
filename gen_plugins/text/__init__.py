"""Token ids to text: tables, streams, stop strings and token text."""

from gen_plugins.text._stream import Stream
from gen_plugins.text.chunk import Chunk, Token
from gen_plugins.text.detokenizer import Detokenizer

__all__ = ["Chunk", "Detokenizer", "Stream", "Token"]
