"""Seeds for drawing items.

Ranking makes the noise of a move from a hash of the move and of its prompt's seed. So a draw is the
same in every engine and on every device, and does not depend on the other prompts of a batch.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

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
    return options.with_seed(digest.intdigest())


def seeded(options: SearchOptions) -> SearchOptions:
    """Give options that sample without a seed a random one."""
    if options.do_sample and options.seed is None:
        return options.with_seed(secrets.randbits(63))
    return options


def as_int64(bits: int) -> int:
    """The signed integer that has the same lowest 64 bits."""
    return (int(bits) + 2**63) % 2**64 - 2**63
