"""The text plugins in a real `vllm serve`, beside one that has them turned off."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.rig import serve, tiny_llama
from tests.text import families

pytestmark = pytest.mark.engine

SCRIPTED = ["--logits-processors", "scripted:Scripted"]
PARSERS = [
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
    "--reasoning-parser=deepseek_r1",
]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
QUESTION = [{"role": "user", "content": "Hi"}]
FRAGILE = """
from transformers import ByT5Tokenizer

class Fragile(ByT5Tokenizer):
    def convert_tokens_to_string(self, tokens):
        if "!" in tokens:
            raise RuntimeError("too loud")
        return super().convert_tokens_to_string(tokens)
"""


def fragile_model(folder):
    """A model whose tokenizer has no table, and raises on "!"."""
    tiny_llama(folder, families.byt5())
    (folder / "fragile.py").write_text(FRAGILE)
    config = json.loads((path := Path(folder, "tokenizer_config.json")).read_text())
    config |= {
        "tokenizer_class": "Fragile",
        "auto_map": {"AutoTokenizer": ["fragile.Fragile", None]},
    }
    path.write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(families.SMOL)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    model = tiny_llama(tmp_path_factory.mktemp("model"), tokenizer)
    fragile = fragile_model(tmp_path_factory.mktemp("fragile"))
    alone = {"VLLM_PLUGINS": "cpu_shim,gen_plugins_detokenizer"}
    servers = [
        serve(model, *SCRIPTED, *PARSERS),
        serve(model, *SCRIPTED, *PARSERS, env={"GEN_PLUGINS_DISABLE": "detokenizer,token_text"}),
        serve(fragile, *SCRIPTED, "--trust-remote-code", env=alone),
    ]
    with ExitStack() as stack:
        with ThreadPoolExecutor(len(servers)) as pool:
            on, off, fragile = pool.map(stack.enter_context, servers)

        def saying(text, **extra):
            ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
            return {"model": model, "extra_body": {"vllm_xargs": {"script": ids}, **extra}}

        yield SimpleNamespace(on=on, off=off, fragile=fragile, saying=saying, tokenizer=tokenizer)


def test_each_plugin_logs_one_line(rig):
    def lines(server):
        return sorted(re.findall(r"gen_plugins_\w+ is on.*", server.log))

    assert lines(rig.on) == ["gen_plugins_detokenizer is on", "gen_plugins_token_text is on"]
    assert lines(rig.off) == []
    (line,) = lines(rig.fragile)
    assert line.startswith("gen_plugins_detokenizer is on, with no table")


@pytest.mark.parametrize(
    ("options", "extra", "text"),
    [
        ({}, {}, " 你好 😊 end. More"),
        ({"stop": ["nd. M", "x"]}, {}, " 你好 😊 e"),
        ({"stop": " "}, {"min_tokens": 6, "include_stop_str_in_output": True}, " 你好 "),
        ({"echo": True}, {"skip_special_tokens": False}, "Say 龘 你好 😊 end. More"),
    ],
)
def test_streamed_completions_are_the_same_on_and_off(rig, options, extra, text):
    def streamed(server):
        request = rig.saying(" 你好 😊 end. More", **extra)
        chunks = server.client.completions.create(
            prompt="Say 龘", max_tokens=30, stream=True, **options, **request
        )
        choices = [chunk.choices[0] for chunk in chunks]
        return "".join(choice.text for choice in choices), choices[-1].finish_reason

    ours = streamed(rig.on)
    assert ours == streamed(rig.off)
    assert ours == (text, "stop")


def test_reasoning_and_tool_calls_are_the_same_on_and_off(rig):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "東京 😊"}}\n</tool_call>'

    def streamed(server):
        request = rig.saying(f"<think>嗯 🤔</think>Sure. {call}")
        chunks = server.client.chat.completions.create(
            messages=QUESTION, tools=TOOLS, max_tokens=80, stream=True, **request
        )
        choices = [chunk.choices[0] for chunk in chunks]
        deltas = [choice.delta for choice in choices]
        functions = [each.function for delta in deltas for each in delta.tool_calls or ()]
        return (
            "".join(getattr(delta, "reasoning", None) or "" for delta in deltas),
            "".join(delta.content or "" for delta in deltas).strip(),
            "".join(function.name or "" for function in functions),
            json.loads("".join(function.arguments or "" for function in functions)),
            choices[-1].finish_reason,
        )

    expected = ("嗯 🤔", "Sure.", "weather", {"city": "東京 😊"}, "tool_calls")
    assert streamed(rig.on) == streamed(rig.off) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_chat_logprobs_have_each_tokens_own_bytes(rig, stream):
    text = "</think>龘😊"
    response = rig.on.client.chat.completions.create(
        messages=QUESTION, logprobs=True, top_logprobs=5, stream=stream, **rig.saying(text)
    )
    choices = [part.choices[0] for part in (response if stream else [response])]
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode().endswith("龘😊<|im_end|>")
    assert all(entry.top_logprobs[0].bytes == entry.bytes for entry in entries)
    assert r"bytes:\xe9" in [entry.token for entry in entries]


def test_responses_logprobs_have_each_tokens_own_bytes(rig):
    response = rig.on.client.responses.create(
        input="Hi",
        include=["message.output_text.logprobs"],
        top_logprobs=2,
        **rig.saying("</think>龘"),
    )
    entries = response.output[-1].content[0].logprobs
    assert "龘" in b"".join(bytes(entry.bytes) for entry in entries).decode()


def test_echoed_logprobs_keep_their_offsets(rig):
    def logprobs(server):
        response = server.client.completions.create(
            prompt="Say 龘 now", echo=True, logprobs=2, **rig.saying(" 😊 ok")
        )
        return response.choices[0].logprobs

    ours, theirs = logprobs(rig.on), logprobs(rig.off)
    assert ours.text_offset == theirs.text_offset
    assert [re.sub("^bytes:.*", "", token) for token in ours.tokens] == theirs.tokens != ours.tokens
    assert ours.token_logprobs[1:] == pytest.approx(theirs.token_logprobs[1:], abs=1e-3)


def test_streamed_offsets_equal_the_whole_answer_s(rig):
    def ask(**more):
        create = rig.on.client.completions.create
        return create(prompt="Say", logprobs=0, **rig.saying("a龘bc"), **more)

    whole = ask().choices[0].logprobs
    parts = [chunk.choices[0].logprobs for chunk in ask(stream=True)]
    assert [token for part in parts for token in part.tokens] == whole.tokens
    assert whole.tokens[1].startswith("bytes:")
    assert [offset for part in parts for offset in part.text_offset] == whole.text_offset


def test_a_decoding_error_ends_one_request_and_the_server_goes_on(rig):
    import openai

    def say(text, **options):
        script = {
            "vllm_xargs": {"script": [byte + 3 for byte in text.encode()]},
            "ignore_eos": True,
        }
        request = {"model": rig.fragile.model, "prompt": "a", "extra_body": script}
        return rig.fragile.client.completions.create(**request, **options)

    with pytest.raises(openai.InternalServerError):
        say("oh!", max_tokens=500, logprobs=1)
    assert say("fine", max_tokens=4).choices[0].text == "fine"
    assert "too loud" in rig.fragile.log
    metrics = rig.fragile.get("/metrics")
    assert re.search(r'request_success_total\{.*finished_reason="error".*\} 1\.0', metrics)
    assert re.search(r"num_requests_running\{.*\} 0\.0", metrics)
