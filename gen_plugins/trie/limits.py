"""The limits of a trie. Each follows from the width of a stored number."""

MAX_TOKEN_ID = 2**31 - 1
MAX_ITEMS = 2**31 - 1
MAX_NODES = 2**31 - 1
MAX_ITEM_TOKENS = 65_000
