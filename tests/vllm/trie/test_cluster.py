"""Two API servers and an engine process, on the device route, with a reasoning parser."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest

from gen_plugins import Trie, hf
from gen_plugins.errors import InputError
from gen_plugins.vllm.frontend.tools import check_enforced
from tests.rig import serve
from tests.vllm.trie.conftest import PLUGINS
from tests.vllm.trie.patterns import TRIP, assert_is_trip, without_spaces
from tests.vllm.trie.world import CITIES, PROMPT, call, complete, metric

pytestmark = pytest.mark.engine


def version(world, number):
    """Items `<cN><cM><cN>`, so that an answer shows which version each end came from."""
    first = world.tokenizer.convert_tokens_to_ids("<c0>")
    rows = np.full((200_000, 3), first + number)
    rows[:, 1] = first + np.arange(len(rows)) % 50
    return Trie.from_sequences(rows)


@pytest.fixture(scope="module")
def live(world):
    version(world, 0).save(world.folder / "live.trie")
    return world.folder / "live.trie"


@pytest.fixture(scope="module")
def server(world, live, tmp_path_factory):
    with serve(
        world.model,
        *world.flags(live=live),
        env={
            "VLLM_PLUGINS": PLUGINS,
            "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
            "TMPDIR": str(tmp_path_factory.mktemp("t")),
        },
        api_server_count=2,
        logits_processors="scripted:Scripted",
        enable_auto_tool_choice=True,
        tool_call_parser="hermes",
        reasoning_parser="qwen3",
        structured_outputs_config={"backend": "trie"},
        additional_config={"gen_plugins": {"route": "device", "reload_interval": 0.1}},
    ) as started:
        yield started


def family(server):
    root = psutil.Process(server.pid)
    return [root, *root.children(recursive=True)]


def mapped_tries(server):
    return [{m.path for m in p.memory_maps() if ".trie" in m.path} for p in family(server)]


@pytest.mark.parametrize(
    "xargs",
    [
        {},
        {"trie": "million"},
        {"trie_exclude": CITIES[:2]},
        {"trie": "million", "trie_where": '{"price": {"$lt": 0.1}}', "trie_exclude": [1, 2, 3]},
    ],
)
def test_the_device_route_gives_the_tokens_of_the_host_route(server, xargs):
    def routes():
        return [
            metric(server, "gen_plugins_trie_requests_total", route=r) for r in ("device", "host")
        ]

    body, before = {"n": 4, "seed": 1, "temperature": 2.0, "vllm_xargs": xargs}, routes()
    on_device, on_host = complete(server, **body), complete(server, logprobs=0, **body)
    assert [c.text for c in on_device] == [c.text for c in on_host]
    assert {c.finish_reason for c in on_device} == {"stop"}
    takes_device = "trie_where" not in xargs  # A worker would work that out inside its step.
    assert routes() == [before[0] + takes_device, before[1] + 2 - takes_device]


def test_all_processes_map_one_copy(server, world):
    assert [c.text for c in complete(server, n=4, use_beam_search=True)] == world.texts(
        "default", num_beams=4
    )
    complete(server, vllm_xargs={"trie": "million"})
    holders = [paths for paths in mapped_tries(server) if paths]
    assert len(holders) >= 3
    assert len(set.union(*holders)) == len(world.tries) + 1
    assert not set.union(*holders) & set(world.paths.values())


def test_the_trie_binds_the_answer_and_not_the_thinking(server):
    def chat(thinking, **body):
        body["chat_template_kwargs"] = {"enable_thinking": thinking}
        messages = [{"role": "user", "content": "Where to?"}]
        reply = server.client.chat.completions.create(
            model=server.model, messages=messages, extra_body=body
        )
        return reply.choices[0].message

    message = chat(True, thinking_token_budget=3, temperature=0, max_tokens=40)
    assert message.reasoning.startswith("<c")
    assert message.content in CITIES
    assert chat(False).content in CITIES
    assert chat(False, use_beam_search=True, n=2).content in CITIES
    with pytest.raises(openai.BadRequestError, match="could end the reasoning block"):
        chat(True, stop="\n")
    with pytest.raises(openai.BadRequestError, match="open reasoning block"):
        complete(server, "<think>", use_beam_search=True, n=2)


@pytest.mark.parametrize(
    ("limit", "length"), [({"thinking_token_budget": 2}, 2), ({"max_tokens": 25}, 1)]
)
def test_chat_beams_think_once_and_then_search(server, world, limit, length):
    body = {"messages": [{"role": "user", "content": "Hi"}], "use_beam_search": True, "n": 3}
    body |= {"chat_template_kwargs": {"enable_thinking": True}, "logprobs": True, "top_logprobs": 1}
    body |= {"seed": 0, "return_token_ids": True}
    status, reply = call(server, "/v1/chat/completions", body | limit)
    assert status == 200, reply
    (thought,) = {choice["message"]["reasoning"] for choice in reply["choices"]}
    ids = reply["choices"][0]["token_ids"][: length + 1]
    assert world.tokenizer.decode(ids) == f"{thought}</think>"
    answers = [choice["message"]["content"] for choice in reply["choices"]]
    prompts, trie = [reply["prompt_token_ids"] + ids], world.tries["default"]
    assert answers == [hit.items[0] for hit in hf.search(world.twin, trie, prompts, num_beams=3)[0]]
    entries = reply["choices"][0]["logprobs"]["content"]
    assert "".join(entry["token"] for entry in entries) == f"{thought}</think>{answers[0]}"
    assert [entry["logprob"] < 0 for entry in entries[: length + 1]] == [True] * length + [False]
    _, reply = call(server, "/v1/chat/completions", body | {"thinking_token_budget": 0})
    assert reply["choices"][0]["message"]["content"] in CITIES
    status, reply = call(server, "/v1/chat/completions", body | {"max_tokens": 10})
    assert status == 400 and "Raise it, or turn thinking off" in reply["error"]["message"]


def test_a_response_thinks_first_and_then_gives_the_item_as_its_message(server, world):
    xargs = {"trie": "default", "script": world.tokenizer.encode("Hm</think>")}
    body = {"input": "Hi", "temperature": 0, "max_output_tokens": 40}
    body |= {"chat_template_kwargs": {"enable_thinking": True}, "vllm_xargs": xargs}
    _, reply = call(server, "/v1/responses", body | {"text": {"format": {"type": "text"}}})
    thought, message = reply["output"]
    assert (thought["type"], message["type"]) == ("reasoning", "message")
    assert message["content"][0]["text"] in CITIES


def test_a_thought_that_ends_in_an_item_is_no_answer(server, world):
    def says(text):
        script = {"script": world.tokenizer.encode(text + "<eos>")}
        return complete(server, "<think>", max_tokens=30, vllm_xargs=script)[0].text

    assert says("Nice</think>Lyon").endswith("Lyon")
    with pytest.raises(openai.InternalServerError):
        says("I am Lyon")


@pytest.mark.parametrize("mode", [{}, {"stream": True}, {"use_beam_search": True, "n": 2}])
def test_a_required_tool_call_and_a_trie_are_refused_together(server, mode):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    body = {"messages": [{"role": "user", "content": "Hi"}], "vllm_xargs": {"trie": "long"}}
    status, reply = call(
        server, "/v1/chat/completions", body | mode | {"tools": tools, "tool_choice": "required"}
    )
    assert status == 400
    assert "cannot be combined with a tool call" in reply["error"]["message"]


def test_a_tool_that_vllm_s_parser_leaves_free_is_refused():
    with pytest.raises(InputError, match="would not constrain its call"):
        check_enforced([TRIP], None)


def test_a_tool_holds_items_after_the_thinking(server, world):
    body = {"messages": [{"role": "user", "content": "Hi"}]} | without_spaces(world)
    body["vllm_xargs"] = {"trie_include": ["Lyon", "Nice"]}
    body["tools"] = [{"type": "function", "function": {"name": "go", "parameters": TRIP}}]
    named = {"type": "function", "function": {"name": "go"}}
    not_strict = named | {"function": {"name": "go", "parameters": TRIP, "strict": False}}
    thinking = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 3}
    body["logit_bias"] |= {str(token): 20 for token in world.tokenizer.encode("]")}  # Few calls.
    body["logit_bias"] |= {str(world.tokenizer.eos_token_id): 5}
    for more in (
        {"tool_choice": "required"},
        {"tool_choice": named},
        {"tool_choice": named} | thinking,
        {"tool_choice": "required", "tools": [not_strict]},  # As pydantic-ai sends it.
    ):
        status, reply = call(
            server,
            "/v1/chat/completions",
            body | more | {"temperature": 0, "parallel_tool_calls": False},
        )
        assert status == 200, reply
        assert_is_trip(
            reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"],
            ["Lyon", "Nice"],
        )
    assert (
        call(
            server,
            "/v1/chat/completions",
            body | {"tool_choice": "none", "vllm_xargs": {}, "max_tokens": 2},
        )[0]
        == 200
    )


def test_twenty_swaps_under_steady_requests(server, world, live):
    first, stop = world.tokenizer.convert_tokens_to_ids("<c0>"), threading.Event()

    def keep_asking(body):
        versions = set()
        while not stop.is_set():
            found = complete(server, vllm_xargs={"trie": "live"}, return_token_ids=True, **body)
            (number,) = {choice.token_ids[at] - first for choice in found for at in (0, 2)}
            versions.add(number)
        return versions

    def wait_for(count, result):
        deadline = time.monotonic() + 30
        while metric(server, "gen_plugins_trie_reloads_total", result=result) < 2 * count:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def private_memory():
        return sum(p.memory_info().rss - p.memory_info().shared for p in family(server))

    bodies = [{"n": 2}, {"logprobs": 0}, {"n": 3, "use_beam_search": True}]
    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(keep_asking, body) for body in bodies]
        try:
            for number in range(1, 21):
                version(world, number).save(draft := world.folder / "next.trie")
                if number == 7:
                    live.write_bytes(draft.read_bytes()[:-1] + b"!")
                    wait_for(1, "failed")
                    assert complete(server, vllm_xargs={"trie": "live"})[0].text.startswith("<c6>")
                    level = private_memory()
                if number % 2:
                    live.write_bytes(draft.read_bytes())  # In place, as `cp` does.
                else:
                    os.replace(draft, live)
                wait_for(number, "ok")
                time.sleep(0.3)
        finally:
            stop.set()
    assert all(len(client.result()) > 2 for client in clients)
    assert "keeps its old version" in server.log and "fails its checksum" in server.log
    _, reply = call(server, "/v1/trie/search", {"prompt": PROMPT, "trie": "live", "num_beams": 1})
    assert reply["hits"][0]["text"].startswith("<c20>")
    time.sleep(6)  # The engine lets go of a version that has been idle this long.
    for body in bodies:
        complete(server, vllm_xargs={"trie": "live"}, **body)
    assert len(set.union(*mapped_tries(server))) == len(world.tries) + 1
    assert private_memory() - level < 30e6


def test_the_old_trie_serves_on_after_a_cleaner_and_a_damaged_file(server, world, live):
    def reloads(result):
        return metric(server, "gen_plugins_trie_reloads_total", result=result)

    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    before = reloads("ok")
    version(world, 30).save(live)  # A version that the engine has not seen.
    wait_until(lambda: reloads("ok") == before + 2)
    live.write_bytes(b"damaged")
    for path in set.union(*mapped_tries(server)):
        Path(path).unlink(missing_ok=True)
    for body in {}, {"logprobs": 0}, {"use_beam_search": True}:
        assert complete(server, vllm_xargs={"trie": "live"}, **body)[0].text.startswith("<c30>")
    wait_until(lambda: metric(server, "gen_plugins_trie_pending_seconds", trie="live") > 0.5)


def test_a_schema_follows_a_swap(server, world, live):
    body = {"structured_outputs": {"json": {"type": "string", "x-trie": "live"}}}
    before = complete(server, **body)[0].text
    version(world, 40).save(live)
    deadline = time.monotonic() + 30
    while not (text := complete(server, **body)[0].text).startswith('"<c40>'):
        assert text.startswith(before[:5]) and time.monotonic() < deadline
    assert text.endswith('<c40>"')
