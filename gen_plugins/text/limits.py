"""What is refused as too large, and why."""

MAX_VOCABULARY = 1 << 22
"""Ids in a table, which has a row for each id up to the highest. Real ones reach 300,000."""

MAX_TOKEN_BYTES = (1 << 16) - 1
"""Bytes in one token, whose length takes 16 bits. Real ones stay near 1,000."""

MAX_FILE_BYTES = 1 << 29
"""Bytes in a tokenizer file, or in all tokens together. Real files reach 35 MB."""

MAX_STOPS = 1 << 12
"""Stop strings in a stream. While one is partly matched, each character is tried on all."""

MAX_STOP_CHARACTERS = 1 << 20
"""Characters in all of a stream's stop strings. This also bounds the text that it holds back."""
