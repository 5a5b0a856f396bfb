"""Seeds for drawing items.

Ranking makes the noise of a move from a hash of the move and of its prompt's seed. So a draw is the
same in every engine and on every device, and does not depend on the other prompts of a batch.
"""

import secrets
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash

from gen_plugins.beam.options import SearchOptions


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
