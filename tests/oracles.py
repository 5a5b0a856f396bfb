"""Slow, plain twins of the trie and of its beam search."""

import math
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from hypothesis import strategies as st

from gen_plugins import GenPluginsError
from gen_plugins.trie import bonuses, filters


def catalogs(tokens=st.integers(0, 4), longest=5, most=30):  # noqa: B008
    """Few distinct tokens, so that items collide and are prefixes of each other."""
    return st.lists(st.lists(tokens, min_size=1, max_size=longest), min_size=1, max_size=most)


def prefixes(sequences):
    return {tuple(tokens[:n]) for tokens in sequences for n in range(len(tokens) + 1)}


def next_tokens(sequences, prefix):
    n = len(prefix)
    return sorted({s[n] for s in sequences if len(s) > n and tuple(s[:n]) == tuple(prefix)})


def allowed(sequences, prefix, eos):
    onward = next_tokens(sequences, prefix)
    ends = not onward or tuple(prefix) in set(map(tuple, sequences))
    return sorted({*onward, *(eos if ends else ())})


def beam_search(
    sequences, logprobs, eos, width, limit=None, penalty=0.0, renormalize=False, **more
):
    """`(tokens, logprob, score)`, best first. `logprobs(prefix)` is indexed by token.

    `more` may hold `score_eos`, `beam_widths`, the `catalog` from before a filter, and the `marks`
    of a text catalog.
    """
    items, score_eos = set(map(tuple, sequences)), more.get("score_eos")
    whole = list(map(tuple, more.get("catalog", items)))
    marks = more.get("marks", ()) if score_eos is None and renormalize is not True else ()
    if score_eos is None:
        score_eos = "marks" in more or len(set(map(len, whole))) > 1
    ends = eos if score_eos else ()
    catalog = {token for item in whole for token in item} | {*eos, *marks}
    limit = limit or max(map(len, items)) + 1
    within = [item for item in items if len(item) <= limit]
    live, pool = {(): 0.0} if within else {}, []
    for length in range(1, limit + 1):
        children = {}
        for prefix, total in live.items():
            scores = logprobs(prefix)
            if renormalize:
                over = catalog if renormalize == "catalog" else allowed(items, prefix, ends)
                scores = {t: scores[t] - max(scores[each] for each in over) for t in over}
                total -= math.log(sum(map(math.exp, scores.values())))
            if prefix in items and ends:
                own = {*ends, *marks} - set(next_tokens(whole, prefix))
                pool.append((prefix, total + max(float(scores[t]) for t in own), length))
            for token in next_tokens(within, prefix):
                child, logprob = (*prefix, token), total + float(scores[token])
                if child in items and (length == limit or not ends):
                    pool.append((child, logprob, length))
                if length < limit and (ends or next_tokens(within, child)):
                    children[child] = logprob
        kept = (more.get("beam_widths") or [width])[:length][-1]
        live = dict(sorted(children.items(), key=lambda child: (-child[1], child[0]))[:kept])
    ranked = [(list(tokens), total, total / length**penalty) for tokens, total, length in pool]
    return sorted(ranked, key=lambda hit: (-hit[2], hit[0]))[:width]


def assert_hits(hits, expected, tolerance=1e-9):
    assert [hit.token_ids for hit in hits] == [tokens for tokens, _, _ in expected]
    assert [hit.logprob for hit in hits] == pytest.approx([e[1] for e in expected], abs=tolerance)
    assert [hit.score for hit in hits] == pytest.approx([e[2] for e in expected], abs=tolerance)


@contextmanager
def refused(message, kind=ValueError):
    """Expect our error, which is also the built-in `kind`."""
    with pytest.raises(GenPluginsError, match=message) as caught:
        yield
    assert isinstance(caught.value, kind)


@contextmanager
def filter_form(share, few_boosts=4096):
    """Makes small tries take the forms of large ones: with 0, no list counts as few."""
    with (
        patch.multiple(filters, _ALWAYS_FEW=0, _FEW_SHARE=share),
        patch.object(bonuses, "_FEW_IDS", few_boosts),
    ):
        yield


FILTER_FORMS = st.builds(filter_form, st.sampled_from([0, 0.3, 1]), st.sampled_from([0, 4096]))
