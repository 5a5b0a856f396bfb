"""tiktoken and Tekken. Both list each token's bytes, so their tables need no check."""

from base64 import b64decode
from contextlib import suppress
from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.text.vocabulary import Vocabulary, by_id, check_id

# Tekken files of version 7 and before leave these to the library.
_FIRST_TEKKEN_SPECIALS = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]
[TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE]
[SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"""


def listed(text: str) -> dict[int, bytes]:
    """The tokens of a rank file, by id."""
    pieces: dict[int, bytes] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (fields := line.split()):
            continue
        try:
            encoded, rank = fields
            # Whisper's file writes an empty token as "=".
            token_id, piece = int(rank), b"" if encoded == "=" else b64decode(encoded, None, True)
        except ValueError:
            raise InputError(f"line {number} is not base64 and a rank: {line[:40]!r}") from None
        if token_id in pieces:
            raise InputError(f"line {number} repeats rank {token_id}")
        pieces[token_id] = piece
    if not pieces:
        raise InputError("it has no tokens")
    return pieces


def from_rank_file(ranks: dict[int, bytes], config: dict[str, Any]) -> Vocabulary:
    """`config` is the tokenizer_config.json beside the file, where Kimi keeps added tokens."""
    pieces, special, named = dict(ranks), set(), _named_specials(config)
    for key, token in (config.get("added_tokens_decoder") or {}).items():
        pieces[int(key)] = token["content"].encode()
        if token.get("special") or token["content"] in named:
            special.add(int(key))
    return Vocabulary(by_id(pieces, b""), special)


def _named_specials(config: dict[str, Any]) -> list[Any]:
    tokens = [value for key, value in config.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        tokens += config.get(key) or ()
    return [token.get("content") if isinstance(token, dict) else token for token in tokens]


def from_encoding(encoding: Any) -> Vocabulary:
    check_id(encoding.max_token_value)
    pieces = {}
    for token_id in range(encoding.n_vocab):
        with suppress(KeyError):
            pieces[token_id] = encoding.decode_single_token_bytes(token_id)
    special = encoding.encode_single_token
    return Vocabulary(by_id(pieces, b""), set(map(special, encoding.special_tokens_set)))


def from_tekken_json(document: dict[str, Any]) -> Vocabulary:
    size = document["config"]["default_vocab_size"]
    reserved = document["config"]["default_num_special_tokens"]
    if not (isinstance(size, int) and isinstance(reserved, int)):
        raise InputError(f"its token counts, {size!r} and {reserved!r}, must be integers")
    check_id(size - 1)
    if not 0 <= reserved <= size <= reserved + len(document["vocab"]):
        listed = len(document["vocab"])
        raise InputError(f"it declares {size} tokens, {reserved} special, but lists {listed}")

    if (specials := document.get("special_tokens")) is None:
        names = _FIRST_TEKKEN_SPECIALS.split()[:reserved]
    else:
        names = [token["token_str"] for token in specials]
    if len(names) > reserved:
        raise InputError(f"it declares {reserved} special tokens, but lists {len(names)}")
    names += [f"<SPECIAL_{token_id}>" for token_id in range(len(names), reserved)]

    pieces = [name.encode() for name in names]
    for rank, token in enumerate(document["vocab"][: size - reserved]):
        if token["rank"] != rank:
            raise InputError(f"token {rank} of its vocab has rank {token['rank']!r}")
        pieces.append(b64decode(token["token_bytes"], validate=True))
    return Vocabulary(pieces, range(reserved))


def from_tekkenizer(tokenizer: Any) -> Vocabulary:
    reserved = range(tokenizer.num_special_tokens)
    pieces = [tokenizer.id_to_piece(token_id).encode() for token_id in reserved]
    pieces += map(tokenizer.id_to_byte_piece, range(len(reserved), tokenizer.n_words))
    return Vocabulary(pieces, reserved)
