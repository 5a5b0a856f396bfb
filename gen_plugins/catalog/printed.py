"""Lists as programs print them: `[np.int64(3), np.int64(200)]`, `{3,200}`, `[ 3. 200.]`."""

import re
from decimal import Decimal

# What programs write for a missing value. Among texts, only Hive's \N is one.
NULL_WORDS = frozenset("NULL null Null None NA N/A n/a NaN nan NAN <NA> #N/A \\N".split())
_NULLS = frozenset(map(str.lower, NULL_WORDS))

# Repeats are possessive, so that a long cell that nearly matches costs one pass.
_MAKER = r"(?:(?:np|numpy|torch)\.\w++|tensor|array|Decimal)"
_KEYWORDS = r"(?:,\s*+\w++=(?:\([^()]*+\)|[^(),]*+))*+"
_SCALAR = re.compile(rf"\b{_MAKER}\(([^(),\[\]]*+){_KEYWORDS}\)")
_WRAPPERS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rf"(?:{_MAKER}|list)\(\[(.*)\]{_KEYWORDS}\)",
        # As R, SQL and Scala write them.
        r"(?:c|ARRAY|Array|ArrayBuffer|ArraySeq|List|Vector|WrappedArray)[\[(](.*)[\])]",
        r"\{(.*)\}",
        r"\[\s*+\[([^\[\]]*+)\]\s*+\]",  # A batch of one.
    )
]
# Hive parts the entries of an array with \x02.
_SEPARATOR = re.compile(r"\s*+[,;|_\x02]\s*+|\s++|(?<=[0-9])-")  # "3-200" is two codes.
_NUMERAL = re.compile(r"[-+]?[0-9]{1,18}+(?:\.[0-9]{0,30}+)?+(?:[eE][-+]?[0-9]{1,2}+)?+")
# The usual ways to write numbers, which are read without a loop over each.
NUMBER = re.compile(r"[0-9]{1,18}+")
_BARE = rf"\s*+{NUMBER.pattern}(?:(?:\s*+[,;|_]\s*+|\s++|-){NUMBER.pattern})*+\s*+"
PLAIN_NUMBERS = re.compile(rf"{_BARE}|\s*+[\[(]{_BARE},?[\])]\s*+")
_ENTRY = re.compile(r"""'([^']*+)'|"([^"]*+)"|([^\s,'"]++)""")


def is_null(cell: object) -> bool:
    return isinstance(cell, str) and cell.strip().lower() in _NULLS


def unwrapped(cell: str) -> str:
    """Remove the names of types, and put any list in square or round brackets."""
    text = _SCALAR.sub(r"\1", cell.strip())
    for wrapper in _WRAPPERS:
        if inside := wrapper.fullmatch(text):
            text = f"[{inside[1]}]"
    return text


def is_list(text: str) -> bool:
    return text[:1] + text[-1:] in ("[]", "()")


def entries(text: str) -> list[str]:
    """The entries of an unwrapped list, without their quotes."""
    return ["".join(groups) for groups in _ENTRY.findall(text[1:-1])]


def numerals(text: str) -> list[str]:
    """The parts of an unwrapped cell that should each be a number."""
    if not is_list(text):
        return _SEPARATOR.split(text)
    parts = _SEPARATOR.split(text[1:-1].strip().removesuffix(","))
    return [part.strip("'\"").removesuffix("L") for part in parts]


def is_numeral(text: str) -> bool:
    return bool(_NUMERAL.fullmatch(text))


def whole_number(text: str) -> int | None:
    """The integer that the text spells, or None. 1.5194e+05 has lost a digit, so it is None."""
    if not is_numeral(text):
        return None
    _, digits, exponent = (number := Decimal(text)).as_tuple()
    is_exact = int(exponent) <= 0 or (len(digits) == 1 and ".e" in text)  # As NumPy prints 200.
    return int(number) if is_exact and number == int(number) else None
