"""A schema's masks, as each engine makes them, over a tokenizer that has a token for each byte."""

import functools
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gen_plugins import Detokenizer, Pattern, Trie
from tests.patterns.schemas import CATALOGS

EOS = 256
# A walk would never leave whitespace. And after these bytes, or one from 0xF0, xgrammar allows
# some that are not UTF-8.
_SHUNNED = b" \t\r\n\xe0\xed"
_CLOSING = [EOS, *b'"]}']


@functools.cache
def tokenizer():
    """Token `n` is the byte `n`."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    letters = {chr(b): b for b in shown} | {chr(256 + n): b for n, b in enumerate(hidden)}
    made = Tokenizer(models.BPE(letters, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(["<eos>"])
    return made


@functools.cache
def tries():
    return {name: Trie.from_strings(items, tokenizer()) for name, items in CATALOGS.items()}


class Masks:
    """Walks through `allowed`, which gives the tokens that may follow some others."""

    def takes(self, text):
        tokens = [*text.encode(), EOS]
        return all(token in self.allowed(tokens[:at]) for at, token in enumerate(tokens))

    def walk(self, rng):
        """A random answer. None if it does not end soon."""
        tokens = []
        while len(tokens) < 200:
            allowed = self.allowed(tokens)
            assert allowed, f"a dead end after {bytes(tokens)}"
            closing = [token for token in _CLOSING if token in allowed]
            usual = [t for t in allowed if t == EOS or (t < 0xF0 and t not in _SHUNNED)]
            is_closing = closing and rng.random() < 0.3 + len(tokens) / 100
            token = rng.choice(closing if is_closing else usual or allowed)
            if token == EOS:
                return bytes(tokens).decode(errors="replace")
            tokens.append(token)
        return None


class InTransformers(Masks):
    def __init__(self, schema, folder=None):
        from gen_plugins.hf import TrieLogitsProcessor

        pattern = Pattern.json(schema, tokenizer(), tries=tries())
        self._processor = TrieLogitsProcessor(pattern, EOS, prompt_length=1)
        self._allowed = functools.cache(self._allowed)

    def allowed(self, tokens):
        return self._allowed(tuple(tokens))

    def _allowed(self, tokens):
        import torch

        scores = self._processor(torch.tensor([[0, *tokens]]), torch.zeros(1, EOS + 1))
        return np.flatnonzero(scores[0].numpy() == 0).tolist()


class InVllm(Masks):
    """The front end's resolver, and then the grammar that the engine builds from its plan."""

    def __init__(self, schema, folder, is_tag=False):
        import torch

        from gen_plugins.patterns.matcher import Matcher
        from gen_plugins.vllm.catalogs.requests import Schema, TrieRequest
        from gen_plugins.vllm.engine.grammar import TrieGrammar

        structured = SimpleNamespace(**{"structural_tag" if is_tag else "json": schema})
        request = TrieRequest(schema=Schema.of(structured))
        sent = resolver(folder).resolve(request).matcher
        self._grammar = TrieGrammar.of_pattern(Matcher(sent.plan, sent.tries, sent.lexicon), (EOS,))
        self._tokens, self._bitmask = [], torch.zeros(1, 9, dtype=torch.int32)
        self._allowed = functools.cache(self._allowed)

    def allowed(self, tokens):
        return self._allowed(tuple(tokens))

    def _allowed(self, tokens):
        if tokens[:-1] != self._tokens:
            self._grammar.reset()
            assert self._grammar.accept_tokens("", list(tokens[:-1]))
        assert self._grammar.accept_tokens("", list(tokens[-1:]))
        self._tokens = tokens
        self._grammar.fill_bitmask(self._bitmask, 0)
        bits = np.unpackbits(self._bitmask.numpy().view(np.uint8), bitorder="little")
        return np.flatnonzero(bits).tolist()


@functools.cache
def resolver(folder):
    from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features

    from gen_plugins.vllm.catalogs.patterns import Grammars
    from gen_plugins.vllm.catalogs.recipes import Model
    from gen_plugins.vllm.catalogs.resolver import Resolver
    from gen_plugins.vllm.catalogs.store import TrieStore

    for name, trie in tries().items():
        trie.save(folder / f"{name}.trie")
    own = tokenizer()
    return Resolver(
        TrieStore({name: folder / f"{name}.trie" for name in CATALOGS}),
        Model(own, own, Detokenizer.from_tokenizer(own), (EOS,), EOS + 1),
        one_machine=True,
        grammars=Grammars({}, has_xgrammar_unsupported_json_features, True),
    )
