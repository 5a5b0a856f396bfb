"""Looking ids up, against a dict of their texts."""

from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gen_plugins import Trie
from gen_plugins.rows import arrays
from gen_plugins.rows import ids as id_arrays
from gen_plugins.rows.ids import as_ids
from gen_plugins.trie.trie import view_of

SIGNED = st.sampled_from([0, 1, 2, 7, 17, -1, -17, 2**63 - 1, -(2**63)])
UNSIGNED = st.sampled_from([0, 1, 17, 2**63 - 1, 2**63, 2**64 - 1])
NEAR_MISSES = ["", "-", "-0", "007", "+7", " 7", "7.0", "é", "A", str(2**64), str(2**64 + 7)]
TEXTS = st.sampled_from(NEAR_MISSES) | (SIGNED | UNSIGNED).map(str)
LISTS = st.one_of(
    st.lists(each, min_size=1, max_size=8)
    for each in (SIGNED, UNSIGNED, TEXTS, SIGNED | UNSIGNED | TEXTS)
)


def few_hashes(_, starts):
    return np.diff(starts) % 2


@settings(max_examples=500)
@given(
    LISTS | st.just([0, 1, 2]), LISTS, LISTS, st.sampled_from([id_arrays.hash_texts, few_hashes])
)
def test_an_id_names_the_shown_items_that_have_its_text(own, wanted, hidden, hashes):
    with patch.object(arrays, "_AT_ONCE", 3), patch.object(id_arrays, "hash_texts", hashes):
        trie = Trie.from_sequences([[n] for n in range(len(own))], item_ids=own)
        assert [item for item, _ in trie.items()] == own
        hidden = {*map(str, hidden)} - {str(own[0])}
        view, tokens = view_of(trie.filter(exclude=hidden)), {}
        for token, name in enumerate(map(str, own)):
            if name not in hidden:
                tokens.setdefault(name, []).append(token)

        def tokens_of(ids):
            return [sorted(node - 1 for node in row) for row in view.ends(ids).tolist()]

        expected = [tokens.get(str(each), []) for each in wanted]
        assert tokens_of(as_ids(wanted)) == expected
        assert tokens_of(None) == list(tokens.values())
        assert view.unknown(as_ids(wanted)).tolist() == [n for n, t in enumerate(expected) if not t]
        assert view.named(as_ids(wanted)).tolist() == sorted({t for row in expected for t in row})
