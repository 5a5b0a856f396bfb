"""The limits on what a request may bring."""

MAX_CANDIDATES = 100_000  # For one prompt of a score.
MAX_SCORES = 2_000_000  # For all prompts of one request to the score route.
MAX_ALL_THOUGHTS = 16_384  # For all prompts of one request to the search route.
MAX_CHOICES = 500_000
MAX_CHOICE_CHARACTERS = 32_000_000
MAX_FILTER_IDS = 1_000_000
MAX_PROMPTS = 1024  # In one request to the search route.
MAX_STOP_BYTES, MAX_ALL_STOP_BYTES = 256, 1024  # In one stop string, and in all together.
MAX_WHERE_CHARS = 4_000_000
MAX_BOOSTS = 100_000  # For one prompt.
