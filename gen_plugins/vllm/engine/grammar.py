"""The host route: a trie or a pattern as one of vLLM's grammars, in the engine's process."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from gen_plugins.errors import GenPluginsError
from gen_plugins.patterns.lexicon import Lexicon
from gen_plugins.patterns.matcher import ENDED as PATTERN_ENDED
from gen_plugins.patterns.matcher import Matcher
from gen_plugins.rows.arrays import Array
from gen_plugins.trie.trie import Trie
from gen_plugins.trie.walk import ENDED, ROOT, Walk
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.recipes import RecipeBook
from gen_plugins.vllm.compat import StructuredOutputGrammar
from gen_plugins.vllm.text.detokenizers import detokenizer_for

_recipes = RecipeBook()
_MOST_ROLLED_BACK = 128  # Only drafted tokens are.


class TrieGrammar(StructuredOutputGrammar):
    """Keeps the state after each accepted token, so that a rollback is a cut.

    Args:
        start: Makes the state before the first token.
        ended: The state after EOS.
        follow: From a state and tokens, the state after each token, as far as they are allowed.
        fill: Writes a state's mask, given the bitmask, the row and the state.
    """

    def __init__(
        self,
        start: Callable[[], Any],
        ended: Any,
        follow: Callable[[Any, list[int]], list[Any]],
        fill: Callable[[Array, int, Any], None],
    ) -> None:
        self._start, self._ended, self._follow, self._fill = start, ended, follow, fill
        self._bitmask: torch.Tensor | None = None
        self.reset()

    @staticmethod
    def of_trie(trie: Trie, eos: tuple[int, ...]) -> "TrieGrammar":
        walk = Walk(trie, eos)
        return TrieGrammar(lambda: ROOT, ENDED, walk.follow, walk.fill_bitmask)

    @staticmethod
    def of_pattern(matcher: Matcher, eos: tuple[int, ...]) -> "TrieGrammar":
        return TrieGrammar(
            matcher.start,
            PATTERN_ENDED,
            lambda state, tokens: list(matcher.follow(state, tokens, eos)),
            lambda words, row, state: matcher.fill_bitmask(state, words, row, eos),
        )

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        states = self._follow(self._states[-1], tokens)
        if len(states) < len(tokens) and (states or self._states)[-1] != self._ended:
            return False
        self._states += states
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return tokens[: len(self._follow(self._states[-1], tokens))]

    def rollback(self, num_tokens: int) -> None:
        for _ in range(min(num_tokens, len(self._states) - 1)):
            self._states.pop()

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        if bitmask is not self._bitmask:  # Making the view costs more than the fill.
            self._bitmask, self._words = bitmask, bitmask.numpy()
        self._fill(self._words, batch_index, self._states[-1])

    def is_terminated(self) -> bool:
        return self._states[-1] == self._ended

    def reset(self) -> None:
        self._states = deque([self._start()], _MOST_ROLLED_BACK + 1)


def give(manager: Any, structured_request: Any, mask: wire.Mask) -> None:
    if manager._grammar_bitmask is None:
        config = manager.vllm_config
        rows = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
        words = -(-config.model_config.get_vocab_size() // 32)
        manager._grammar_bitmask = torch.full((rows, words), -1, dtype=torch.int32, device="cpu")

    def make() -> TrieGrammar:
        if mask.pattern is None:
            return TrieGrammar.of_trie(_recipes.get(mask.recipe), mask.eos_token_ids)
        (plan, recipes), detokenizer = mask.pattern, detokenizer_for(manager.tokenizer)
        assert detokenizer is not None  # The front end has read the same tokenizer.
        matcher = Matcher(plan, list(map(_recipes.get, recipes)), Lexicon.of(detokenizer))
        return TrieGrammar.of_pattern(matcher, mask.eos_token_ids)

    if mask.pattern is None and _recipes.is_quick(mask.recipe):
        with suppress(GenPluginsError):
            structured_request.grammar = make()
            return
    # If this fails, vLLM ends the one request with an error.
    structured_request.grammar = future = manager.executor.submit(make)
    if not manager._use_async_grammar_compilation:
        future.exception()  # Ranks that schedule apart must all find it ready.
