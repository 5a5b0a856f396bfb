"""The `think` option: how thoughts end, and how the searches that follow them are merged."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gen_plugins.beam.hits import Hit, each_id_once
from gen_plugins.beam.options import SearchOptions, check_count, check_number
from gen_plugins.beam.sampling import mixed_with_prompt
from gen_plugins.errors import InputError, InputTypeError

MAX_THOUGHTS = 256
MAX_TEMPERATURE = 2.0  # vLLM's limit for a sampled request.


class Think(NamedTuple):
    """A checked `think`. `hf.search` describes its fields."""

    max_tokens: int
    until: int
    then: tuple[int, ...] = ()
    n: int = 1
    temperature: float = 1.0

    @staticmethod
    def of(
        given: Any, vocab_size: int, encode: Callable[[str], list[int]] | None = None
    ) -> "Think | None":
        """Check a user's `think`. With `encode`, `until` and `then` may be text."""
        if given is None:
            return None
        if not isinstance(given, Mapping):
            raise InputTypeError(f"think must be a mapping, not {given!r:.60}")
        if unknown := sorted(map(str, given.keys() - set(Think._fields))):
            raise InputError(f"think has no {unknown[0]!r:.60}; it has {', '.join(Think._fields)}")
        values = Think._field_defaults | {k: v for k, v in given.items() if v is not None}
        if missing := [name for name in Think._fields if name not in values]:
            raise InputError(f"think needs {' and '.join(missing)}")
        check_count("think: max_tokens", values["max_tokens"])
        check_count("think: n", values["n"], high=MAX_THOUGHTS)
        temperature = values["temperature"]
        check_number("think: temperature", temperature, 0, MAX_TEMPERATURE)
        until, then = (_tokens(key, values[key], vocab_size, encode) for key in ("until", "then"))
        if len(until) != 1:
            raise InputError(
                f"think: until must be one token, and {values['until']!r:.60} is {len(until)}. "
                "Put what follows the first in then"
            )
        return Think(
            int(values["max_tokens"]), until[0], then, int(values["n"]), float(temperature)
        )

    @property
    def longest(self) -> int:
        """The most tokens that can stand between a prompt and its item."""
        return self.max_tokens + 1 + len(self.then)

    def closed(self, sampled: Sequence[int], eos_token_ids: Sequence[int]) -> list[int]:
        """A whole thought, from the tokens that were sampled for it. A last EOS is dropped."""
        has_ended = len(sampled) > 0 and sampled[-1] in (self.until, *eos_token_ids)
        return [*sampled[: len(sampled) - has_ended], self.until, *self.then]

    def seeds(self, seed: int, token_ids: Sequence[int], media: Iterable[bytes]) -> list[int]:
        """A seed for each thought of one prompt. Other prompts get other seeds."""
        draws = SearchOptions(num_beams=1, do_sample=True, seed=seed)
        own = mixed_with_prompt(draws, token_ids, media).seed
        return np.random.default_rng(own).integers(2**62, size=self.n).tolist()


def _tokens(
    name: str, given: Any, vocab_size: int, encode: Callable[[str], list[int]] | None
) -> tuple[int, ...]:
    if isinstance(given, str):
        if encode is None:
            raise InputTypeError(
                f"think: {name} must be given as token ids here, since there is no tokenizer to "
                f"read {given!r:.60}"
            )
        try:
            given.encode()
        except UnicodeEncodeError:
            raise InputError(f"think: {name} is not valid Unicode") from None
        given = encode(given)
    given = given.tolist() if hasattr(given, "tolist") else given
    tokens = given if isinstance(given, list | tuple) else [given]
    for token in tokens:
        check_count(f"think: a token of {name}", token, 0, vocab_size - 1)
    return tuple(map(int, tokens))


def merged(searches: Sequence[tuple[list[int], list[Hit]]], options: SearchOptions) -> list[Hit]:
    """One prompt's best hits, from each of its thoughts and the hits that followed it.

    An item keeps its best score, and the thought that gave it.
    """
    hits = [replace(hit, thought_ids=list(thought)) for thought, own in searches for hit in own]
    hits.sort(key=lambda hit: (-hit.score, hit.token_ids))
    depth, cap = options.max_per_prefix or (0, len(hits))
    best, taken = [], Counter[tuple[int, ...]]()
    for hit in each_id_once(hits):
        taken[prefix := tuple(hit.token_ids[:depth])] += 1
        best += [hit] * (taken[prefix] <= cap)
    # What a search has missed scores less than its last proven hit.
    bounds = [min((h.score for h in hits if h.proven), default=np.inf) for _, hits in searches]
    bound = max(bounds, default=np.inf)
    return [replace(hit, proven=bool(hit.score >= bound)) for hit in best[: options.num_beams]]
