"""The tokenizers that every scenario runs over. A new one is covered by adding a line.

Those marked `engine` need transformers or mistral-common; the rest also run on tokenizers 1.0.
"""

import atexit
import json
import shutil
import tempfile
from base64 import b64decode
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from gen_plugins.text import Detokenizer

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
BERT = "google-bert/bert-base-uncased"
WORDS = r" ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def hub_file(repo, name="tokenizer.json"):
    cached = try_to_load_from_cache(repo, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repo, name))


def package_file(package, name):
    """A data file of a package, without importing it."""
    return Path(find_spec(package).origin).parent / name


V1 = package_file("mistral_common", "data/tokenizer.model.v1")
V3 = V1.with_name("mistral_instruct_tokenizer_240323.model.v3")
TEKKEN = V1.with_name("tekken_240911.json")
LLAMA3 = package_file("llama_models", "llama3/tokenizer.model")
LLAMA4 = package_file("llama_models", "llama4/tokenizer.model")
QWEN = package_file("dashscope", "resources/qwen.tiktoken")
KIMI_ADDED = {151643: "[BOS]", 151644: "[EOS]", 151645: "<|tool_call_begin|>"}


@cache
def scratch(name):
    folder = Path(tempfile.mkdtemp(prefix=name))
    atexit.register(shutil.rmtree, folder)
    return folder


def ready(tokenizer):
    """tokenizers 1.0 encodes and decodes only once compiled."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def rust(repo):
    return tokenizers.Tokenizer.from_file(str(hub_file(repo)))


def processor(path):
    from sentencepiece import SentencePieceProcessor

    return SentencePieceProcessor(str(path))


def encoding(path, special=None, pattern=WORDS):
    from tiktoken import Encoding

    lines = map(bytes.split, path.read_bytes().splitlines())
    ranks = {b64decode(token): int(rank) for token, rank in lines}
    special = special or {"<|end|>": len(ranks) + 1}
    return Encoding(path.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)


@cache
def byte_fallback_file():
    """The v1 model as a tokenizer.json that can only decode."""
    pieces = processor(V1).id_to_piece(list(range(32000)))
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(path := scratch("fallback") / "tokenizer.json"))
    return path


@cache
def kimi_folder():
    folder = scratch("kimi")
    shutil.copy(QWEN, folder / "tiktoken.model")
    added = {i: {"content": text, "special": text[0] == "["} for i, text in KIMI_ADDED.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    return folder


@cache
def auto(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@cache
def llama_v1():
    from transformers import LlamaTokenizer

    shutil.copy(V1, scratch("v1") / "tokenizer.model")
    return LlamaTokenizer.from_pretrained(scratch("v1"))


def kimi_class():
    from tests.text.kimi import RankTokenizer

    return RankTokenizer(encoding(QWEN, {text: i for i, text in KIMI_ADDED.items()}))


def byt5():
    from transformers import ByT5Tokenizer

    return ByT5Tokenizer()


@dataclass
class Family:
    """A detokenizer beside its oracle. `decode` is the tokenizer's own, without special tokens."""

    source: object
    encode: Callable
    decode: Callable
    size: int
    special: int | None = None

    @cached_property
    def detok(self):
        if isinstance(self.source, Path):
            return Detokenizer.from_pretrained(self.source)
        return Detokenizer.from_tokenizer(self.source)


def of_rust(tokenizer, special, *, source=None, encode=None):
    own = ready(tokenizer)
    return Family(
        source or tokenizer,
        encode or (lambda text: list(own.encode(text, add_special_tokens=False).ids)),
        lambda ids: own.decode(ids, skip_special_tokens=True),
        own.get_vocab_size(),
        special,
    )


def of_processor(path, *, source=None):
    own = processor(path)
    return Family(source or path, own.encode, own.decode, own.get_piece_size(), own.eos_id())


def of_encoding(own, *, source=None, special=None):
    return Family(source or own, own.encode_ordinary, own.decode, own.n_vocab, special)


def of_transformers(own):
    return Family(
        own,
        lambda text: own.encode(text, add_special_tokens=False),
        lambda ids: own.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False),
        len(own),
        own.eos_token_id,
    )


def of_mistral(path, *, live):
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    whole = MistralTokenizer.from_file(str(path))
    own = whole.instruct_tokenizer.tokenizer
    encode = lambda text: own.encode(text, bos=False, eos=False)  # noqa: E731
    return Family(whole if live else path, encode, own.decode, own.n_words, own.eos_id)


def byte_fallback(*, rewriting=False):
    tokenizer = tokenizers.Tokenizer.from_file(str(path := byte_fallback_file()))
    if rewriting:  # A decoder with no table, whose characters still span tokens.
        steps = tokenizers.decoders
        tokenizer.decoder = steps.Sequence([tokenizer.decoder, steps.Replace("e t", "E_T")])
    return of_rust(tokenizer, 2, source=None if rewriting else path, encode=processor(V1).encode)


def word_ends():
    tokenizer = rust(BERT)
    tokenizer.decoder = tokenizers.decoders.BPEDecoder(suffix="e")
    return of_rust(tokenizer, 102)


TABLES = {
    "gpt2": lambda: of_rust(rust(GPT2), 50256, source=hub_file(GPT2)),
    "smollm": lambda: of_rust(rust(SMOL), 2, source=ready(rust(SMOL))),
    "unigram": lambda: of_rust(rust(T5), 1, source=hub_file(T5)),
    "wordpiece": lambda: of_rust(rust(BERT), 102),
    "byte-fallback": byte_fallback,
    "sentencepiece-bpe": lambda: of_processor(V1),
    "sentencepiece-unigram": lambda: of_processor(hub_file(T5, "spiece.model")),
    "tiktoken": lambda: of_encoding(encoding(LLAMA3), special=128001),
    "kimi-folder": lambda: of_encoding(encoding(QWEN), source=kimi_folder(), special=151644),
}
ENGINE_TABLES = {
    "whisper": lambda: of_transformers(auto("openai/whisper-tiny")),
    "xlm-r": lambda: of_transformers(auto("FacebookAI/xlm-roberta-base")),
    "llama-v1": lambda: of_transformers(llama_v1()),
    "kimi-class": lambda: of_transformers(kimi_class()),
    "llama4-ranks": lambda: of_encoding(encoding(LLAMA4), source=LLAMA4),
    "tekken": lambda: of_mistral(TEKKEN, live=False),
    "tekken-live": lambda: of_mistral(TEKKEN, live=True),
    "mistral-v3": lambda: of_mistral(V3, live=True),
}
WINDOWS = {"word-ends": word_ends, "rewriting": lambda: byte_fallback(rewriting=True)}
ENGINE_WINDOWS = {
    "byt5": lambda: of_transformers(byt5()),
    "ctc": lambda: of_transformers(auto("facebook/wav2vec2-base-960h")),
}


@cache
def load(name):
    return {**TABLES, **ENGINE_TABLES, **WINDOWS, **ENGINE_WINDOWS}[name]()


def params(quick, heavy):
    return [*quick, *(pytest.param(name, marks=pytest.mark.engine) for name in heavy)]
