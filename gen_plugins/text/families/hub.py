"""Tokenizers of the `tokenizers` library, 0.22 to 1.0, and tokenizer.json."""

import json
from functools import partial
from typing import Any

from gen_plugins.text.families import hub_decoders
from gen_plugins.text.source import Source
from gen_plugins.text.vocabulary import by_id, check_id


def from_json(document: dict[str, Any]) -> Source:
    """Load only the parts that decoding needs. Merges are most of a file, and of its load time."""
    from tokenizers import Tokenizer

    model = dict(document["model"])
    if isinstance(model["vocab"], dict):
        for token_id in model["vocab"].values():
            check_id(token_id)  # The library would allocate a row for each id below it.
    if "merges" in model:
        model["merges"] = []
    needed = {**document, "model": model, "post_processor": None}
    return describe(Tokenizer.from_str(json.dumps(needed)))


def describe(tokenizer: Any) -> Source:
    """Describe a `Tokenizer`, or the `CompiledTokenizer` of 1.0."""
    ready = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    added = getattr(ready, "added_tokens", None)
    added = ready.get_added_tokens_decoder() if added is None else added
    ids = set(ready.get_vocab(with_added_tokens=False).values())
    literal = added.keys() - ids
    named = {i: token for i in sorted(ids | literal) if (token := ready.id_to_token(i)) is not None}
    tokens = by_id(named, "")
    special = {token_id for token_id, token in added.items() if token.special}

    decoders = _decoders(tokenizer)
    names = " + ".join(step["type"] for step in decoders[0]) if len(decoders) == 1 else "custom"
    byte_level = any(step["type"] == "ByteLevel" for steps in decoders for step in steps)
    return Source(
        partial(_decode, ready),
        named.keys(),
        (found for s in decoders for found in hub_decoders.guess(s, tokens, special, literal)),
        f"no table can express its decoder ({names})",
        # Before 1.0, the library reads an added token such as "đem" in the byte-level alphabet.
        unchecked={i for i in literal if byte_level and not tokens[i].isascii()},
        rewrites=len(decoders) != 1 or hub_decoders.rewrites(decoders[0]),
    )


def _decoders(tokenizer: Any) -> list[list[hub_decoders.Step]]:
    """The steps of the tokenizer's decoder, or the usual candidates if it does not show them."""
    if not hasattr(tokenizer, "decoder"):  # A compiled tokenizer does not say.
        return hub_decoders.USUAL_DECODERS
    if tokenizer.decoder is None:
        return [hub_decoders.flatten(None)]
    try:
        return [hub_decoders.flatten(json.loads(tokenizer.decoder.__getstate__()))]
    except Exception:  # It is written in Python.
        return []


def _decode(tokenizer: Any, ids: list[int], skip_special_tokens: bool) -> str:
    return tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
