"""The regular expressions of `pattern` and `patternProperties`."""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import groupby, pairwise

from gen_plugins.errors import InputError, require

MAX_PATTERN, MAX_MATCHED = 10_000, 4096  # The characters of a pattern, and of a text that we test.

_ESCAPED_CODE = r"\\u\{([0-9a-fA-F]{1,6})\}|\\u([0-9a-fA-F]{4})|\\x([0-9a-fA-F]{2})"
_TOKEN = re.compile(
    rf"\[(?:[^\]\\]|\\.)*+\]|{_ESCAPED_CODE}|\\[pP]\{{\w*\}}|\\c[A-Za-z]|\\.|"
    r"\(\?<?[=!]|\)\?\??|\{[0-9]+,?[0-9]*\}|.",
    re.S,
)
_LOOKS_AROUND = ("(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B")
_UNSAFE = ['"', "\\", *map(chr, range(32))]  # A JSON string cannot hold these unescaped.
_NOT_UNSAFE = r'[^\x00-\x1f\\"'
_NEGATED = {".": "]", r"\D": r"\d]", r"\S": r"\s]", r"\W": r"\w]"}
_END = 0x110000
SCAN_SECONDS = 0.025  # For xgrammar to try 50,000 tokens where a pattern takes nearly any text.


@lru_cache(256)
def searcher(pattern: str) -> Callable[[str], bool] | None:
    """Tests whether a text has a match. None if the pattern cannot be run in linear time.

    A client writes both the pattern and the text, so Python's `re`, which backtracks, could
    stall a server. Pydantic, which xgrammar needs anyway, has an engine that does not.
    """
    core = require("pydantic_core", "xgrammar")
    try:
        return core.SchemaValidator(core.core_schema.str_schema(pattern=pattern)).isinstance_python
    except (core.SchemaError, ValueError):
        return None


def looks_around(pattern: str) -> bool:
    """Whether it has an assertion that xgrammar passes over."""
    return any(token in _LOOKS_AROUND for token in _tokens(pattern))


def for_json(pattern: str) -> str:
    """The pattern for a string as JSON writes it.

    xgrammar matches the text between the quotes, and for some patterns lets a raw quote through.
    The model could then close the string and write any field that it likes.
    """
    return "".join(map(_safe, _tokens(pattern)))


def other_than(names: Iterable[str], depth: int) -> str:
    """A pattern for keys without escapes that are none of `names`.

    Such a key may share up to `depth` first characters with a name.
    """
    ordered = sorted({name for name in names if not set(name).intersection(_UNSAFE)})
    options, heads = [], ""
    for head, group in groupby(filter(None, ordered), lambda name: name[0]):
        heads += head
        if depth:
            options.append(_literal(ord(head)) + other_than((n[1:] for n in group), depth - 1))
    options.append(_class(lambda character: character not in heads, heads) + _safe(".") + "*")
    return f"(?:{'|'.join(options)}{'' if '' in ordered else '|'})"


def are_disjoint(one: str, other: str) -> bool:
    """Whether no text matches both, as shown by how they must begin or end."""
    for ends in zip(_fixed_ends(one), _fixed_ends(other), strict=True):
        for atoms in zip(*ends, strict=False):
            first, second = map(_matcher, atoms)
            samples = map(chr, _boundaries("".join(atoms))[:-1])
            if first and second and not any(first(c) and second(c) for c in samples):
                return True
    return False


def compile_seconds(pattern: str) -> float:
    """Estimates xgrammar's time, which goes to the positions where much text matches."""
    groups = [[0.0]]  # For each open group, the cost of each of its parts.
    for token in _tokens(pattern):
        if token[0] == "(":
            groups.append([0.0])
        elif token[0] == ")" and len(groups) > 1:
            inner = sum(groups.pop())
            groups[-1].append(inner)
        elif token[0] == "{" and (counts := re.findall("[0-9]+", token)):
            once, count = groups[-1][-1], max(int(counts[-1][:9]), 1)
            # A long repeat needs no more scans than one of 128, but reading it is quadratic.
            groups[-1][-1] = max(once * min(count, 128), 2e-6 * count**2)
        else:
            matches = _matcher(token) or token.startswith  # Python cannot read "*", for one.
            share = sum(bool(matches(each)) for each in "   etaoi") / 8  # Of ordinary text.
            groups[-1].append(5e-4 + SCAN_SECONDS * share**2)
    return sum(map(sum, groups))


def _tokens(pattern: str) -> list[str]:
    if len(pattern) > MAX_PATTERN:
        raise InputError(f"the pattern {pattern!r:.60} is over {MAX_PATTERN:,} characters long")
    return [found[0] for found in _TOKEN.finditer(pattern)]


def _fixed_ends(pattern: str) -> tuple[list[str], list[str]]:
    """The atoms that a match's first characters must fit, and its last ones, last first."""
    tokens, depth = _tokens(pattern), 0
    for token in tokens:
        depth += token.startswith("(") - token.startswith(")")
        if (token == "|" and not depth) or pattern.startswith("(?i"):
            return [], []

    def from_start() -> Iterator[str]:
        for token, following in pairwise([*tokens[1:], ""]):
            if token[0] in "()+{$" or following[:1] in ("*", "?", "{"):
                return
            yield token

    def from_end() -> Iterator[str]:
        for token in reversed(tokens[:-1]):
            if token[0] in ")*+?{}^":
                return
            yield token

    starts, ends = tokens[:1] == ["^"], tokens[-1:] == ["$"]
    return [*from_start()] if starts else [], [*from_end()] if ends else []


@lru_cache(1024)
def _safe(token: str) -> str:
    """One token of a pattern, changed so that it matches no character that JSON must escape."""
    if token.startswith(")?"):  # xgrammar lets `(ab*)?` match "b", but reads `(ab*|)` rightly.
        return "|)"
    if token in _NEGATED:
        return _NOT_UNSAFE + _NEGATED[token]
    if token.startswith("[^"):
        return _NOT_UNSAFE + "\\" * token.startswith("[^-") + token[2:]
    matches = _matcher(token) if token[0] in "[\\" or token in _UNSAFE else None
    if matches is None or not (unsafe := [each for each in _UNSAFE if matches(each)]):
        return token
    escapes = (json.dumps(each)[1:-1].replace("\\", r"\\") for each in unsafe)
    return _class(matches, token) or f"(?:{'|'.join(escapes)})"


def _matcher(atom: str) -> Callable[[str], object] | None:
    """Tests one character against an atom. None if it is no atom that Python reads."""
    atom = re.sub(r"\\u\{(\w+)\}", lambda found: rf"\U{found[1]:0>8}", atom)
    atom = re.sub(r"\\c([A-Za-z])", lambda found: _literal(ord(found[1]) % 32), atom)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return None if atom in _LOOKS_AROUND else re.compile(atom, re.ASCII).fullmatch
    except re.error:
        return None


def _boundaries(text: str) -> list[int]:
    """The code points, sorted, between which a class written as `text` cannot change."""
    codes = [*map(ord, text), *(int("".join(each), 16) for each in re.findall(_ESCAPED_CODE, text))]
    around = (code + step for code in codes if code < _END for step in (0, 1))
    return sorted({*range(129), 0xD800, 0xE000, _END, *around})


def _class(matches: Callable[[str], object], text: str) -> str:
    """A class of the characters that match and need no escape. Empty if there are none."""

    def is_in(span: tuple[int, int]) -> bool:
        first = chr(span[0])
        return first not in _UNSAFE and not 0xD800 <= span[0] < 0xE000 and bool(matches(first))

    runs = [list(run) for kept, run in groupby(pairwise(_boundaries(text)), is_in) if kept]
    ranges = "".join(f"{_literal(run[0][0])}-{_literal(run[-1][1] - 1)}" for run in runs)
    return ranges and f"[{ranges}]"


def _literal(code: int) -> str:
    return rf"\x{code:02x}" if code < 128 else rf"\u{{{code:x}}}"
