"""What `search` and `score` do with their arguments and results, whichever torch model they run."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.per_prompt import one_for_each
from gen_plugins.beam.query import Query
from gen_plugins.beam.sampling import mixed_with_prompt
from gen_plugins.errors import InputError
from gen_plugins.kernels.device import send
from gen_plugins.patterns.pattern import NOT_FOR_BEAMS, Pattern
from gen_plugins.rows.arrays import Array, spans
from gen_plugins.trie.trie import Trie, as_trie


def tries_of(given: Any, prompts: int) -> list[Trie]:
    """The trie of each prompt. A list of one trie is for all of them."""
    tries = list(given) if isinstance(given, list | tuple) else [given]
    if not tries and prompts:
        raise InputError("the list of tries is empty")
    if any(isinstance(each, Pattern) for each in tries):
        raise InputError(NOT_FOR_BEAMS)
    tries = list(map(as_trie, tries))
    return list(one_for_each("tries", tries[0] if len(tries) == 1 else tries, prompts))


def seeds_of(queries: list[Query]) -> list[int]:
    """A query that has no seed gets one from torch's generator, so that `set_seed` holds."""
    seeds: list[Any] = [query.options.seed for query in queries]
    drawn = torch.randint(2**62, (len(seeds),)).tolist() if None in seeds else seeds
    return [other if seed is None else seed for seed, other in zip(seeds, drawn, strict=True)]


def with_seeds(
    queries: list[Query], seeds: list[int], content: Callable[[int], Any]
) -> list[Query]:
    """Mix each seed with its prompt's `content`, so that different prompts draw independently."""
    return [
        query._replace(options=mixed_with_prompt(query.options.with_seed(seeds[n]), *content(n)))
        for n, query in enumerate(queries)
    ]


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def table_of_scores(waves: Iterable[tuple[Sequence[int], Tensor]], counts: Array) -> Tensor:
    """float32 [prompts, the most items], with -inf after a shorter list.

    Args:
        waves: For each wave, the numbers of its prompts, and their scores joined.
        counts: int64 [prompts], how many scores each has.
    """
    numbers, parts = zip(*waves, strict=True)
    order, values, width = np.concatenate(numbers), torch.cat(parts), int(counts.max())
    places = send(spans(order * width, counts[order]), values.device)
    table = values.new_full((len(counts) * width,), -torch.inf)
    return table.index_put((places,), values).view(-1, width)
