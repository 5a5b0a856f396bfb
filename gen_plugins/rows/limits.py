"""The limits of a trie. Most follow from the width of a stored number."""

from gen_plugins.errors import InputError

MAX_TOKEN_ID = 2**31 - 1
MAX_ITEMS = 2**31 - 1
MAX_NODES = 2**31 - 1
MAX_ITEM_TOKENS = 65_000
MAX_ATTRIBUTES = 256
MAX_ATTRIBUTE_NAME = 128


def check_item_count(count: int) -> None:
    if count > MAX_ITEMS:
        raise InputError(f"{count:,} items are over the limit of {MAX_ITEMS:,}")
