"""Seeds and noise for drawing items.

The noise of a move is a hash of its prompt's seed and of the move. So it is the same in every
engine and on every device, and no prompt's draws depend on its neighbours in a batch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from gen_plugins.beam.ops import Ops, Vector
from gen_plugins.beam.options import SearchOptions
from gen_plugins.errors import InputError


def with_seeds(options: SearchOptions, seed: Any, prompts: int) -> list[SearchOptions]:
    """The options of each prompt. `seed` is None, one seed, or one for each prompt."""
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    if not isinstance(seed, list | tuple | range):
        return [replace(options, seed=seed)] * prompts
    if len(seed) != prompts:
        raise InputError(f"there are {len(seed)} seeds for {prompts} prompts")
    return [replace(options, seed=each) for each in seed]


def mixed_with_prompt(
    options: SearchOptions, token_ids: Sequence[int], media: Iterable[bytes] = ()
) -> SearchOptions:
    """Makes the seed the prompt's own, so that different prompts draw independently."""
    if not options.do_sample or options.seed is None:
        return options
    digest = xxhash.xxh3_64(np.asarray(token_ids, "<i8").tobytes(), seed=int(options.seed) % 2**64)
    for part in media:
        digest.update(part)
    return replace(options, seed=digest.intdigest())


def gumbel_noise(ops: Ops, seeds: Vector, moves: Vector) -> Vector:
    """One draw for each pair of a seed and a number that names a move. Both are int64."""
    state = _split_mix(_split_mix(moves) + seeds)
    uniform = (ops.floats(state & (2**52 - 1)) + 0.5) / 2**52
    return -ops.xp.log(-ops.xp.log(uniform))


def as_int64(bits: int) -> int:
    return (int(bits) + 2**63) % 2**64 - 2**63


def _split_mix(state: Vector) -> Vector:
    """SplitMix64 in signed arithmetic, as torch has little for unsigned integers."""
    state = state + as_int64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * as_int64(factor)
    return state
