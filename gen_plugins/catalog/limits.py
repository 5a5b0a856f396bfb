"""What a catalog file may hold, and how much of it is in memory at once."""

MAX_LINE_CHARS = 2**24  # One line or cell, so that a file with no line breaks is refused early.
TOO_LONG = f"the row is over the limit of {MAX_LINE_CHARS:,} characters"
MAX_ITEM_CHARS = 1_000_000  # One item's text: about what the limit on its tokens allows.
MAX_TITLE_ROWS = 100  # How far down a header is looked for.
MAX_WRAPPER_KEYS = 2**12  # In a JSON object with this many keys, each key is a row.
SAMPLE_ROWS = 1000  # These rows show a file's layout, and the kind of its items.

BATCH_ROWS = 2**12  # Rows that are Python objects.
ARRAY_ROWS = 2**16  # Rows that stay in arrays.
CHUNK_CHARS = 2**18
