"""Texts that every tokenizer family must get through, and ways to feed them in."""

TEXTS = [
    "Hello, world! It's a test: don't stop. Is it?",
    "  two spaces,\ta tab\n\nand   lines \n",
    "你好，世界。龘靐齉 are rare characters",
    "안녕하세요 뷁 똠방각하",
    "👩‍👩‍👧‍👦 🇯🇵 👍🏽 😀!",
    "é ñ ü đem Привет مرحبا नमस्ते 𝔘𝔫𝔦",
    "THE LITTLE TREE the tree",
]


def stepped(stream, ids):
    """Each step's text, and last that of `finish`."""
    return [*map(stream.step, ids), stream.finish()]


def in_chunks(ids, rng, *, largest=6):
    start = 0
    while start < len(ids):
        size = rng.randint(0, largest)
        yield ids[start : start + size]
        start += size


def byte_ids(detok, size):
    """An id for each single byte that has one."""
    pieces = ((detok.token_bytes(token_id), token_id) for token_id in range(min(size, 1300)))
    return {piece[0]: token_id for piece, token_id in pieces if len(piece) == 1}
