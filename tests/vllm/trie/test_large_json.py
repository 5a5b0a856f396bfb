"""A body that is parsed in pieces, against one that is parsed whole."""

import json
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gen_plugins.beam.request import Request
from gen_plugins.vllm.catalogs.requests import requests_of_each
from gen_plugins.vllm.frontend import bodies, large_json
from tests.oracles import refused

SCALARS = st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    SCALARS | st.text('",\\[]{ é'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('a,"'), inner),
)


@settings(max_examples=300)
@given(st.dictionaries(st.text("ab"), VALUES), st.integers(1, 20), st.sampled_from([None, 1]))
def test_any_object_reads_as_it_does_whole(fields, size, indent):
    with patch.object(large_json, "PIECE_BYTES", size):
        assert large_json.parse_object(json.dumps(fields, indent=indent).encode()) == fields


@pytest.mark.parametrize("ids", [range(50_000), [f'a, "{n}", b' for n in range(50_000)]])
@pytest.mark.parametrize("for_each_prompt", [False, True])
def test_no_call_parses_much_of_a_long_list(ids, for_each_prompt):
    exclude = [list(ids), None] if for_each_prompt else list(ids)
    with patch.object(large_json, "from_json", wraps=large_json.from_json) as parse:
        body = bodies.SearchRequest.read(json.dumps({"exclude": exclude}).encode())
    first, second = requests_of_each(Request.of(vars(body)), 2)
    assert first.exclude.tolist(np.arange(len(ids))) == list(ids)
    assert second.exclude is (None if for_each_prompt else first.exclude)
    assert max(len(call.args[0]) for call in parse.call_args_list) < 5 * large_json.PIECE_BYTES / 2


def test_a_large_body_is_taken_or_refused_as_a_small_one_is():
    ids = json.dumps(list(range(50_000)))

    def read(rest):
        return bodies.SearchRequest.read(f'{{"include": {ids}, {rest}}}'.encode())

    assert read('"where": {"a": {"$lt": Infinity}}').where == {"a": {"$lt": float("inf")}}
    assert read('"max_per_prefix": [1, 2]').max_per_prefix == (1, 2)
    assert read(f'"exclude": {ids[:-1]}, 1.5]').exclude[-1] == 1.5  # Which the trie then refuses.
    for rest, cause in ('"exclude": [1,]', "Invalid JSON"), (f'"items": {ids}', "items: Extra"):
        with refused(cause):
            read(rest)
