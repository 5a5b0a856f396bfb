"""Runs nodes through a user's step function, and keeps the state that follows each beam."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gen_plugins.beam.bounds import rounding_of
from gen_plugins.beam.nodes import NodeBatch
from gen_plugins.beam.search import BeamSearch
from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.kernels.device import send
from gen_plugins.rows.arrays import Array, distinct
from gen_plugins.runtime.runner import Head, Runner, in_order, micro_batches

StepFunction = Callable[[Tensor, Any], Any]


class State:
    """Tensors with the same number of rows, in any nest of tuples, lists and dicts."""

    def __init__(self, nest: Any, name: str = "state") -> None:
        self.nest = nest
        self.tensors = [leaf for leaf in pytree.tree_leaves(nest) if leaf is not None]
        for leaf in self.tensors or [nest]:
            if not isinstance(leaf, Tensor) or not leaf.ndim:
                raise InputTypeError(
                    f"{name} must be a tensor of rows, or tuples, lists and dicts of such tensors, "
                    f"but has {leaf!r:.60}"
                )
        if len(lengths := sorted({len(tensor) for tensor in self.tensors})) > 1:
            raise InputError(
                f"each tensor of {name} must have the same number of rows in its first dimension, "
                f"but they have {' and '.join(map(str, lengths))}"
            )

    def __len__(self) -> int:
        return len(self.tensors[0])

    def take(self, rows: Array) -> "State":
        index = send(rows, self.tensors[0].device)

        def taken(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, index.to(tensor.device))

        return State(pytree.tree_map_only(Tensor, taken, self.nest))

    @staticmethod
    def join(parts: list["State"]) -> "State":
        def joined(*leaves: Any) -> Tensor | None:
            return None if leaves[0] is None else torch.cat(leaves)

        try:
            return State(pytree.tree_map(joined, *(part.nest for part in parts)))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"the states that the step returns at one depth must differ only in rows: {error}"
            ) from None


class _Parents(NamedTuple):
    """Nodes of one depth that have been run, and the state that their children get."""

    keys: Array  # int64 [nodes], sorted.
    prefixes: Array  # int64 [nodes, depth]
    rows: Array  # int64 [nodes]: each one's row of `state`, which others may share.
    state: State

    def take(self, places: Array) -> "_Parents":
        return _Parents(self.keys[places], self.prefixes[places], self.rows[places], self.state)

    def among(self, keys: Array) -> "_Parents":
        """Those that have one of these sorted keys."""
        is_listed = keys.take(keys.searchsorted(self.keys), mode="clip") == self.keys
        return self.take(np.flatnonzero(is_listed))

    @staticmethod
    def join(parts: list["_Parents"]) -> "_Parents":
        """One table for the nodes of several calls. Rows are copied only to join or to free."""
        keys, prefixes, rows = (np.concatenate([part[n] for part in parts]) for n in range(3))
        state, order = parts[0].state, np.argsort(keys)
        if any(part.state is not state for part in parts) or 2 * len(rows) < len(state):
            states = [part.state.take(part.rows) for part in parts]
            state, rows = states[0] if len(parts) == 1 else State.join(states), np.arange(len(rows))
        return _Parents(keys[order], prefixes[order], rows[order], state)


class StepRunner(Runner):
    """Each call of the step has nodes of one depth, and at most `most_rows` of them."""

    def __init__(self, step: StepFunction, state: State, search: BeamSearch, most_rows: int):
        self._step, self._given, self._search, self.most_rows = step, state, search, most_rows
        self.device, self.dtype = state.tensors[0].device, torch.float32
        # One prompt for each catalog, however many filters of it there are.
        each = {walk.unfiltered: prompt for prompt, walk in enumerate(search.walks)}.values()
        self._walks = [search.walks[prompt] for prompt in each]
        tokens = (search.queries[prompt].softmax_tokens(search.eos_token_ids) for prompt in each)
        self.vocab_size = self._width = 1 + max(int(own[-1]) for own in tokens)
        self._parents: dict[int, list[_Parents]] = {}  # By depth, one for each call.

    def output_layer(self, columns: object) -> Head:
        return None

    def run_prompts(self, roots: NodeBatch, head: Head) -> Iterator[Tensor]:
        keys = np.arange(len(self._given))
        given = _Parents(keys << 32, np.empty((len(keys), 0), np.int64), keys, self._given)
        self._parents = {}
        return self._run(roots, {-1: given})

    def run_nodes(self, nodes: NodeBatch, head: Head) -> Iterator[Tensor]:
        needed, tables = distinct(self._search.open_parents(), nodes.parent_keys()), {}
        for depth, calls in self._parents.items():
            kept = [own.among(needed) for own in calls]
            if kept := [own for own in kept if len(own.keys)]:
                tables[depth] = _Parents.join(kept)
        self._parents = {depth: [table] for depth, table in tables.items()}
        return self._run(nodes, tables)

    def _run(self, nodes: NodeBatch, tables: dict[int, _Parents]) -> Iterator[Tensor]:
        for part in micro_batches(nodes.size, self.most_rows):
            own = nodes.take(part)
            depths = np.flatnonzero(np.bincount(own.depths)).tolist()
            rows = [np.flatnonzero(own.depths == depth) for depth in depths]
            levels = zip(rows, depths, strict=True)
            logits = [self._call(own.take(at), tables[depth - 1]) for at, depth in levels]
            # A narrow level is filled up with -inf, so that every token has its column.
            width = max(self._width, *(each.shape[1] for each in logits))
            logits = [_widened(each, width) for each in logits]
            yield logits[0] if len(logits) == 1 else in_order(logits, rows)

    def _call(self, nodes: NodeBatch, table: _Parents) -> Tensor:
        depth, above = (
            int(nodes.depths[0]),
            table.take(table.keys.searchsorted(nodes.parent_keys())),
        )
        prefixes = np.column_stack([above.prefixes, nodes.tokens])[:, :depth]
        rows, state = above.rows, above.state
        logits = self._step(send(prefixes.copy(), self.device), state.take(rows).nest)
        if isinstance(logits, tuple) and len(logits) == 2:
            logits, state = logits[0], State(logits[1], "the state that the step returns")
            if len(state) != nodes.size:
                raise InputError(
                    f"the step was given {nodes.size} rows, and returned a state of {len(state)}"
                )
            rows = np.arange(nodes.size)
        self._check(logits, nodes, depth)
        self._parents.setdefault(depth, []).append(_Parents(nodes.keys(), prefixes, rows, state))
        scoring, dtypes = self._search.scoring, (own.dtype for own in (logits, *state.tensors))
        scoring.rounding = max(scoring.rounding, *map(rounding_of, dtypes))
        return logits

    def _check(self, logits: Any, nodes: NodeBatch, depth: int) -> None:
        if not isinstance(logits, Tensor) or not logits.is_floating_point():
            what = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
            raise InputTypeError(
                f"the step must return a float tensor of logits, or (logits, state), not {what}"
            )
        if logits.ndim != 2 or len(logits) != nodes.size:
            raise InputError(
                f"the step was given {nodes.size} rows, so its logits must be "
                f"[{nodes.size}, codes], not {list(logits.shape)}"
            )
        if logits.shape[1] < self._width:
            ends = self._search.moves(nodes, only_ends=True).tokens.max(initial=0)
            code = max(walk.level_tokens(depth).max(initial=0) for walk in self._walks)
            if max(code, ends) >= logits.shape[1]:
                raise InputError(
                    f"at depth {depth} the step gave {logits.shape[1]} logits a row, but "
                    + (f"the trie has code {code}" if code >= ends else f"EOS ({ends}) may come")
                    + " there"
                )


def _widened(logits: Tensor, width: int) -> Tensor:
    if logits.shape[1] == width:
        return logits
    return torch.nn.functional.pad(logits, (0, width - logits.shape[1]), value=-torch.inf)
