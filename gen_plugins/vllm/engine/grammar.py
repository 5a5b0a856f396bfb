"""The host route: a trie as one of vLLM's grammars, in the engine's process."""

from contextlib import suppress
from typing import Any

import torch

from gen_plugins.errors import GenPluginsError
from gen_plugins.patterns.lexicon import Lexicon
from gen_plugins.patterns.pattern import matcher_for
from gen_plugins.rows.arrays import Array
from gen_plugins.serving.recipes import RecipeBook
from gen_plugins.trie.trie import Trie
from gen_plugins.trie.walk import ENDED, ROOT, Walk
from gen_plugins.vllm import wire
from gen_plugins.vllm.compat import StructuredOutputGrammar
from gen_plugins.vllm.engine.pattern_grammar import PatternGrammar
from gen_plugins.vllm.text.detokenizers import detokenizer_for

_recipes = RecipeBook()


class TrieGrammar(StructuredOutputGrammar):
    """Keeps the node after each accepted token, so that a rollback is a cut."""

    def __init__(self, trie: Trie, eos_token_ids: tuple[int, ...]) -> None:
        self._walk, self._path = Walk(trie, eos_token_ids), [ROOT]
        self._bitmask: torch.Tensor | None = None
        self._words: Array

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        path = self._walk.follow(self._path[-1], tokens)
        if len(path) < len(tokens) and (path or self._path)[-1] != ENDED:
            return False
        self._path += path
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens[: len(self._walk.follow(self._path[-1], tokens))]

    def rollback(self, num_tokens: int) -> None:
        del self._path[max(len(self._path) - num_tokens, 1) :]

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        if bitmask is not self._bitmask:  # Making the view costs more than the fill.
            self._bitmask, self._words = bitmask, bitmask.numpy()
        self._walk.fill_bitmask(self._words, batch_index, self._path[-1])

    def is_terminated(self) -> bool:
        return self._path[-1] == ENDED

    def reset(self) -> None:
        del self._path[1:]


def give(manager: Any, structured_request: Any, mask: wire.Mask) -> None:
    if manager._grammar_bitmask is None:
        config = manager.vllm_config
        rows = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
        words = -(-config.model_config.get_vocab_size() // 32)
        manager._grammar_bitmask = torch.full((rows, words), -1, dtype=torch.int32, device="cpu")

    def make() -> StructuredOutputGrammar:
        if mask.pattern is None:
            return TrieGrammar(_recipes.get(mask.recipe), mask.eos_token_ids)
        (plan, recipes), detokenizer = mask.pattern, detokenizer_for(manager.tokenizer)
        assert detokenizer is not None  # The front end has read the same tokenizer.
        matcher = matcher_for(plan, list(map(_recipes.get, recipes)), Lexicon.of(detokenizer))
        return PatternGrammar(matcher, mask.eos_token_ids)

    if mask.pattern is None and _recipes.is_quick(mask.recipe):
        with suppress(GenPluginsError):
            structured_request.grammar = make()
            return
    # If this fails, vLLM ends the one request with an error.
    structured_request.grammar = future = manager.executor.submit(make)
    if not manager._use_async_grammar_compilation:
        future.exception()  # Ranks that schedule apart must all find it ready.
