"""From the logits of a pass to the log-probabilities of its moves."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from gen_plugins.beam.ops import HOST, Ops, Vector
from gen_plugins.beam.passes import Pass
from gen_plugins.beam.search import BeamSearch
from gen_plugins.kernels.device import send
from gen_plugins.kernels.device_ops import DeviceOps
from gen_plugins.rows.arrays import Array, distinct
from gen_plugins.trie.trie import catalog_tokens
from gen_plugins.trie.walk import Moves

# How many logits are turned into float32 at a time: what a CPU's cache holds, or enough to keep a
# GPU busy.
_CHUNK_ON_CPU, _CHUNK_ON_DEVICE = 1 << 17, 1 << 24
_VOCABULARY, _ALLOWED = -1, -2  # What a softmax is over. From 0 up, it is a catalog's number.


def log_totals(logits: Tensor, columns: Tensor | None = None) -> Tensor:
    """float32 [rows]: the log-sum-exp of each row, or of its `columns`, a chunk at a time."""
    if logits.requires_grad:  # The way below has a wrong gradient where rounding makes a tie.
        return (logits if columns is None else logits.index_select(1, columns)).float().logsumexp(1)
    chunk = _CHUNK_ON_CPU if logits.is_cpu else _CHUNK_ON_DEVICE
    totals = []
    for part in logits.split(max(chunk // logits.shape[1], 1)):
        part = part if columns is None else part.index_select(1, columns)
        # One fused kernel, where `logsumexp` is five.
        totals.append(part.amax(1).float() - part.log_softmax(1, dtype=torch.float32).amax(1))
    return torch.cat(totals)


def look_up(table: Tensor, moves: Moves, columns: Array | None = None) -> Tensor:
    """float32 [moves]: each move's entry in its row. `columns` lists the table's tokens."""
    tokens = moves.tokens if columns is None else _places_in(columns, moves.tokens)
    rows = DeviceOps(table.device).rows(moves.counts)
    return table[rows, send(tokens, table.device).long()].float()


def for_ranking(scores: Tensor) -> tuple[Vector, Ops]:
    """Ranking needs float64, which few devices but CUDA's have."""
    return (scores, DeviceOps(scores.device)) if scores.is_cuda else (scores.cpu().numpy(), HOST)


class Scorer:
    """Takes each prompt's softmax over what its `renormalize` option says."""

    def __init__(self, search: BeamSearch) -> None:
        self._catalogs: list[Array] = []
        numbers: dict[int, int] = {}
        kinds = []
        for trie, options, _ in search.queries:
            if options.renormalize != "catalog":
                kinds.append(_ALLOWED if options.renormalize else _VOCABULARY)
                continue
            tokens = catalog_tokens(trie)
            if numbers.setdefault(id(tokens), len(numbers)) == len(self._catalogs):
                self._catalogs.append(distinct(tokens, np.array(search.eos_token_ids, np.int32)))
            kinds.append(numbers[id(tokens)])
        self._kinds = np.array(kinds)

    def columns(self, ran: Pass) -> Array | None:
        """The tokens whose logits the pass needs, sorted, or None for all."""
        kinds = np.unique(self._kinds[ran.places.prompts]).tolist()
        if _VOCABULARY in kinds:
            return None
        parts = [self._catalogs[kind] for kind in kinds if kind != _ALLOWED]
        if _ALLOWED in kinds:
            parts.append(np.flatnonzero(np.bincount(ran.moves.tokens)))
        return parts[0] if len(parts) == 1 else distinct(*parts)

    def scores(self, logits: Tensor, ran: Pass, columns: Array | None = None) -> Tensor:
        """float32 [moves]. `logits` has a row for each node, and `columns` lists its tokens.

        Where the softmax is over the allowed tokens, ranking takes it, and these are logits.
        """
        totals = self._totals(logits, self._kinds[ran.places.prompts], columns)
        rows = DeviceOps(logits.device).rows(ran.moves.counts)
        return look_up(logits, ran.moves, columns) - totals[rows]

    def table(self, logits: Tensor, ran: Pass) -> Tensor:
        """float32 [rows, vocabulary]: log-probabilities, as logits processors expect them."""
        kinds = self._kinds[ran.places.prompts]
        kinds = np.where(kinds == _ALLOWED, _VOCABULARY, kinds)
        return logits - self._totals(logits, kinds, None)[:, None]

    def _totals(self, logits: Tensor, kinds: Array, columns: Array | None) -> Tensor:
        bounds = [0, *(np.flatnonzero(np.diff(kinds)) + 1).tolist(), len(kinds)]
        return torch.cat(
            [self._of_kind(logits[at:end], kinds[at], columns) for at, end in pairwise(bounds)]
        )

    def _of_kind(self, logits: Tensor, kind: int, columns: Array | None) -> Tensor:
        if kind == _ALLOWED:
            return logits.new_zeros(len(logits), dtype=torch.float32)
        if kind == _VOCABULARY or len(self._catalogs[kind]) == logits.shape[1]:
            return log_totals(logits)
        tokens = self._catalogs[kind]
        places = tokens if columns is None else _places_in(columns, tokens)
        return log_totals(logits, send(places, logits.device))


def _places_in(columns: Array, tokens: Array) -> Array:
    places = np.zeros(columns[-1] + 1, np.int32)
    places[columns] = np.arange(len(columns))
    return places[tokens]
