"""A logits processor that keeps every row of `generate` on a trie or a pattern."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from gen_plugins.beam.options import check_count
from gen_plugins.errors import InputError
from gen_plugins.hf.inputs.pattern_rows import PatternRows
from gen_plugins.hf.inputs.prompt_tracker import PromptTracker
from gen_plugins.hf.model import check_generates
from gen_plugins.kernels.api import mask_rows, on_trie
from gen_plugins.kernels.bits import MINUS_INFINITY
from gen_plugins.patterns.pattern import Pattern
from gen_plugins.trie.fit import as_eos_ids, check_model
from gen_plugins.trie.trie import Trie, as_trie

OVERRULED = (
    "An earlier stage, such as min_new_tokens, bad_words_ids or a forced EOS, banned every token "
    "that the trie allows. The trie wins: those tokens stay allowed."
)


class OverruleWarning:
    """Call it whenever the trie wins. It warns the first time."""

    def __init__(self) -> None:
        self._given = False

    def __call__(self) -> None:
        if not self._given:
            self._given = True
            warnings.warn(OVERRULED, UserWarning, stacklevel=3)


class TrieLogitsProcessor(LogitsProcessor):
    """Allows only the tokens that lead to an item, in any decoding mode.

    Make a new one for each call of `generate`, or call `reset` between two.

    Args:
        trie: A trie or a pattern, or a list with one for each prompt.
        eos_token_id: The token that may follow an item, or several.
        prompt_length: Where the item begins in each row. By default the first input is the prompt,
            and so is any later input that cannot continue the one before.

    Raises:
        GenPluginsError: If an item holds EOS or, when it is called, a token that the model lacks.

    Example:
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
        self._tries = [
            PatternRows(each, self._eos) if isinstance(each, Pattern) else as_trie(each)
            for each in given
        ]
        for each in self._tries:
            if isinstance(each, Trie):
                check_model(each, self._eos, None)
        if prompt_length is not None:
            check_count("prompt_length", prompt_length, 0)
        self._prompt_length = prompt_length
        self._forced_bos: int | None = None
        self._skips_a_token = False  # Whether the first token of this `generate` was forced.
        self._warn = OverruleWarning()
        self._tracker = PromptTracker()

    @classmethod
    def for_model(
        cls,
        model: Any,
        trie: Trie | Pattern | Sequence[Trie | Pattern],
        *,
        prompt_length: int | None = None,
    ) -> "TrieLogitsProcessor":
        """Make a processor with the EOS ids and any forced BOS of a model's generation config.

        Args:
            model: A transformers model that generates.
            trie, prompt_length: As for the class.

        Returns:
            The processor, for `generate(..., logits_processor=[processor])`.

        Raises:
            GenPluginsError: If the model does not generate or has no EOS, or an item holds EOS.

        Example:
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
        processor._forced_bos = config.forced_bos_token_id
        return processor

    def reset(self) -> None:
        """Take the next input as a new prompt, even if it continues the last output."""
        self._tracker = PromptTracker()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if len(scores) != len(input_ids) or len(scores) % len(self._tries):
            raise InputError(
                f"{len(self._tries)} tries, {len(input_ids)} rows of ids and {len(scores)} rows "
                "of scores do not fit: give one trie, or one per prompt"
            )
        input_ids = input_ids.to(scores.device)
        if input_ids.shape[1] == 1:
            token = self._forced_token(scores)
            self._skips_a_token = token is not None
            if token is not None:
                self.reset()  # The next input, which holds the forced token, is the prompt.
                forced = torch.full_like(scores, -torch.inf)
                forced[:, token] = 0
                return forced
        prompt = self._find_prompt(input_ids)
        # A copy, because prompt lookup passes the same scores again.
        dtype = scores.dtype if scores.dtype in MINUS_INFINITY else torch.float32
        masked = scores.to(dtype, copy=True)
        for trie, rows in self._groups(len(scores)):
            if isinstance(trie, PatternRows):
                overruled = trie.mask(masked[rows], input_ids[rows, int(prompt) :])
            else:
                overruled = bool(
                    mask_rows(
                        masked[rows], trie, *_generated(input_ids[rows], prompt, trie), self._eos
                    )
                )
            if overruled:
                self._warn()
        return masked.to(scores.dtype)

    def _forced_token(self, scores: Tensor) -> int | None:
        """The forced BOS, which counts as part of the prompt.

        One that `generate` was given shows only in the scores, as a 0 among -inf. If items begin
        with that token, it is their first.
        """
        if not scores.is_meta and len(open_ := (scores[0] > -torch.inf).nonzero()) == 1:
            token = int(open_)
            begins_items = all(
                isinstance(trie, Trie) and token in trie.next_tokens([]) for trie in self._tries
            )
            if scores[0, token] == 0 and token not in self._eos:
                return None if begins_items and self._forced_bos is None else token
        return self._forced_bos

    def _groups(self, rows: int) -> Iterator[tuple[Trie | PatternRows, slice]]:
        size = rows // len(self._tries)
        for index, trie in enumerate(self._tries):
            yield trie, slice(index * size, (index + 1) * size)

    def _find_prompt(self, input_ids: Tensor) -> Tensor:
        def any_on_trie(prompt: Tensor) -> Tensor:
            found = [
                on_trie(trie, *_generated(input_ids[rows], prompt, trie))
                if isinstance(trie, Trie)
                else torch.tensor(
                    [trie.any_fits(input_ids[rows, int(prompt) :])], device=prompt.device
                )
                for trie, rows in self._groups(len(input_ids))
            ]
            return torch.cat(found).any()

        length = self._prompt_length
        if length is None:
            return self._tracker.length(input_ids, any_on_trie)
        if length > input_ids.shape[1]:
            raise InputError(
                f"prompt_length is {length}, but the input has {input_ids.shape[1]} tokens. With "
                "an encoder-decoder model, it counts the decoder's tokens"
            )
        length += self._skips_a_token and length == 1
        return torch.full((), length, device=input_ids.device)


def _generated(input_ids: Tensor, prompt: Tensor, trie: Trie) -> tuple[Tensor, Tensor]:
    """Each row's tokens after the prompt. A row longer than any item is off the trie anyway."""
    rows, length = input_ids.shape
    width = min(length, trie.max_length + 1)
    places = (prompt + torch.arange(width, device=input_ids.device)).clip(max=length - 1)
    return input_ids.index_select(1, places), (length - prompt).clip(max=width).expand(rows)
