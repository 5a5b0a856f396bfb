"""The names of served tries."""

import re

DEFAULT = "default"  # The trie of a request that names none.
NONE = "none"  # What a request names to have no trie.
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
