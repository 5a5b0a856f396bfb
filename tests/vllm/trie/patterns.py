"""Requests with patterns, which several servers' tests share."""

import json

from tests.vllm.trie.world import CITIES, complete

CITY = {"type": "string", "x-trie": "default"}
TRIP = {
    "type": "object",
    "properties": {
        "to": CITY,
        "via": {"type": "array", "items": CITY, "uniqueItems": True, "minItems": 2},
    },
    "required": ["to", "via"],
}


def without_spaces(world):
    """A model that knows nothing would never leave the whitespace of JSON."""
    return {
        "logit_bias": {str(token): -100 for token in world.tokenizer.encode(" \t\r\n")},
        "max_tokens": 200,
    }


def assert_is_trip(text, cities=CITIES):
    trip = json.loads(text)
    assert {trip["to"], *trip["via"]} <= set(cities)
    assert len(set(trip["via"])) == len(trip["via"]) >= 2


def assert_patterns_hold(server, world, prompt="Trip:", *, is_compact=False):
    short, body = CITIES[2:5], {"n": 2, "seed": 0, "vllm_xargs": {"trie_include": CITIES[2:5]}}
    schema = {"structured_outputs": {"json": TRIP}}
    schema |= {"max_tokens": 200} if is_compact else without_spaces(world)
    for choice in complete(server, prompt, **body, **schema):
        assert choice.finish_reason == "stop"
        assert_is_trip(choice.text, short)
        trip = json.loads(choice.text)
        assert choice.trie_items == [[city] for city in (trip["to"], *trip["via"])]
    body["vllm_xargs"] |= {"trie_min_items": 3}
    for choice in complete(server, prompt, max_tokens=30, **body):
        assert (choice.finish_reason, sorted(choice.text.split(", "))) == ("stop", sorted(short))
