"""`search` and `score` over a step function."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.cover import scored_items
from gen_plugins.beam.hits import Hit, warn_if_out_of_nodes
from gen_plugins.beam.options import Renormalize, SearchOptions, check_count
from gen_plugins.beam.query import Query, warn_if_nothing_fits
from gen_plugins.beam.request import Request
from gen_plugins.beam.search import NOT_A_NUMBER, BeamSearch
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.progress import progress_bar
from gen_plugins.pytorch.runner import State, StepFunction, StepRunner
from gen_plugins.rows.ids import ItemId
from gen_plugins.runtime import budget
from gen_plugins.runtime.calls import as_bytes, seeds_of, table_of_scores, tries_of, with_seeds
from gen_plugins.runtime.score import run_scores
from gen_plugins.runtime.search import run_search
from gen_plugins.trie.bonuses import Boost
from gen_plugins.trie.fit import as_eos_ids
from gen_plugins.trie.trie import Trie, catalog_tokens

# In one call of the step. What a row needs inside the step is unknown, so these are modest.
MOST_ROWS_ON_CPU, MOST_ROWS_ON_DEVICE = 4096, 32_768


@torch.no_grad()
def search(
    step: StepFunction,
    trie: Trie | Sequence[Trie],
    state: Any,
    *,
    eos_token_id: int | Sequence[int] | None = None,
    num_beams: int = 10,
    max_new_tokens: int | None = None,
    length_penalty: float = 0.0,
    renormalize: Renormalize = False,
    score_eos: bool | None = None,
    do_sample: bool = False,
    temperature: float = 1.0,
    seed: int | Sequence[int] | None = None,
    boost: Boost | Sequence[Boost | None] | None = None,
    max_per_prefix: tuple[int, int] | None = None,
    beam_widths: Sequence[int] | None = None,
    exact: bool = False,
    max_nodes: int | None = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> list[list[Hit]]:
    """Find the catalog's best items for each prompt, with a model of your own.

    The options that are not listed here are those of `gen_plugins.hf.search`.

    Args:
        step: `step(prefixes, state)` gets int64 [rows, depth] and each row's part of the state.
            All rows have one depth, from 0 up, and come in the order of their prompts. It returns
            logits as [rows, codes of this level], or `(logits, state for the rows' children)`.
        trie: The catalog of raw codes, or a list with one for each prompt.
        state: A tensor, or tuples, lists and dicts of tensors, each with a row for each prompt.
            The search runs on its device.
        eos_token_id: The column of the logits that ends an item, if items differ in length.
        batch_size: How many prompts run together. A call of `step` has at most 4,096 rows on a CPU
            and 32,768 on a GPU, and fewer if the state is large.

    Returns:
        For each prompt, up to `num_beams` distinct `Hit`s, best first.

    Raises:
        GenPluginsError: For a bad option or state, or logits that are NaN or of the wrong shape.

    Examples:
        >>> trie = Trie.from_sequences([[0, 1], [1, 0], [1, 1]], item_ids=["hat", "cap", "wig"])
        >>> liked = torch.tensor([[[0.0, 2.0], [1.0, 0.0]]])  # [prompts, levels, codes]
        >>> def step(prefixes, liked):
        ...     return liked[:, prefixes.shape[1]]
        >>> [hit.items for hit in search(step, trie, liked, num_beams=2)[0]]
        [['cap'], ['wig']]
    """
    request, given = Request.of(locals()), State(state)
    queries = request.queries(tries_of(trie, len(given)))
    if do_sample:
        queries = with_seeds(
            queries, seeds_of(queries), lambda n: ([], [as_bytes(own[n]) for own in given.tensors])
        )
    warn_if_nothing_fits(queries)
    hits, out_of_nodes, title = [], [], "Searching" if progress else None
    for _, wave, runner in _waves(step, given, queries, eos_token_id, batch_size, title):
        run_search(wave, runner)
        hits += wave.hits()
        out_of_nodes += wave.ran_out_of_nodes.tolist()
    warn_if_out_of_nodes(out_of_nodes)
    return hits


def score(
    step: StepFunction,
    trie: Trie | Sequence[Trie],
    state: Any,
    *,
    items: Iterable[ItemId] | Iterable[Iterable[ItemId]] | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    score_eos: bool | None = None,
    renormalize: Renormalize = False,
    batch_size: int | None = None,
    progress: bool = False,
) -> Tensor:
    """The exact log-probability of chosen items for each prompt, with gradients.

    Each prefix that items share runs once. The other arguments are those of `search`.

    Args:
        items: Item ids for all prompts, or a list of them for each, such as a tensor [prompts, 1]
            of targets. By default every id, in catalog order.

    Returns:
        float32 [prompts, items]. A shorter list's row is filled with -inf.

    Raises:
        GenPluginsError: For an id that the trie lacks, and whatever `search` refuses.

    Examples:
        >>> trie = Trie.from_sequences([[0], [1]], item_ids=["hat", "cap"])
        >>> score(lambda _, logits: logits, trie, torch.zeros(1, 2), items=["cap"]).exp()
        tensor([[0.5000]])
    """
    options, given = (
        SearchOptions(num_beams=1, score_eos=score_eos, renormalize=renormalize),
        State(state),
    )
    queries, ends = scored_items(tries_of(trie, len(given)), items, options)
    counts, title = np.array(list(map(len, ends)), np.int64), "Scoring" if progress else None
    if not counts.any():
        return torch.empty(len(counts), 0, device=given.tensors[0].device)
    table = table_of_scores(
        (
            (numbers, run_scores(wave, [ends[n] for n in numbers], runner, runner.most_rows))
            for numbers, wave, runner in _waves(
                step, given, queries, eos_token_id, batch_size, title
            )
        ),
        counts,
    )
    if table.isnan().any():
        raise InputError(NOT_A_NUMBER)
    return table


def _waves(
    step: StepFunction,
    state: State,
    queries: list[Query],
    eos_token_id: Any,
    batch_size: int | None,
    title: str | None,
) -> Iterator[tuple[range, BeamSearch, StepRunner]]:
    """Cut the prompts into waves whose beams fill one call of the step, in bounded memory."""
    if not callable(step):
        raise InputTypeError(f"step must be a function of (prefixes, state), not {step!r:.60}")
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if not queries:
        return
    eos, device = () if eos_token_id is None else as_eos_ids(eos_token_id), state.tensors[0].device
    # A row's state is held by its parent, by the call and by its result, beside its logits.
    row_bytes = 3 * sum(own.nbytes for own in state.tensors) // len(state)
    row_bytes += 8 * (int(catalog_tokens(queries[0].trie)[-1]) + 1)
    most_rows = MOST_ROWS_ON_CPU if device.type == "cpu" else MOST_ROWS_ON_DEVICE
    most_rows = min(max(budget.wave_bytes(device) // row_bytes, 1), most_rows)
    # An exact search runs a few times as many nodes in a pass as it has beams.
    rows = [
        1 if batch_size else max(own.widths) * (8 if own.options.exact else 1) for own in queries
    ]
    with progress_bar(shown=bool(title)) as report:
        for numbers in budget.waves(rows, batch_size or most_rows):
            done, count = numbers.start, len(queries)
            report(f"{title}: {done:,} of {count:,} prompts", done / count)
            wave = BeamSearch(queries[numbers.start : numbers.stop], eos)
            yield numbers, wave, StepRunner(step, state.take(np.array(numbers)), wave, most_rows)
