"""What is refused as too large, and why."""

MAX_VOCABULARY = 1 << 22  # A table has a row for each id up to the last. Real ones reach 300,000.
MAX_TOKEN_BYTES = (1 << 16) - 1  # A token's length takes 16 bits. Real ones stay near 1,000.
MAX_FILE_BYTES = 1 << 29  # In a tokenizer file, or in all its tokens. Real files reach 35 MB.
MAX_STOPS = 1 << 12  # While one stop string is partly matched, each character is tried on all.
MAX_STOP_CHARACTERS = 1 << 20  # In all stop strings. It also bounds the text that is held back.
