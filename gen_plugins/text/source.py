"""What we learn from a tokenizer, and the check that decides whether a table may replace it."""

import random
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from gen_plugins.errors import InputError
from gen_plugins.text._table import Table
from gen_plugins.text.vocabulary import Vocabulary

Decode = Callable[[list[int], bool], str]
"""A tokenizer's own decoding of ids, with `skip_special_tokens`."""


@dataclass(frozen=True)
class Source:
    """A tokenizer whose table is a guess until it is checked."""

    decode: Decode  # Must be picklable, as a detokenizer without a table keeps it.
    ids: Collection[int]
    guesses: Iterable[Vocabulary] = ()
    why_no_guess: str = ""
    unchecked: Collection[int] = ()  # The ids that we decode differently on purpose.
    hides_special: bool = False  # `decode` has no way to show special tokens.
    rewrites: bool = False  # A later token can change text that is already decoded.


def is_failure(error: BaseException) -> bool:
    """Whether this is an exception or a Rust panic, and not an interrupt such as Ctrl-C."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


def run(decode: Decode, ids: list[int], skip_special_tokens: bool) -> str:
    try:
        return decode(ids, skip_special_tokens)
    except BaseException as error:
        if not is_failure(error):
            raise
        raise InputError(f"the tokenizer's decode raises {error!r} on ids {_brief(ids)}") from error


def find_table(source: Source) -> Table | str:
    """The first guess that decodes as the tokenizer does, or else why there is none."""
    reason = source.why_no_guess
    for vocabulary in source.guesses:
        table = Table(vocabulary)
        if not (reason := _difference(table, vocabulary, source)):
            return table
    return reason


def _difference(table: Table, vocabulary: Vocabulary, source: Source) -> str:
    for ids in _samples(table, vocabulary, source):
        has_special = any(token_id in vocabulary.special for token_id in ids)
        for skip in (True, False) if has_special and not source.hides_special else (True,):
            try:
                own = run(source.decode, ids, skip)
            except InputError as error:
                return str(error)
            if own != table.decode(ids, skip):
                return f"no table decodes ids {_brief(ids)} as it does"
    return ""


def _brief(ids: list[int]) -> str:
    return str(ids) if len(ids) <= 8 else f"[{ids[0]}, ..., {ids[-1]}]"


def _samples(table: Table, vocabulary: Vocabulary, source: Source) -> Iterator[list[int]]:
    """Valid text that shows a decoder's habits at the edges, and then every whole token."""
    pieces = vocabulary.pieces
    ids = [token_id for token_id in source.ids if token_id not in source.unchecked]
    whole = [i for i, text in zip(ids, table.whole_texts(ids), strict=True) if text != "\ufffd"]
    special = sorted(set(vocabulary.special).intersection(whole))
    plain = [token_id for token_id in whole if token_id not in vocabulary.special]
    blank = sorted((i for i in plain if pieces[i].isspace()), key=lambda i: (len(pieces[i]), i))
    spaces = [token_id for token_id in blank if not pieces[token_id].strip(b" ")]
    spaced = [token_id for token_id in plain if b" " in pieces[token_id][1:]]

    rng = random.Random(0)
    words = rng.sample(plain, min(len(plain), 24))
    edges = [*special[:4], *spaces[:4], *blank[:2], *spaced[:2], *words[:4]]
    yield from ([first, second, *words[:1]] for first in edges for second in edges)
    yield from ([word, last] for word in words for last in edges)

    single = {pieces[i][0]: i for i in ids if len(pieces[i]) == 1}
    if all(byte in single for byte in "é你😀".encode()):
        yield [single[byte] for byte in "é你😀".encode()]
    # Special tokens go apart, so that the bulk need not be decoded both with them and without.
    for group in (special, plain):
        yield from (words[:1] + group[i : i + 4096] for i in range(0, len(group), 4096))
