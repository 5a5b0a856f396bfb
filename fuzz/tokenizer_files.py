"""Damages a small tokenizer file of each format. It must load and work, or be refused by name."""

import io
import json
import random
from base64 import b64encode
from functools import cache
from pathlib import Path

from gen_plugins import GenPluginsError
from gen_plugins.text import Detokenizer

TOKENS = ["<s>", "a", "▁b", "▁", "Ġc", "##d", "ä", "½", "ł", "<0xE4>", "<0xBD>", "<0xA0>", "e</w>"]
BYTES = [b"a", b" b", b"\xe4", b"\xbd", b"\xa0"]
ODD_VALUES = [None, True, 0, -1, 3, 70_000, 2**32, 2**70, 1.5, "", " ", "▁", "\ud800", "a" * 99]
ODD_VALUES += [[], {}, [[]], "Fuse", "Strip", "Unigram", {"Regex": "(a*)*"}, {"type": "ByteLevel"}]
DECODERS = [
    {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True},
    {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
    {"type": "WordPiece", "prefix": "##", "cleanup": True},
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    {"type": "BPEDecoder", "suffix": "</w>"},
]


def fuzz_one(rng: random.Random, folder: Path) -> None:
    files = rng.choice([tokenizer_json, tekken, rank_file, sentencepiece_model])(rng)
    damaged = rng.choice(list(files))
    for name, content in files.items():
        if not isinstance(content, bytes):
            if name == damaged and rng.random() < 0.8:
                content, damaged = mutate_json(rng, content), None
            content = json.dumps(content).encode()
        (folder / name).write_bytes(mutate_bytes(rng, content) if name == damaged else content)
    try:
        detok = Detokenizer.from_pretrained(folder / next(iter(files)))
    except GenPluginsError as error:
        if str(folder) not in str(error):
            raise AssertionError(f"the error names no file: {error}") from error
    else:
        exercise(rng, detok)
    finally:
        for name in files:
            (folder / name).unlink()


def exercise(rng: random.Random, detok: Detokenizer) -> None:
    ids, skip = rng.choices(range(-1, 20), k=12), rng.random() < 0.5
    stream = detok.stream(skip_special_tokens=skip)
    text = stream.push(ids, logprobs=[0] * len(ids)).text + stream.finish()
    if detok.fallback_reason is None and text != detok.decode(ids, skip_special_tokens=skip):
        raise AssertionError(f"the stream and decode differ on {ids}")
    if detok.fallback_reason is None and stream.finish_reason:
        raise AssertionError(f"a table failed: {stream.stop_reason}")


def tokenizer_json(rng: random.Random) -> dict:
    vocab = {token: token_id for token_id, token in enumerate(TOKENS)}
    model = rng.choice(
        [
            {"type": "BPE", "vocab": vocab, "merges": []},
            {"type": "Unigram", "vocab": [[token, -1.0] for token in TOKENS], "unk_id": 0},
        ]
    )
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": 0, "content": "<s>", "special": True, **flags}]
    added.append({"id": len(TOKENS), "content": "đem", "special": False, **flags})
    steps = [step for step in DECODERS if rng.random() < 0.25]
    decoder = {"type": "Sequence", "decoders": steps}
    return {"tokenizer.json": {"added_tokens": added, "decoder": decoder, "model": model}}


def tekken(rng: random.Random) -> dict:
    vocab = [{"rank": i, "token_bytes": b64encode(each).decode()} for i, each in enumerate(BYTES)]
    config = {"default_vocab_size": 7, "default_num_special_tokens": 2}
    special = [{"rank": 0, "token_str": "<s>"}]
    return {"tekken.json": {"config": config, "vocab": vocab, "special_tokens": special}}


def rank_file(rng: random.Random) -> dict:
    ranks = b"".join(b"%s %d\n" % (b64encode(each), i) for i, each in enumerate(BYTES))
    config = {
        "added_tokens_decoder": {"6": {"content": "[EOS]", "special": True}},
        "eos_token": "x",
    }
    return {"tiktoken.model": ranks, "tokenizer_config.json": config}


def sentencepiece_model(rng: random.Random) -> dict:
    return {"tokenizer.model": trained(rng.random() < 0.5)}


@cache
def trained(byte_fallback: bool) -> bytes:
    from sentencepiece import SentencePieceTrainer

    SentencePieceTrainer.train(
        sentence_iterator=iter(["a bad cab", "a dab"]),
        model_writer=(model := io.BytesIO()),
        vocab_size=9 + 256 * byte_fallback,
        byte_fallback=byte_fallback,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def mutate_json(rng: random.Random, value):
    """A copy with one value, at any depth, replaced or removed."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutate_json(rng, copy[key])
    return copy


def mutate_bytes(rng: random.Random, content: bytes) -> bytes:
    data = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        end = start + rng.choice([0, 1, 1, 1, 8, len(data)])
        data[start:end] = rng.choice(
            [b"", rng.randbytes(1), b"9" * rng.randint(1, 12), b"\n", data[:9]]
        )
    return bytes(data)
