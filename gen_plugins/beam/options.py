"""The settings of a search, checked once."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

import numpy as np

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.rows.limits import MAX_ITEM_TOKENS

Renormalize = bool | Literal["catalog"]

MAX_BEAMS = 65_536
MAX_LENGTH_PENALTY = 50.0  # The longest item's length to this power still fits a float.


def check_count(name: str, value: object, low: int = 1, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputTypeError(f"{name} must be an integer, not {value!r:.60}")
    if not low <= int(value) <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise InputError(f"{name} must be {bounds}, not {value}")


def _check_number(name: str, value: object, low: float, high: float) -> None:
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


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """Those of one prompt."""

    num_beams: int
    max_new_tokens: int | None = None
    length_penalty: float = 1.0
    renormalize: Renormalize = False
    score_eos: bool = True
    do_sample: bool = False
    temperature: float = 1.0
    seed: int | None = None
    max_per_prefix: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        check_count("num_beams", self.num_beams, high=MAX_BEAMS)
        if self.max_new_tokens is not None:
            check_count("max_new_tokens", self.max_new_tokens)
        if self.seed is not None:
            check_count("seed", self.seed, -(2**63), 2**64 - 1)
        _check_number(
            "length_penalty", self.length_penalty, -MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY
        )
        if isinstance(self.renormalize, str) and self.renormalize != "catalog":
            raise InputError(
                f'renormalize must be False, True or "catalog", not {self.renormalize!r:.60}'
            )
        if not isinstance(self.score_eos, int | np.bool_):
            raise InputTypeError(f"score_eos must be True or False, not {self.score_eos!r:.60}")
        if self.do_sample:
            _check_number("temperature", self.temperature, 1e-6, 1e6)
        # As Python's own types, which any serializer takes.
        plain = {
            "num_beams": int(self.num_beams),
            "max_new_tokens": self.max_new_tokens and int(self.max_new_tokens),
            "length_penalty": float(self.length_penalty),
            "renormalize": "catalog" if self.renormalize == "catalog" else bool(self.renormalize),
            "score_eos": bool(self.score_eos),
            "do_sample": bool(self.do_sample),
            "temperature": float(self.temperature) if self.do_sample else 1.0,
            "max_per_prefix": _as_cap(self.max_per_prefix),
            "seed": None if self.seed is None else int(self.seed),
        }
        vars(self).update(plain)

    @property
    def over_allowed(self) -> bool:
        """Whether the softmax is over the tokens that each node allows."""
        return self.renormalize is True
