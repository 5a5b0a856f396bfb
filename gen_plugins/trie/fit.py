"""Checks that a trie suits the model and the tokenizer that it is used with."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows.encoder import Encoder
from gen_plugins.rows.limits import MAX_TOKEN_ID
from gen_plugins.trie.trie import Trie, contents_of, view_of


def as_eos_ids(given: Any) -> tuple[int, ...]:
    """One id or several, as a sorted tuple."""
    given = given.tolist() if hasattr(given, "tolist") else given
    listed = () if given is None else given if isinstance(given, Iterable) else (given,)
    try:
        ids = tuple(sorted(set(map(operator.index, listed))))
    except TypeError:
        raise InputTypeError(f"EOS token ids must be integers, not {given!r:.60}") from None
    if not ids:
        raise InputError("an EOS token id is needed, to end an item")
    if ids[0] < 0 or ids[-1] > MAX_TOKEN_ID:
        raise InputError(f"EOS token ids must be from 0 to {MAX_TOKEN_ID}, not {given!r:.60}")
    return ids


def check_model(trie: Trie, eos_token_ids: tuple[int, ...], vocab_size: int | None) -> None:
    """Refuse a trie with EOS inside an item, or with a token that the model cannot write."""
    nodes = contents_of(trie).nodes
    if (key := (vocab_size, eos_token_ids)) in nodes.fits or key in nodes.whole.fits:
        return
    for token in eos_token_ids:
        if vocab_size is not None and token >= vocab_size:
            raise InputError(f"EOS token id {token} is beyond the model's {vocab_size:,} tokens")
        if (item := _item_with(trie, token)) is not None:
            raise InputError(
                f"{item} holds the EOS token ({token}). "
                "Leave it out: EOS is allowed wherever an item ends"
            )
    if vocab_size is not None:
        for token in nodes.vocabulary[np.searchsorted(nodes.vocabulary, vocab_size) :][::-1]:
            if (item := _item_with(trie, int(token))) is not None:
                raise InputError(
                    f"{item} holds token id {token}, beyond the model's vocabulary of "
                    f"{vocab_size:,} tokens. Was the trie built for another model?"
                )
    is_clear = not np.isin(eos_token_ids, nodes.vocabulary).any()
    is_clear &= vocab_size is None or int(nodes.vocabulary[-1]) < vocab_size
    (nodes.whole if is_clear else nodes).fits.add(key)  # Then every filter of the trie fits too.


def check_special_tokens(trie: Trie, eos_token_ids: Iterable[int]) -> None:
    """With no tokenizer at hand, refuse a trie whose own has none of the model's EOS ids."""
    stored, eos = contents_of(trie).fingerprint, set(eos_token_ids)
    if stored and stored.special and eos and eos.isdisjoint(stored.special):
        raise InputError(
            f"the trie was built for another tokenizer: the model's EOS ({min(eos)}) is no special "
            "token of that one. Build it again with this model's. If it is this model's, pass it "
            "as tokenizer=, which checks the trie's own tokens"
        )


def check_tokenizer(trie: Trie, tokenizer: Any) -> None:
    """Refuse a trie that was built with a tokenizer that spells its tokens differently."""
    stored = contents_of(trie).fingerprint
    if stored and not stored.fits(Encoder.of(tokenizer).spell):
        raise InputError(
            "the trie was built for another tokenizer; build it again with this model's"
        )


def _item_with(trie: Trie, token: int) -> str | None:
    """The name of some item that holds `token`, for a message."""
    nodes, items = contents_of(trie)[:2]
    if (end := nodes.end_through(token)) is None:
        return None
    names, _ = view_of(trie).items_at(np.array([end]))
    return f"{'row' if items.ids is None else 'item'} {names[0]!r:.80}" if names else "an item"
