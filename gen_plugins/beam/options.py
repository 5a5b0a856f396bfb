"""The settings of a search, checked once."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows.limits import MAX_ITEM_TOKENS, MAX_NODES

Renormalize = bool | Literal["catalog"]

MAX_BEAMS = 65_536
MAX_LENGTH_PENALTY = 50.0  # The longest item's length to this power still fits a float.


def check_count(name: str, value: object, low: int = 1, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputTypeError(f"{name} must be an integer, not {value!r:.60}")
    if not low <= int(value) <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise InputError(f"{name} must be {bounds}, not {value}")


def check_number(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputTypeError(f"{name} must be a number, not {value!r:.60}")
    if value < low or not value <= high:
        raise InputError(f"{name} must be from {low:g} to {high:g}, not {value}")


def _as_cap(given: object) -> tuple[int, int] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise InputTypeError(f"max_per_prefix must be (depth, count), not {given!r:.60}")
    check_count("the depth of max_per_prefix", given[0], high=MAX_ITEM_TOKENS)
    check_count("the count of max_per_prefix", given[1], high=MAX_BEAMS)
    return int(given[0]), int(given[1])


def _as_widths(given: object) -> tuple[int, ...] | None:
    if given is None:
        return None
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if not isinstance(given, Sequence) or isinstance(given, str | bytes):
        raise InputTypeError(f"beam_widths must be a list of integers, not {given!r:.60}")
    check_count("the length of beam_widths", len(given), high=MAX_ITEM_TOKENS)
    for width in given:
        check_count("each of beam_widths", width, high=MAX_BEAMS)
    return tuple(map(int, given))


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """The options of one prompt's search. `hf.search` describes each."""

    num_beams: int
    max_new_tokens: int | None = None
    length_penalty: float = 0.0
    renormalize: Renormalize = False
    score_eos: bool | None = None
    do_sample: bool = False
    temperature: float = 1.0
    seed: int | None = None
    max_per_prefix: tuple[int, int] | None = None
    beam_widths: tuple[int, ...] | None = None
    exact: bool = False
    max_nodes: int | None = None

    def __post_init__(self) -> None:
        check_count("num_beams", self.num_beams, high=MAX_BEAMS)
        if self.max_new_tokens is not None:
            check_count("max_new_tokens", self.max_new_tokens)
        if self.seed is not None:
            check_count("seed", self.seed, -(2**63), 2**64 - 1)
        check_number("length_penalty", self.length_penalty, -MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY)
        if isinstance(self.renormalize, str) and self.renormalize != "catalog":
            raise InputError(
                f'renormalize must be False, True or "catalog", not {self.renormalize!r:.60}'
            )
        if not isinstance(self.score_eos, int | np.bool_ | None):
            raise InputTypeError(
                f"score_eos must be None, True or False, not {self.score_eos!r:.60}"
            )
        if not isinstance(self.exact, int | np.bool_):
            raise InputTypeError(f"exact must be True or False, not {self.exact!r:.60}")
        self._check_exact()
        if self.do_sample:
            check_number("temperature", self.temperature, 1e-6, 1e6)
        # As Python's own types, which any serializer takes.
        plain = {
            "num_beams": int(self.num_beams),
            "max_new_tokens": self.max_new_tokens and int(self.max_new_tokens),
            "length_penalty": float(self.length_penalty),
            "renormalize": "catalog" if self.renormalize == "catalog" else bool(self.renormalize),
            "score_eos": None if self.score_eos is None else bool(self.score_eos),
            "do_sample": bool(self.do_sample),
            "temperature": float(self.temperature) if self.do_sample else 1.0,
            "max_per_prefix": _as_cap(self.max_per_prefix),
            "beam_widths": _as_widths(self.beam_widths),
            "exact": bool(self.exact),
            "max_nodes": self.max_nodes and int(self.max_nodes),
            "seed": None if self.seed is None else int(self.seed),
        }
        vars(self).update(plain)

    def _check_exact(self) -> None:
        if self.max_nodes is not None:
            check_count("max_nodes", self.max_nodes, high=MAX_NODES)
            if not self.exact:
                raise InputError("max_nodes limits an exact search, so it needs exact=True")
        if self.exact and (self.do_sample or self.max_per_prefix is not None):
            other = "do_sample" if self.do_sample else "max_per_prefix"
            raise InputError(f"exact cannot be combined with {other}, which changes the ranking")

    def changed(self, **values: Any) -> "SearchOptions":
        """A copy with values that are known to be valid, so nothing is checked again."""
        options = copy(self)
        vars(options).update(values)
        return options

    def with_seed(self, seed: int | None) -> "SearchOptions":
        return self if seed == self.seed else self.changed(seed=seed)

    @property
    def widths(self) -> tuple[int, ...]:
        """How many beams stay live after 1, 2, ... tokens. The last value repeats."""
        return self.beam_widths or (self.num_beams,)

    @property
    def node_budget(self) -> int:
        """The most nodes that an exact search may run, or 0 if the search is not exact."""
        return self.max_nodes or max(64 * self.num_beams, 4096) if self.exact else 0

    @property
    def over_allowed(self) -> bool:
        """Whether the softmax is over the tokens that each node allows."""
        return self.renormalize is True
