"""How models with a rank file cut text into words before merging. The file does not say."""

_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"


def _pattern(words: str, digits: str = "{1,3}", after_marks: str = "") -> str:
    marks = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*"
    return rf"{words}|\p{{N}}{digits}|{marks}|\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(without: str = "") -> str:
    upper, lower = (
        rf"[{own}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]" for own in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    return f"{_LEAD}{upper}*{lower}+{_ENDING}?|{_LEAD}{upper}+{lower}*{_ENDING}?"


_WORDS = rf"{_ENDING}|{_LEAD}\p{{L}}+"

# By the number of ranks in the file.
BY_SIZE = {
    # GPT-2, Whisper and p50k
    **dict.fromkeys(
        (50_256, 50_257, 50_280),
        r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    ),
    **dict.fromkeys((100_256, 128_000), _pattern(_WORDS)),  # cl100k and Llama 3
    151_643: _pattern(_WORDS, digits=""),  # Qwen
    163_584: _pattern(r"\p{Han}+|" + _cased_words(r"&&[^\p{Han}]")),  # Kimi
    # o200k and Llama 4
    **dict.fromkeys((199_998, 200_000), _pattern(_cased_words(), after_marks="/")),
}
