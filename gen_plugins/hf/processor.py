"""A logits processor that keeps every row of `generate` on a trie or a pattern."""

import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor
from transformers import ForcedBOSTokenLogitsProcessor, LogitsProcessor

from gen_plugins.beam.options import check_count
from gen_plugins.errors import InputError
from gen_plugins.hf.inputs.generate import GenerateCall
from gen_plugins.hf.inputs.texts import as_tokenizer
from gen_plugins.hf.model import check_generates, check_tries
from gen_plugins.kernels.api import apply_bitmask, mask_rows
from gen_plugins.kernels.bits import MINUS_INFINITY
from gen_plugins.kernels.device import send
from gen_plugins.patterns.matcher import ENDED, State
from gen_plugins.patterns.pattern import Pattern, matcher_of
from gen_plugins.rows.arrays import Array
from gen_plugins.trie.fit import as_eos_ids, check_model
from gen_plugins.trie.trie import Trie, as_trie

OVERRULED = (
    "An earlier stage, such as min_new_tokens, bad_words_ids or a forced EOS, banned every token "
    "that the trie allows. The trie wins: those tokens stay allowed."
)


class TrieLogitsProcessor(LogitsProcessor):
    """Allows only the tokens that lead to an item, in any decoding mode.

    One processor serves any number of calls of `generate`. In a decoding loop of your own, call
    `reset` before each new prompt.

    Args:
        trie: A trie or a pattern, or a list with one for each prompt.
        eos_token_id: The token that may follow an item, or several.
        prompt_length: Where the item begins in each row. By default, after the prompt and any
            forced BOS.

    Raises:
        GenPluginsError: If an item holds EOS. When it is called, if an item holds a token that the
            model lacks, or if `generate` is set to return what is no item.

    Examples:
        >>> processor = TrieLogitsProcessor(Trie.from_sequences([[7, 8], [9]]), eos_token_id=2)
        >>> scores = processor(torch.tensor([[4, 5]]), torch.zeros(1, 10))
        >>> scores[0].isfinite().nonzero().flatten().tolist()
        [7, 9]
    """

    def __init__(
        self,
        trie: Trie | Pattern | Sequence[Trie | Pattern],
        eos_token_id: int | Sequence[int],
        *,
        prompt_length: int | None = None,
    ) -> None:
        given = list(trie) if isinstance(trie, list | tuple) else [trie]
        if not given:
            raise InputError("the list of tries is empty")
        self._eos = as_eos_ids(eos_token_id)
        self._rules = [
            _PatternRows(each) if isinstance(each, Pattern) else as_trie(each) for each in given
        ]
        self._tries = [trie for each in self._rules for trie in getattr(each, "tries", [each])]
        for each in self._tries:
            check_model(each, self._eos, None)
        if prompt_length is not None:
            check_count("prompt_length", prompt_length, 0)
        self._prompt_length = prompt_length
        self._forced_bos: int | None = None
        self._has_warned = False
        self.reset()

    @classmethod
    def for_model(
        cls,
        model: Any,
        trie: Trie | Pattern | Sequence[Trie | Pattern],
        *,
        prompt_length: int | None = None,
        tokenizer: Any = None,
    ) -> "TrieLogitsProcessor":
        """Make a processor with the EOS ids and any forced BOS of a model's generation config.

        Args:
            model: A transformers model that generates.
            trie: A trie or a pattern, or a list with one for each prompt.
            prompt_length: As for the class.
            tokenizer: The model's, or its name. The trie is checked against it.

        Returns:
            The processor, for `generate(..., logits_processor=[processor])`.

        Raises:
            GenPluginsError: If the model does not generate or has no EOS, if an item holds EOS, or
                if the trie is another tokenizer's.

        Examples:
            >>> from transformers import AutoModelForCausalLM
            >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
            >>> processor = TrieLogitsProcessor.for_model(model, Trie.from_sequences([[7, 8]]))
            >>> prompt = torch.tensor([[5, 6]])
            >>> model.generate(prompt, max_new_tokens=2, logits_processor=[processor]).tolist()
            [[5, 6, 7, 8]]
        """
        check_generates(model)
        config = model.generation_config
        processor = cls(trie, config.eos_token_id, prompt_length=prompt_length)
        check_tries(model, processor._tries, as_tokenizer(tokenizer))
        processor._forced_bos = config.forced_bos_token_id
        return processor

    def reset(self) -> None:
        """In a decoding loop of your own, take the next input as a new prompt."""
        self._last: tuple[Array, int] = np.empty((0, 0)), 0  # The input, and its prompt's length.

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if len(scores) != len(input_ids) or len(scores) % len(self._rules):
            raise InputError(
                f"{len(self._rules)} tries, {len(input_ids)} rows of ids and {len(scores)} rows "
                "of scores do not fit: give one trie, or one per prompt"
            )
        call, input_ids = GenerateCall.running(), input_ids.to(scores.device)
        forced = self._forced_token(call)
        if forced is not None and input_ids.shape[1] == 1:
            self.reset()  # The next input, which holds the forced token, is the prompt.
            only = torch.full_like(scores, -torch.inf)
            only[:, forced] = 0
            return only
        if (prompt := self._prompt_length) is None:
            prompt = call.prompt_length if call else self._prompt_in_own_loop(input_ids, scores)
        if prompt > input_ids.shape[1]:
            raise InputError(
                f"prompt_length is {prompt}, but the input has {input_ids.shape[1]} tokens. With "
                "an encoder-decoder model, it counts the decoder's tokens"
            )
        prompt += forced is not None and prompt == 1
        masked, was_overruled = self._masked(input_ids, scores, prompt)
        if was_overruled and not self._has_warned:
            self._has_warned = True
            warnings.warn(OVERRULED, UserWarning, stacklevel=2)
        if call and call.is_stock:
            self._check_settings(call, prompt)
            if call.config.num_beams > 1 and len(self._eos) > 1:
                # Keep only the likeliest EOS, or the beams would list an item once for each.
                eos = send(np.array(self._eos), masked.device)
                best, which = masked[:, eos].max(1, keepdim=True)
                masked.index_fill_(1, eos, -torch.inf).scatter_(1, eos[which], best)
        return masked

    def _masked(self, input_ids: Tensor, scores: Tensor, prompt: int) -> tuple[Tensor, bool]:
        """A masked copy of the scores, and whether some row allowed only banned tokens."""
        dtype = scores.dtype if scores.dtype in MINUS_INFINITY else torch.float32
        masked, size, overruled = scores.to(dtype, copy=True), len(scores) // len(self._rules), 0
        for number, rule in enumerate(self._rules):
            rows = slice(number * size, (number + 1) * size)
            if isinstance(rule, _PatternRows):
                overruled += rule.mask(masked[rows], input_ids[rows], prompt, self._eos)
                continue
            # A row that is longer than every item is off the trie, whatever else it holds.
            tokens = input_ids[rows, prompt : prompt + rule.max_length + 1].contiguous()
            lengths = tokens.new_full((size,), tokens.shape[1])
            overruled += mask_rows(masked[rows], rule, tokens, lengths, self._eos)
        return masked.to(scores.dtype), bool(overruled)

    def _forced_token(self, call: GenerateCall | None) -> int | None:
        """The forced BOS, which counts as part of the prompt, unless it begins the items."""
        if call is None:
            return self._forced_bos
        forcing = [each for each in call.processors if type(each) is ForcedBOSTokenLogitsProcessor]
        if not forcing or call.prompt_length > 1:
            return None
        token = int(np.ravel(forcing[-1].bos_token_id)[0])
        begins_items = all(
            isinstance(rule, Trie) and token in rule.next_tokens([]) for rule in self._rules
        )
        return None if begins_items and self._forced_bos is None else token

    def _check_settings(self, call: GenerateCall, prompt: int) -> None:
        config = call.config
        if config.do_sample and config.num_beams > 1 and config.num_return_sequences > 1:
            raise InputError(
                "generate's own beams return rows that are no item when they sample. Set "
                "do_sample=False or num_beams=1, or use custom_generate=TrieBeamSearch(trie)"
            )
        if call.has_default_length:
            longest = max(rule.max_length if isinstance(rule, Trie) else 0 for rule in self._rules)
            if prompt + longest > config.max_length:
                raise InputError(
                    f"generate's default length would cut the longest item, of {longest:,} "
                    f"tokens. Set max_new_tokens={longest + 2}"
                )

    def _prompt_in_own_loop(self, input_ids: Tensor, scores: Tensor) -> int:
        """Outside `generate`, an input is a new prompt unless it goes on from the last input."""
        rows, (last, prompt) = input_ids.cpu().numpy().copy(), self._last
        length = rows.shape[1]
        parents = {row[: length - 1].tobytes() for row in last}
        goes_on = len(rows) == len(last) and prompt < length
        goes_on = goes_on and all(row[:-1].tobytes() in parents for row in rows)
        if goes_on and length <= last.shape[1]:  # A rewound draft ends with an allowed token.
            allowed, _ = self._masked(input_ids[:, :-1], torch.zeros_like(scores), prompt)
            goes_on = bool(allowed.gather(1, input_ids[:, -1:]).isfinite().any())
        self._last = rows, prompt if goes_on else length
        return self._last[1]


class _PatternRows:
    """Masks rows by a pattern. It keeps recent rows' states, so a step reads only new tokens."""

    def __init__(self, pattern: Pattern) -> None:
        self._matcher = matcher_of(pattern)
        self.tries = self._matcher.tries
        self._known: Any = LRUCache(0)  # By the length of a row's prompt, and the row's bytes.
        self._lock = threading.Lock()

    def mask(self, scores: Tensor, input_ids: Tensor, prompt: int, eos: tuple[int, ...]) -> bool:
        """Mask in place. Returns whether some row allowed only tokens that were already banned."""
        for trie in self.tries:
            check_model(trie, eos, scores.shape[1])
        if self._matcher.plan.kind != "spans":  # Only a span can be opened by the prompt.
            input_ids, prompt = input_ids[:, prompt:], 0
        bitmask = np.empty((len(scores), -(-scores.shape[1] // 32)), np.int32)
        with self._lock:
            if self._known.maxsize < (room := 3 * len(scores) + 64):
                self._known = LRUCache(room)
            for number, row in enumerate(input_ids.cpu().numpy()):
                state = self._state(row, prompt, eos)
                self._matcher.fill_bitmask(state or ENDED, bitmask, number, eos)
        words = send(bitmask, scores.device)
        apply_bitmask(scores, words)
        if not (stuck := scores.amax(1) == -torch.inf).any():
            return False
        lifted = torch.zeros_like(scores[stuck])
        apply_bitmask(lifted, words[stuck])
        scores[stuck] = lifted
        return True

    def _state(self, row: Array, prompt: int, eos: tuple[int, ...]) -> State | None:
        """The matcher's state after a row, or None if its answer has left the pattern."""
        known = len(row)
        while (key := (prompt, row[:known].tobytes())) not in self._known:
            if known == prompt:
                self._known[key] = self._matcher.after(row[:prompt].tolist()).start()
            known = max(known - 1, prompt)
        state = self._known[key]
        for token in row[known:].tolist():
            state = self._matcher.accept(state, token, eos) if state else state
        self._known[prompt, row.tobytes()] = state
        return state
