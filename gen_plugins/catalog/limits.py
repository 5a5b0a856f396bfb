"""What a catalog file may hold, and how much of it is in memory at once."""

MAX_LINE_CHARS = 2**24  # One line or cell, so that a file with no line breaks is refused early.
MAX_ITEM_CHARS = 1_000_000  # One item's text: about what the limit on its tokens allows.
MAX_TITLE_ROWS = 100  # How far down a header is looked for.

BATCH_ROWS = 2**12  # Rows that are Python objects.
ARRAY_ROWS = 2**16  # Rows that stay in arrays.
CHUNK_CHARS = 2**18
