"""A real `vllm serve` with the trie backend, on the host route."""

import json
import re
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection

import numpy as np
import openai
import psutil
import pytest
from vllm import __version__

from gen_plugins import Trie
from tests.rig import serve
from tests.rig.site.faults import HELD, HELD_WHERE, held_build
from tests.vllm.trie.patterns import (
    CITY,
    TRIP,
    assert_is_trip,
    assert_patterns_hold,
    without_spaces,
)
from tests.vllm.trie.world import (
    ALIASES,
    CHEAP,
    CITIES,
    PROMPT,
    RULES,
    assert_rules_are_kept,
    call,
    complete,
    metric,
    wait_until_idle,
)

pytestmark = pytest.mark.engine

CHAT = [{"role": "user", "content": "Where to?"}]
FIVE = ["red", "green", "blue", "grey", "dark red"]
BEAMS = {"use_beam_search": True, "n": 4}
THINK = {"max_tokens": 2, "until": "</think>", "then": "So"}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]


@pytest.fixture(scope="module")
def server(world):
    config = world.folder / "serve.yaml"
    settings = {"guided-decoding-backend": "trie", "guided-decoding-trie-path": world.flags()[1:]}
    config.write_text(json.dumps(settings))
    flags = "--config", config, "--api-key", "none", "--guided-decoding-trie-routes"
    flags += "--middleware", "trainer.middleware", "--worker-extension-cls", "trainer.Extension"
    flags += "--enable-scale-out", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    env = {"RIG_FAULTS": str(world.folder), "VLLM_ENABLE_COHERE_API": "1"}
    if not __version__.startswith(("0.34.", "0.35.")):
        env["VLLM_USE_RUST_FRONTEND"] = "auto"  # It must come to the Python front end.
    with serve(world.model, *flags, env=env, max_num_seqs=64, max_num_queued_reqs=512) as started:
        yield started


def chat(server, **body):
    create = server.client.chat.completions.create
    return create(
        model=server.model, messages=CHAT, stream=body.pop("stream", False), extra_body=body
    )


def test_the_default_trie_constrains_completions_and_chat(server):
    choices = complete(server, n=8, seed=0, temperature=2.0)
    assert {choice.finish_reason for choice in choices} == {"stop"}
    assert len(texts := {choice.text for choice in choices}) > 1 and texts <= set(CITIES)
    whole = chat(server, temperature=0).choices[0].message.content
    parts = [c.choices[0].delta.content or "" for c in chat(server, temperature=0, stream=True)]
    assert "".join(parts) == whole in CITIES
    stream = server.client.completions.create(model=server.model, prompt=PROMPT, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) in CITIES
    _, batch = call(server, "/v1/chat/completions/batch", {"messages": [CHAT, CHAT]})
    assert [choice["message"]["content"] in CITIES for choice in batch["choices"]] == [True] * 2


def test_the_default_steps_aside(server):
    (free,) = complete(server, max_tokens=3, temperature=0, vllm_xargs={"trie": "none"})
    assert free.text.startswith("<c")
    (digits,) = complete(server, structured_outputs={"regex": "[0-9]{3}"})
    assert len(digits.text) == 3 and digits.text.isdigit()
    plain = complete(server, max_tokens=2, vllm_xargs={"trie": "none"}, **BEAMS)
    assert [choice.finish_reason for choice in plain] == ["length"] * 4


def test_an_unset_limit_covers_the_longest_item_and_a_set_one_cuts(server):
    (whole,) = complete(server, vllm_xargs={"trie": "long"})
    (cut,) = complete(server, vllm_xargs={"trie": "long"}, max_tokens=16)
    assert (whole.text, whole.finish_reason) == ("x" * 18, "stop")
    assert (cut.text, cut.finish_reason) == ("x" * 16, "length")


def test_choices_are_answered_exactly_even_when_they_spell_a_special_token(server):
    odd = ["<eos>", " né 😀\n"]
    texts = {
        c.text
        for c in complete(server, n=8, temperature=2.0, structured_outputs={"choice": odd}, seed=0)
    }
    assert texts <= set(odd)
    assert {c.text for c in complete(server, structured_outputs={"choice": odd}, **BEAMS)} == set(
        odd
    )


def test_a_beam_s_logprobs_read_as_a_sample_s(server, world):
    body = {"structured_outputs": {"choice": ["a 😀"]}, "logprobs": 0}
    (sample,), (beam,) = complete(server, **body), complete(server, use_beam_search=True, **body)
    assert beam.logprobs.tokens == sample.logprobs.tokens[:-1]
    assert beam.logprobs.tokens[-2:] == ["bytes:\\x98", "😀"]
    # After a prompt that ends inside a character, a stream would spell the first token otherwise.
    prompt = world.tokenizer.encode("Hi é")[:-1]
    body = {"vllm_xargs": {"trie": "long"}, "logprobs": 0}
    (sample,), (beam,) = (
        complete(server, prompt, use_beam_search=on, **body) for on in (False, True)
    )
    assert beam.logprobs.tokens == sample.logprobs.tokens[:-1] == ["x"] * 18


def test_filters_hold_for_sampling_and_for_beams(server, world):
    only = {"trie_include": ["Lyon", "Nice", "Oslo"], "trie_exclude": ["Nice"]}
    assert {choice.text for choice in complete(server, n=4, vllm_xargs=only)} == {"Lyon"}
    seen = [item for hit in world.expected("million", num_beams=4) for item in hit.items]
    texts = [
        c.text
        for c in complete(server, vllm_xargs={"trie": "million", "trie_exclude": seen}, **BEAMS)
    ]
    assert texts == world.texts(world.tries["million"].filter(exclude=seen), num_beams=4)


def test_width_128_over_a_million_ids_equals_transformers(server, world):
    steps, cached = (
        metric(server, f"vllm:{n}_total") for n in ("request_success", "prefix_cache_hits")
    )
    prompt = PROMPT * 3
    found = complete(server, prompt, use_beam_search=True, n=128, vllm_xargs={"trie": "million"})
    assert [choice.text for choice in found] == world.texts("million", prompt, num_beams=128)
    assert len({choice.text for choice in found}) == 128
    assert metric(server, "vllm:request_success_total") - steps == 1
    again = complete(server, prompt, use_beam_search=True, n=128, vllm_xargs={"trie": "million"})
    assert [choice.text for choice in again] == [choice.text for choice in found]
    assert metric(server, "vllm:prefix_cache_hits_total") - cached == 32


def test_five_choices_at_width_four_give_the_best_four(server, world):
    trie, choice = (
        Trie.from_strings(FIVE, world.tokenizer),
        {"structured_outputs": {"choice": FIVE}},
    )
    assert [c.text for c in complete(server, **choice, **BEAMS)] == world.texts(trie, num_beams=4)
    replies = chat(server, logprobs=True, top_logprobs=1, **choice, **BEAMS).choices
    assert [c.message.content for c in replies] == world.texts(trie, CHAT, num_beams=4)
    assert (
        "".join(entry.token for entry in replies[0].logprobs.content) == replies[0].message.content
    )


def test_width_1024_among_8192_children_needs_no_flag(server, world):
    first = world.tries["wide"].filter(include=range(0, 3 * 8192, 3))
    body = {"prompt": PROMPT, "trie": "wide", "num_beams": 1024, "max_new_tokens": 2}
    _, reply = call(server, "/v1/trie/search", body | {"include": list(range(0, 3 * 8192, 3))})
    expected = world.expected(first, num_beams=1024, max_new_tokens=2)
    assert {hit["items"][0] for hit in reply["hits"]} == {hit.items[0] for hit in expected}
    assert [h["logprob"] for h in reply["hits"]] == pytest.approx(
        [h.logprob for h in expected], abs=1e-3
    )


def test_the_search_route_gives_items_text_and_scores(server, world):
    _, listing = call(server, "/v1/tries")
    sizes = {entry["name"]: entry["sequences"] for entry in listing["data"]}
    assert sizes == {name: len(trie) for name, trie in world.tries.items()}
    status, reply = call(
        server, "/v1/trie/search", {"messages": CHAT, "exclude": ["Nice"], "num_beams": 3}
    )
    expected = world.expected(world.tries["default"].filter(exclude=["Nice"]), CHAT, num_beams=3)
    assert (status, reply["version"]) == (200, listing["data"][1]["version"])
    assert [(h["items"], h["text"]) for h in reply["hits"]] == [
        (h.items, h.items[0]) for h in expected
    ]
    assert [h["score"] for h in reply["hits"]] == pytest.approx(
        [h.score for h in expected], abs=1e-3
    )


@pytest.mark.parametrize("rules", RULES)
def test_business_rules_hold_in_the_worker(server, world, rules):
    before = metric(server, "gen_plugins_trie_stepped_searches_total")
    assert_rules_are_kept(server, world, rules)
    assert metric(server, "gen_plugins_trie_stepped_searches_total") == before


def test_the_search_route_takes_rules_for_each_prompt(server):
    body = {"prompts": ["a", "b", "c"], "include": CITIES[:5]}
    body |= {"exclude": [["Lyon"], None, CITIES[:3]], "where": [{"size": 4}, {"size": 5}, None]}
    _, reply = call(server, "/v1/trie/search", body)
    found = [{hit["text"] for hit in result["hits"]} for result in reply["results"]]
    assert found == [{"Nice"}, {"Paris", "Lille"}, {"Lille", "Nice"}]
    status, reply = call(server, "/v1/trie/search", body | {"where": [None, {"age": 1}, None]})
    assert status == 400 and reply["error"]["message"].startswith("prompt 1: ")


def test_the_search_route_takes_long_lists_and_a_large_boost(server, world):
    boost, seen = dict.fromkeys(range(0, 100_000, 10), 3.0), [list(range(30_000)), None]
    options = {"num_beams": 3, "boost": boost}
    body = {"prompts": ["a", "b"], "trie": "million", "exclude": seen, **options}
    status, reply = call(server, "/v1/trie/search", body)
    assert status == 200, reply
    for prompt, own, result in zip("ab", seen, reply["results"], strict=True):
        expected = world.expected(world.tries["million"].filter(exclude=own), prompt, **options)
        assert [hit["items"] for hit in result["hits"]] == [hit.items for hit in expected]


def test_the_score_route_takes_ids_and_texts(server, world):
    def post(**body):
        before = metric(server, "vllm:request_success_total")
        status, reply = call(server, "/v1/trie/score", body)
        assert status == 200, reply
        return reply, metric(server, "vllm:request_success_total") - before

    lists = [list(range(0, 1_000_000, 1000)), [7]]
    reply, requests = post(prompts=["a", "b"], trie="million", items=lists)
    rows = [result["scores"] for result in reply["results"]]
    assert rows == world.scores("million", "ab", items=lists)
    assert (reply["trie"], reply["usage"]["prompt_tokens"], requests) == ("million", 2, 2)
    assert not any("items" in result for result in reply["results"])
    reply, _ = post(prompt=PROMPT, trie="aliases")
    assert reply["items"][:5] == ["york", "paris", "tx", "rake", "~~~~~~0"]
    assert [reply["scores"]] == world.scores("aliases", [PROMPT], items=reply["items"])
    reply, _ = post(messages=CHAT, choices=FIVE, score_eos=False)
    five, rendered = Trie.from_strings(FIVE, world.tokenizer), "user: Where to?\nassistant:"
    assert [reply["scores"]] == world.scores(five, [rendered + "<think></think>"], score_eos=False)
    assert reply.keys() == {"scores", "usage"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"items": ["Oslo"]}, "items: the trie has no item 'Oslo'"),
        ({"items": [0.5] * 200_000}, "items, row 0"),
        ({"items": [["Lyon"], ["Nice"]]}, "2 lists of items for 1 prompts"),
        ({"choices": ["a"] * 100_001}, "may have 100,000 candidates"),
        ({"choices": ["a", 5]}, "must be a list of strings"),
        ({"choices": ["a"], "trie": "default"}, "take no trie"),
        ({"trie": "none"}, "unknown trie"),
        ({"num_beams": 3}, "num_beams"),
        ({"prompt": None, "prompts": ["a"] * 100, "trie": "wide"}, "2,000,000 scores"),
    ],
)
def test_a_bad_score_gets_a_400(server, body, message):
    status, reply = call(server, "/v1/trie/score", {"prompt": PROMPT} | body)
    assert status == 400 and len(json.dumps(reply)) < 600
    assert message in reply["error"]["message"]


def test_the_search_route_thinks_first(server, world):
    body = {"prompt": PROMPT, "num_beams": 3, "think": THINK | {"temperature": 0}, "logprobs": True}
    _, reply = call(server, "/v1/trie/search", body)
    ((thought, ids),) = {(hit["thought"], tuple(hit["thought_ids"])) for hit in reply["hits"]}
    assert thought == world.tokenizer.decode(ids) and thought.endswith("</think>So")
    expected = world.expected("default", PROMPT + thought, num_beams=3)
    for hit, right in zip(reply["hits"], expected, strict=True):
        assert hit["text"] == right.items[0]
        assert hit["token_logprobs"] == pytest.approx(right.token_logprobs, abs=1e-3)


@pytest.mark.parametrize("prompt", [PROMPT, CHAT])
def test_search_async_runs_beside_a_trainer_s_own_worker_extension(server, world, prompt):
    options = {"num_beams": 3, "do_sample": True, "renormalize": True, "seed": 1}
    body = {"trie": "default", "prompt": prompt, "exclude": ["Nice"]} | options
    status, hits = call(server, "/search_async", body)
    expected = world.expected(world.tries["default"].filter(exclude=["Nice"]), prompt, **options)
    assert status == 200 and [hit["items"] for hit in hits] == [hit.items for hit in expected]
    assert hits[0]["token_logprobs"] == pytest.approx(expected[0].token_logprobs, abs=1e-3)
    assert (
        "takes one prompt, not 2" in call(server, "/search_async", body | {"prompt": FIVE[:2]})[1]
    )


def test_a_client_that_leaves_or_a_cancelled_call_aborts_every_thought(server):
    finished = wait_until_idle(server)
    body = {"trie": "default", "prompt": "a", "think": THINK | {"n": 2, "max_tokens": 400}}
    with pytest.raises(TimeoutError):
        call(server, "/v1/trie/search", body, timeout=1)
    assert call(server, "/search_async", body | {"seconds": 1}) == (400, "TimeoutError()")
    complete(
        server, vllm_xargs={"trie_include": ["Nice"]}
    )  # Its steps bring the gauges up to date.
    assert wait_until_idle(server) == finished


def test_where_holds_for_sampling_and_for_beams(server, world):
    assert call(server, "/v1/tries")[1]["data"][1]["attributes"] == {"size": "integer"}
    xargs = {"trie_where": '{"size": {"$lte": 5}}', "trie_exclude": ["Nice"]}
    for body in {"temperature": 2.0, "seed": 0, "n": 32}, {"use_beam_search": True, "n": 6}:
        assert {c.text for c in complete(server, vllm_xargs=xargs, **body)} == {
            "Paris",
            "Lyon",
            "Lille",
        }
    cheap = world.tries["million"].filter(where=CHEAP)
    for choice in complete(
        server, n=16, vllm_xargs={"trie": "million", "trie_where": json.dumps(CHEAP)}
    ):
        assert world.tokenizer.encode(choice.text) in cheap
    for text, cause in (
        ("{", "not valid JSON"),
        ("[" * 10**5, "nested"),
        ('{"é": 1}', "unknown attr"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            complete(server, vllm_xargs={"trie_where": text})


HUGE = "x" * 2_000_000


def test_search_options_in_vllm_xargs_are_honoured_for_beams_and_refused_otherwise(server, world):
    extra = {"trie": "wide", "renormalize": True, "beam_widths": [1, 3], "boost": '{"7": 50}'}
    found = complete(server, use_beam_search=True, n=3, vllm_xargs=extra)
    options = {"renormalize": True, "beam_widths": [1, 3], "boost": {7: 50}}
    assert [choice.text for choice in found] == world.texts("wide", num_beams=3, **options)
    status, reply = call(server, "/v1/completions", {"prompt": PROMPT, "vllm_xargs": extra})
    assert status == 400 and "is an option of a beam search" in reply["error"]["message"]


def test_the_search_route_proves_its_hits_and_gives_each_token_s_logprob(server, world):
    options = {"num_beams": 2, "exact": True}
    _, reply = call(server, "/v1/trie/search", {"prompt": PROMPT, "logprobs": True, **options})
    for found, hit in zip(reply["hits"], world.expected("default", **options), strict=True):
        assert (found["items"], found["proven"]) == (hit.items, True)
        assert found["token_logprobs"] == pytest.approx(hit.token_logprobs, abs=1e-3)


def test_a_schema_and_a_list_hold_items(server, world):
    assert_patterns_hold(server, world)


def test_a_model_that_leans_to_a_non_item_cannot_write_one(server, world):
    """Zod's optional, a reference in `allOf`, and an open object with a key that is not ASCII."""
    city = {"$ref": "#/$defs/city"}
    fields = {"é": {"anyOf": [{"not": {}}, city]}, "to": {"allOf": [city, {"title": "To"}]}}
    schema = {"properties": fields, "required": list(fields), "$defs": {"city": CITY}}
    schema |= {"additionalProperties": True, "maxProperties": 2}
    body = without_spaces(world) | {"n": 4, "seed": 0, "structured_outputs": {"json": schema}}
    body["logit_bias"] |= {str(token): 5 for token in world.tokenizer.encode('z"')}
    for choice in complete(server, **body):
        answer = json.loads(choice.text)
        assert answer.keys() == fields.keys() and set(answer.values()) <= set(CITIES)


def test_a_schema_streams_in_chat_with_the_filters_of_its_request(server, world):
    body = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": TRIP}}
    }
    body |= {"vllm_xargs": {"trie_where": '{"size": 4}'}, "stream": True} | without_spaces(world)
    assert_is_trip(
        "".join(c.choices[0].delta.content or "" for c in chat(server, **body)), ["Lyon", "Nice"]
    )


def test_a_structural_tag_and_spans_hold_items_in_free_text(server, world):
    (mark,), body = (
        world.tokenizer.encode("["),
        without_spaces(world) | {"temperature": 0, "max_tokens": 26},
    )
    body["logit_bias"] |= {str(mark): 20}
    tag = {"structures": [{"begin": "[", "schema": CITY, "end": "]"}], "triggers": ["["]}
    for more, found in (
        ({"structured_outputs": {"structural_tag": json.dumps(tag)}}, r'\["(.*?)"\]'),
        ({"vllm_xargs": {"trie_start": "[", "trie_end": "]"}}, r"\[(.*?)\]"),
    ):
        for choice in complete(server, **body, **more):
            assert choice.finish_reason in ("stop", "length")
            assert set() < set(re.findall(found, choice.text)) <= set(CITIES)


def test_a_large_enum_becomes_a_trie_unless_that_would_refuse_the_request(server, world):
    names = [f'{n}" nail' for n in range(300)]
    body = {"structured_outputs": {"json": {"enum": names}}} | {"max_tokens": 30, "n": 3}
    for more, ours in ({}, 1), ({"min_tokens": 1}, 0):
        before = metric(server, "gen_plugins_trie_requests_total", trie="(choice)")
        assert {json.loads(c.text) for c in complete(server, **body, **more)} <= set(names)
        assert metric(server, "gen_plugins_trie_requests_total", trie="(choice)") == before + ours


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"structured_outputs": {"json": CITY | {"x-trie": "towns"}}}, "unknown trie"),
        ({"structured_outputs": {"json": {"type": "string", "x_trie": "default"}}}, "x-trie"),
        ({"structured_outputs": {"json": CITY | {"type": "number"}}}, "must stand beside"),
        ({"structured_outputs": {"json": CITY}, "use_beam_search": True}, "Sample instead"),
        ({"structured_outputs": {"json": CITY}, "vllm_xargs": {"trie": "wide"}}, "no x-trie"),
        ({"structured_outputs": {"json": TRIP | {"not": {"minProperties": 1}}}}, "not at #"),
        ({"structured_outputs": {"json": {"name": "trip", "schema": TRIP}}}, 'its ["schema"]'),
        ({"structured_outputs": {"json": {"enum": [HUGE]}}}, "limit is 100,000"),
        ({"structured_outputs": {"json": {"enum": [HUGE, *map(str, range(300))]}}}, "limit is"),
        ({"structured_outputs": {"choice": [HUGE]}}, "limit is 100,000"),
        ({"vllm_xargs": {"trie_min_items": 7}}, "7 distinct items cannot be made of 6"),
        ({"vllm_xargs": {"trie_max_items": 2}, "use_beam_search": True}, "Sample instead"),
        ({"vllm_xargs": {"trie_end": "]"}}, "spans need trie_start"),
    ],
)
def test_a_bad_pattern_is_refused_before_any_stream(server, body, message):
    status, reply = call(
        server,
        "/v1/completions",
        {"prompt": PROMPT, "stream": "use_beam_search" not in body} | body,
    )
    assert status == 400 and message in reply["error"]["message"]


def test_the_api_key_guards_our_routes(server):
    assert call(server, "/v1/tries", key="wrong")[0] == 401
    assert call(server, "/v1/trie/search", {"prompt": PROMPT}, key="wrong")[0] == 401
    assert call(server, "/v1/trie/score", {"prompt": PROMPT}, key="wrong")[0] == 401


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "either prompt or messages"),
        ({"prompt": PROMPT, "trie": "none"}, "unknown trie"),
        ({"prompt": PROMPT, "num_beams": 8193}, "width must be from 1 to 8,192"),
        ({"prompt": PROMPT, "include": [1.5]}, "include"),
        ({"prompt": PROMPT, "include": [True]}, "an int or a string"),
        ({"prompt": PROMPT, "where": {"size": "big"}}, "size holds numbers"),
        ({"prompt": PROMPT, "exclude": ["Oslo"], "strict": True}, "no item 'Oslo'"),
        ({"prompt": PROMPT, "boost": {"Oslo": 1}, "strict": True}, "boost: the trie has no item"),
        ({"prompt": PROMPT, "boost": [{}, {}]}, "2 boosts for 1 prompts"),
        ({"prompt": PROMPT, "max_per_prefix": [0, 1]}, "depth of max_per_prefix"),
        ({"prompt": PROMPT, "max_new_tokens": 2}, "no item of the trie fits"),
        ({"prompt": PROMPT, "prompts": [PROMPT]}, "either prompt or messages"),
        ({"prompts": [PROMPT] * 1025}, "at most 1024"),
        ({"prompts": [PROMPT, ""]}, "empty"),
        ({"prompt": PROMPT, "continue_final_message": True}, "is for messages"),
        ({"prompt": PROMPT, "exclude": [0.5] * 200_000}, "exclude, row 0"),
        ({"prompt": [0.5] * 200_000}, "prompt"),
        ({"prompts": [[0.5] * 200_000]}, "prompts"),
        ({"messages": [0.5] * 200_000}, "messages"),
        ({"prompt": PROMPT, "width": 3}, "width"),
        ({"prompt": PROMPT, "think": THINK | {"until": "ab"}}, "until must be one token"),
        ({"prompts": ["a"] * 65, "think": THINK | {"n": 256}}, "the limit is 16,384"),
        ({"prompt": PROMPT, "include": []}, "leaves no item"),
        ({"prompt": "x" * 507, "exact": True}, "leaves room for 5 within max_model_len"),
        ({"prompt": "x" * 600}, "512"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [10**6]}, "vocabulary"),
        ({"messages": [{"content": 5}]}, "messages"),
    ],
)
def test_a_bad_search_gets_a_400(server, body, message):
    status, reply = call(server, "/v1/trie/search", body | {"seed": 0})
    assert status == 400 and len(json.dumps(reply)) < 600
    assert message in reply["error"]["message"]


@pytest.mark.parametrize("mode", [{}, {"stream": True}, BEAMS])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"vllm_xargs": {"trie": "shoes"}}, "Known tries: aliases, default, long, million, wide"),
        ({"vllm_xargs": {"trie": "/data/a.trie"}}, "never a path"),
        ({"vllm_xargs": {"trie": 3}}, "must be the name"),
        ({"vllm_xargs": {"trie_exclude": "Lyon"}}, "must be a list"),
        ({"vllm_xargs": {"trie_include": [0.5]}}, "an int or a string"),
        ({"vllm_xargs": {"trie_include": [True]}}, "an int or a string, not True"),
        ({"vllm_xargs": {"trie-include": ["Lyon"]}}, "did you mean trie_include?"),
        ({"trie_include": ["Lyon"]}, 'send "vllm_xargs": {"trie_include"'),
        ({"exclude": ["Lyon"]}, 'send "vllm_xargs": {"trie_exclude"'),
        ({"extra_body": {"vllm_xargs": {"trie": "long"}}}, "extra_body is no field"),
        ({"guided_choice": ["a"], "structured_outputs": {"regex": "a"}}, "cannot be combined"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "guided_choice and guided_regex"),
        ({"guided_choice": "a"}, "must be a list"),
        ({"vllm_xargs": {"trie_exlude": ["Lyon"]}}, "unknown argument"),
        ({"vllm_xargs": {"trie_exclude": CITIES}}, "leaves no item"),
        ({"vllm_xargs": {"trie": "none", "trie_exclude": [1]}}, "need a trie"),
        ({"vllm_xargs": {"trie_exclude": [0] * 1_000_001}}, "limit is 1,000,000"),
        ({"vllm_xargs": {"gen_plugins": ["beam"]}}, "internal"),
        (
            {"vllm_xargs": {"trie": "wide"}, "structured_outputs": {"regex": "a"}},
            "cannot be combined",
        ),
        ({"structured_outputs": {"choice": []}}, "cannot be empty"),
        ({"structured_outputs": {"choice": ["a", ""]}}, "empty string"),
        ({"structured_outputs": {"choice": ["a"] * 500_001}}, "limit is 500,000"),
        ({"min_tokens": 2}, "min_tokens contradicts"),
        ({"ignore_eos": True}, "ignore_eos contradicts"),
        ({"allowed_token_ids": [5]}, "allowed_token_ids contradicts"),
        ({"stop": ["a"]}, "stop contradicts"),
        ({"bad_words": ["a"]}, "bad_words contradicts"),
        (
            {"repetition_detection": {"max_pattern_size": 1, "min_count": 4}},
            "repetition_detection contradicts",
        ),
        ({"stop_token_ids": [ord("P") - 33]}, "stop_token_ids contradicts"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(server, mode, body, message):
    status, reply = call(server, "/v1/completions", {"prompt": PROMPT} | mode | body)
    assert status == 400
    assert message in reply["error"]["message"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"response_format": {"type": "json_object"}, **BEAMS}, "not to JSON"),
        ({"use_beam_search": True, "n": 8193}, "from 1 to 8,192"),
        ({"max_tokens": 2, **BEAMS}, "no item of the trie fits"),
        ({"prompt": "x" * 495, **BEAMS}, "leaves room for 17 within max_model_len"),
        ({"logprobs": 21}, "greater than max allowed: 20"),
    ],
)
def test_what_cannot_be_exact_is_refused(server, body, message):
    with pytest.raises(openai.BadRequestError, match=message):
        complete(server, **body)


# A body for each route that writes an answer.
ASKED = {"max_tokens": 30, "temperature": 0}
GENERATING = {
    "/v1/completions": {"prompt": PROMPT, **ASKED},
    "/v1/chat/completions": {"messages": CHAT, **ASKED},
    "/v1/chat/completions/batch": {"messages": [CHAT], **ASKED},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 30, "temperature": 0},
    "/v1/messages": {"messages": CHAT, **ASKED},
    "/cohere/v2/chat": {"messages": CHAT, **ASKED},
    "/invocations": {"prompt": PROMPT, **ASKED},
    "/inference/v1/generate": {"token_ids": [5], "sampling_params": ASKED},
}
# These write no answer: they score given labels, convert, or manage the server.
NOT_GENERATING = r"""(?x) .*/(de)?render | /(de)?tokenize | /v1/messages/count_tokens
    | /generative_scoring | /v1/decisions | /v1/systemone | /v1/responses/.*/cancel | /ping
    | /(is_scaling|scale)_elastic_ep | .*/abort_requests | /v1/trie/(search|score)"""


def test_every_route_of_the_app_is_known_to_generate_or_not(server):
    """One that a later vLLM adds fails here, until the next test shows that it keeps to a trie."""
    posts = {path for path, methods in call(server, "/routes")[1] if "POST" in methods}
    generating = {path for path in posts if not re.fullmatch(NOT_GENERATING, path)}
    assert GENERATING.keys() - {"/cohere/v2/chat"} <= generating <= GENERATING.keys()


@pytest.mark.parametrize("path", GENERATING)
def test_every_generating_route_enforces_or_refuses_each_constraint(server, world, path):
    if path not in dict(call(server, "/routes")[1]):
        pytest.skip("vLLM serves it only where Cohere's SDK is installed")
    body = GENERATING[path] | {"model": server.model}

    def answer(ours=None, **fields):
        if ours and "sampling_params" in body:
            fields["sampling_params"] = ASKED | {"extra_args": ours}
        elif ours:
            fields["vllm_xargs"] = ours
        status, reply = call(server, path, body | fields)
        if status != 200:
            return status
        if "sampling_params" in body:
            return world.tokenizer.decode(reply["choices"][0]["token_ids"][:-1])
        return re.search(r'"(?:text|content)": "(.*?)"', json.dumps(reply))[1]

    assert answer() in CITIES
    assert answer({"trie": "aliases", "trie_include": ["rake"]}) == "R"
    assert answer({"trie": "shoes"}) == 400
    assert answer({"gen_plugins": "beam"}) in (400, *CITIES)  # Our marker never gets through.
    assert answer(trie="long") == answer(trie_exclude=["Lyon"]) == 400
    assert answer(extra_body={"vllm_xargs": {"trie": "long"}}) == 400
    refuses = "sampling_params" in body
    for field in {"guided_choice": ["y"]}, {"structured_outputs": {"choice": ["y"]}}:
        assert answer(**field) == (400 if refuses else "y")


def test_tools_that_cannot_be_called_leave_the_default_on(server):
    assert chat(server, tools=TOOLS, tool_choice="none").choices[0].message.content in CITIES
    free = chat(server, tools=TOOLS, max_tokens=2, temperature=0)
    assert free.choices[0].message.content.startswith("<c")
    body = {"input": "Hi", "stream": True, "vllm_xargs": {"trie": "shoes"}}
    assert call(server, "/v1/responses", body)[0] == 400
    assert call(server, "/v1/completions/render", {"prompt": "a", "trie": "long"})[0] == 400
    body = {"model": server.model, "messages": CHAT, "max_tokens": 9}
    assert call(server, "/v1/messages/render", body)[0] == 200
    assert call(server, "/v1/messages/render", body | {"trie": "long"})[0] == 400


def test_each_choice_carries_the_ids_of_its_items(server, world):
    def ids(text):
        return [[ALIASES[text]]]

    only = {"trie": "aliases", "trie_include": sorted(set(ALIASES.values()))}
    sampled = {"vllm_xargs": only, "n": 3, "temperature": 2.0, "seed": 0}
    for body in sampled, sampled | {"use_beam_search": True, "n": 6}:
        choices = complete(server, ["a", "b"], **body)
        assert len(choices) == 2 * min(body["n"], 4)
        assert [c.trie_items for c in choices] == [ids(c.text) for c in choices]
        assert all(c.trie_items == ids(c.message.content) for c in chat(server, **body).choices)
    create = server.client.completions.create
    for stream, text_of in (
        (
            create(model=server.model, prompt=["a", "b"], stream=True, extra_body=sampled),
            lambda c: c.text,
        ),
        (chat(server, stream=True, **sampled), lambda c: c.delta.content or ""),
    ):
        texts = defaultdict(str)
        for (choice,) in (chunk.choices for chunk in stream):
            texts[choice.index] += text_of(choice)
            expected = ids(texts[choice.index]) if choice.finish_reason else None
            assert getattr(choice, "trie_items", None) == expected
    (listed,) = complete(server, vllm_xargs={"trie_min_items": 3, "trie_include": CITIES[:3]})
    assert listed.finish_reason == "stop" and listed.trie_items == [
        [city] for city in listed.text.split(", ")
    ]
    assert complete(server, vllm_xargs={"trie": "long"}, max_tokens=3)[0].trie_items == []
    assert not hasattr(complete(server, structured_outputs={"choice": FIVE})[0], "trie_items")


def test_a_length_penalty_counts_only_where_the_request_sets_it(server, world):
    expected = [world.texts("default", num_beams=6, length_penalty=own) for own in (0.0, 1.0)]
    found = [
        complete(server, use_beam_search=True, n=6, **own) for own in ({}, {"length_penalty": 1.0})
    ]
    assert [[c.text for c in own] for own in found] == expected and expected[0] != expected[1]


@pytest.mark.parametrize(("path", "field"), [("completions", "prompt"), ("responses", "input")])
def test_100000_choices_are_built_aside(server, world, path, field):
    """The build is held open, so whatever is answered meanwhile was not waiting behind it."""
    many = [HELD, *(f"{field} {n} of the shop" for n in range(100_000))]
    body = {field: PROMPT, "structured_outputs": {"choice": many}}
    with ThreadPoolExecutor(1) as pool, held_build(world.folder) as wait_until_held:
        answer = pool.submit(call, server, f"/v1/{path}", body)
        wait_until_held()
        small = {"prompt": PROMPT, "structured_outputs": {"choice": [field]}}
        assert call(server, "/v1/completions", small, timeout=60)[1]["choices"][0]["text"] == field
        assert not answer.done()
    assert re.search(r'"text": "(.*?)"', json.dumps(answer.result()))[1] in many


def test_a_worker_works_a_new_where_out_beside_its_steps(server, world):
    stepped = metric(server, "gen_plugins_trie_stepped_searches_total")
    with ThreadPoolExecutor(1) as pool, held_build(world.folder) as wait_until_held:
        answer = pool.submit(assert_rules_are_kept, server, world, {"where": HELD_WHERE})
        wait_until_held()
        assert call(server, "/v1/trie/search", {"prompt": PROMPT}, timeout=60)[0] == 200
        assert not answer.done()
    answer.result()
    assert metric(server, "gen_plugins_trie_stepped_searches_total") == stepped


def test_a_large_list_is_held_once_whatever_n(server):
    engines = psutil.Process(server.pid).children(recursive=True)
    many = [f"{n * 7919 % 100_003} is the number of an item in the shop" for n in range(100_000)]
    body = {"prompt": PROMPT, "n": 256, "max_tokens": 1, "structured_outputs": {"choice": many}}
    assert (
        call(server, "/v1/completions", body | {"structured_outputs": {"choice": ["1"]}})[0] == 200
    )
    levels = [sum(each.memory_info().rss for each in engines)]
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(call, server, "/v1/completions", body)
        while not answer.done():
            levels.append(sum(each.memory_info().rss for each in engines))
            time.sleep(0.05)
    assert len(answer.result()[1]["choices"]) == 256
    assert levels[0] > 100e6 and max(levels) - levels[0] < 100e6


@pytest.mark.parametrize("mode", [{}, BEAMS])
def test_the_old_guided_fields_are_enforced(server, mode):
    assert {c.text for c in complete(server, guided_choice=FIVE, **mode)} <= set(FIVE)
    assert chat(server, guided_choice=FIVE, **mode).choices[0].message.content in FIVE
    if not mode:
        assert complete(server, guided_regex="7{3}")[0].text == "777"
        assert complete(server, guided_json={"enum": [42]})[0].text.strip() == "42"
        assert complete(server, guided_grammar='root ::= "hi"')[0].text == "hi"
        _, batch = call(
            server, "/v1/chat/completions/batch", {"messages": [CHAT], "guided_regex": "7"}
        )
        assert batch["choices"][0]["message"]["content"] == "7"


@pytest.mark.parametrize("mode", [{}, BEAMS])
def test_a_stop_that_can_cut_no_allowed_item_is_accepted(server, mode):
    harmless = {"stop": ["\n", "sL"], "stop_token_ids": [ord("z") - 33]}
    assert {c.text for c in complete(server, **harmless, **mode)} <= set(CITIES)
    only = {"trie_include": ["Lyon", "Nice"]}
    found = complete(server, stop="ari", stop_token_ids=[ord("P") - 33], vllm_xargs=only, **mode)
    assert {c.text for c in found} <= {"Lyon", "Nice"}


def test_the_search_route_takes_a_batch_and_reports_usage(server, world):
    prompts, options = [PROMPT, "Other"], {"num_beams": 2, "do_sample": True, "score_eos": False}
    given = [prompts[0], world.tokenizer.encode(prompts[1])]
    _, reply = call(server, "/v1/trie/search", {"prompts": given, "seed": [0, 1], **options})
    texts = [[hit["text"] for hit in result["hits"]] for result in reply["results"]]
    assert texts == [world.texts("default", p, seed=n, **options) for n, p in enumerate(prompts)]
    read, written = len("".join(prompts)), len("".join(map("".join, texts)))
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    assert reply["usage"] == usage


@pytest.mark.parametrize("continues", [False, True])
def test_the_search_route_renders_a_chat_as_chat_does(server, world, continues):
    messages = [*CHAT, {"role": "assistant", "content": "To"}]
    how = {"add_generation_prompt": False, "continue_final_message": continues}
    _, reply = call(server, "/v1/trie/search", {"messages": messages, "num_beams": 1, **how})
    (hit,) = world.expected(
        "default", "user: Where to?\nassistant: To" + "\n" * (not continues), num_beams=1
    )
    assert reply["hits"][0]["logprob"] == pytest.approx(hit.logprob, abs=1e-3)


def test_64_mixed_requests_are_all_valid_and_leave_memory_level(server, world):
    def texts(**body):
        return [choice.text for choice in complete(server, **body)]

    def disconnect(_):
        with suppress(TimeoutError):
            call(server, "/v1/completions", {"prompt": PROMPT, **BEAMS}, timeout=0.3)
        return True

    wide, free = {"vllm_xargs": {"trie": "wide"}}, {"vllm_xargs": {"trie": "none"}, "max_tokens": 2}
    best, (alone,) = (
        world.texts("wide", num_beams=4),
        complete(server, temperature=0, logprobs=3, **free),
    )
    short = {"vllm_xargs": {"trie_include": CITIES[:5]}}
    kinds = [
        lambda n: set(texts(n=2, seed=n, **short)) <= set(CITIES[:5]),
        lambda n: world.tokenizer.encode(texts(seed=n, **wide)[0]) in world.tries["wide"],
        lambda n: texts(structured_outputs={"choice": [f"a{n}", f"b{n}"]})[0] in (f"a{n}", f"b{n}"),
        lambda n: json.loads(texts(structured_outputs={"json": {"enum": [n]}})[0]) == n,
        lambda _: (
            complete(server, temperature=0, logprobs=3, **free)[0].logprobs.top_logprobs[0]
            == pytest.approx(alone.logprobs.top_logprobs[0], abs=1e-3)
        ),
        lambda _: texts(**wide, **BEAMS) == best,
        lambda _: set(texts(structured_outputs={"choice": FIVE[:2]}, **BEAMS)) == set(FIVE[:2]),
        disconnect,
    ]
    family = [root := psutil.Process(server.pid), *root.children(recursive=True)]
    levels = []
    for _ in range(2):
        with ThreadPoolExecutor(64) as pool:
            assert list(pool.map(lambda n: kinds[n % 8](n), range(64))) == [True] * 64
        wait_until_idle(server)
        levels.append(sum(process.memory_info().rss for process in family))
    assert levels[1] - levels[0] < 40e6


def test_counts_appear_with_vllm_s_metrics(server):
    def counts():
        requests = metric(server, "gen_plugins_trie_requests_total", trie="long", route="host")
        return requests, metric(server, "gen_plugins_trie_errors_total", kind="refused")

    before = counts()
    complete(server, max_tokens=1, vllm_xargs={"trie": "long"})
    call(server, "/v1/completions", {"prompt": PROMPT, "stop": "a"})
    assert counts() == (before[0] + 1, before[1] + 1)


def test_bench_loads_the_search_route_and_counts_its_errors(server):
    from gen_plugins.entrypoints.cli import app
    from typer.testing import CliRunner

    def bench(*flags):
        lines = [{"prompt": PROMPT, "user": 1}, {"messages": CHAT}, {"prompt": "a", "include": [9]}]
        arguments = ["bench", f"{server.url}/v1", "--input", "-", "--trie", "long", *flags]
        return CliRunner().invoke(app, arguments, input="\n".join(map(json.dumps, lines)))

    def searches():
        return metric(server, "gen_plugins_trie_requests_total", trie="long", route="beam")

    before = searches()
    result = bench("--api-key", "none", "--requests", "7", "--concurrency", "3", "--json")
    figures = json.loads(result.stdout)
    assert (figures["requests"], figures["failed"], searches() - before) == (7, 2, 5)
    assert "no item" in figures["errors"]["HTTP 400"]["first"] and result.exit_code == 1
    assert 0 < figures["latency_seconds"]["p50"] <= figures["seconds"]
    result = bench("--api-key", "none", "--requests", "1", "-n", "2", "--body", '{"exact": true}')
    assert "latency, p99" in result.stdout and result.exit_code == 0
    assert "--api-key" in str(bench("--api-key", "wrong").exception)


def test_histograms_count_each_search_s_time_nodes_and_passes(server):
    def totals():
        names = "nodes_sum", "passes_sum", "seconds_count", "line_seconds_count", "seconds_sum"
        return np.array([metric(server, f"gen_plugins_trie_search_{name}") for name in names])

    before, start = totals(), time.monotonic()
    body = {"prompts": ["a", "b"], "trie": "million", "num_beams": 40, "max_new_tokens": 4}
    call(server, "/v1/trie/search", body)
    *counts, seconds = totals() - before
    assert counts == [2 * 3 * 40, 2 * 3, 2, 2] and 0 < seconds < 2 * (time.monotonic() - start)


def test_a_small_search_passes_a_batch_that_the_gauges_show_and_that_ends_with_its_client(server):
    def gauges():
        return [metric(server, f"gen_plugins_trie_searches_{n}") for n in ("waiting", "running")]

    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not condition(*gauges()):
            assert time.monotonic() < deadline
            time.sleep(0.05)

    # Each counts for more than half of search_tokens, so they run one at a time.
    body = {"prompts": ["a"] * 600, "trie": "million", "num_beams": 1, "max_new_tokens": 4}
    body |= {"exact": True, "max_nodes": 33_000, "boost": {"0": 1000}}
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as client:
        client.request(
            "POST", "/v1/trie/search", json.dumps(body), {"Authorization": "Bearer none"}
        )
        wait_for(lambda waiting, running: waiting > 512 and running == 1)
        for path, more in ("trie/search", {}), ("trie/score", {}), ("completions", BEAMS):
            assert call(server, f"/v1/{path}", {"prompt": PROMPT} | more)[0] == 200
        assert gauges()[0] > 300
    wait_for(lambda *both: not any(both))
    assert call(server, "/v1/trie/search", {"prompt": PROMPT})[0] == 200
