"""The real front end, with a stand-in for the engine behind it."""

import asyncio
import threading
from types import SimpleNamespace
from typing import Annotated
from unittest.mock import AsyncMock, Mock

import openai
import pytest
from fastapi import FastAPI, Form
from fastapi.testclient import TestClient
from vllm.entrypoints.generate.beam_search.online import BeamSearchOnlineMixin
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionRequest
from vllm.v1.engine.async_llm import AsyncLLM

from gen_plugins.trie.bonuses import Booster
from gen_plugins.vllm import wire
from gen_plugins.vllm.frontend import admission, handlers
from gen_plugins.vllm.frontend.drivers import AsyncDriver
from gen_plugins.vllm.frontend.front_end import FRONT_END
from gen_plugins.vllm.frontend.job import Ask
from gen_plugins.vllm.frontend.line import Caller
from gen_plugins.vllm.frontend.prompts import Rendered
from gen_plugins.vllm.settings import Settings
from gen_plugins.vllm.worker import searches
from tests.oracles import refused
from tests.vllm.trie.test_start import started

pytestmark = pytest.mark.engine

MOST_QUEUED_TOKENS = 200


class Engine:
    """It has vLLM's own test of admission. Each request lasts a moment, and ends with `abort`."""

    def __init__(self, front_end):
        self.vllm_config, self.scheduler_config = (
            front_end.config,
            front_end.config.scheduler_config,
        )
        self.input_processor, self.queued, self.most_queued = SimpleNamespace(), 0, 0
        FRONT_END.set(self.input_processor, front_end)

    check_admission, _record_admission_rejection = AsyncLLM.check_admission, Mock()

    def get_num_queued_tokens(self):
        return self.queued

    async def generate(self, prompt, *_, **__):
        self.check_admission()
        self.queued += len(prompt["prompt_token_ids"])
        self.most_queued = max(self.most_queued, self.queued)
        await asyncio.sleep(0.001)
        self.queued -= len(prompt["prompt_token_ids"])
        yield SimpleNamespace(outputs=[SimpleNamespace(finish_reason="abort")])


@pytest.fixture(scope="module")
def front_end(world):
    engine = {"max_num_queued_tokens": MOST_QUEUED_TOKENS}
    return started(world, engine, tries={"default": world.paths["default"]})


@pytest.fixture
def serving(front_end):
    return SimpleNamespace(
        engine_client=Engine(front_end),
        override_max_tokens=None,
        create_error_response=str,
        _effective_chat_template_kwargs=lambda _: {},
    )


def tokens(count):
    return {"type": "token", "prompt_token_ids": [5] * count}


def handled(original, serving, request, **more_of_the_body):
    body = request.model_dump(exclude_unset=True) | more_of_the_body
    raw_request = SimpleNamespace(json=AsyncMock(return_value=body))
    return asyncio.run(handlers.handle(original, serving, request, raw_request))


def run_batch(front_end, engine, prompts, meanwhile=lambda: None):
    def job():
        meanwhile()
        yield [Ask(Rendered(front_end, tokens(45)), [], wire.BeamStep(b"", 0, 1, b""))]
        return "done"

    driver = AsyncDriver(engine, Caller(), is_quick=True)
    return asyncio.run(driver.run([job() for _ in range(prompts)], prompts))


def test_a_batch_may_exceed_the_limit_on_queued_tokens_and_leaves_half_of_it_to_others(front_end):
    assert run_batch(front_end, engine := Engine(front_end), 20) == ["done"] * 20
    assert engine.most_queued == 2 * 45


def test_a_caller_that_was_let_in_waits_while_others_fill_the_limit_on_queued_tokens(front_end):
    engine = Engine(front_end)

    def fill():
        engine.queued = MOST_QUEUED_TOKENS
        asyncio.get_running_loop().call_later(0.02, setattr, engine, "queued", 0)

    assert run_batch(front_end, engine, 1, fill) == ["done"]


def threads_that_call(monkeypatch, holder, name):
    threads, original = [], getattr(holder, name)

    def noted(*args):
        threads.append(threading.current_thread())
        return original(*args)

    monkeypatch.setattr(holder, name, noted)
    return threads


@pytest.mark.parametrize(
    ("schema", "more", "is_ours"),
    [
        ({"type": "string", "x-trie": "default"}, {}, True),
        ({"enum": [f"n{number}" for number in range(300)]}, {"min_tokens": 1}, False),
    ],
)
def test_a_schema_is_rewritten_off_the_event_loop_and_not_for_each_prompt(
    front_end, serving, monkeypatch, schema, more, is_ours
):
    threads = threads_that_call(monkeypatch, front_end.resolver, "resolve")

    async def add_request(_engine, _name, _prompt, params):
        return wire.attached(admission._checked(front_end, params)) is not None

    async def create(serving, request, _):
        each = [request.to_sampling_params(9) for _ in range(5)]
        engine = serving.engine_client
        return await asyncio.gather(
            *(admission.add_request(add_request, engine, "", "", params) for params in each)
        )

    monkeypatch.setattr("gen_plugins.vllm.catalogs.resolver._BRIEF_SECONDS", 60)
    request = CompletionRequest(prompt="a", structured_outputs={"json": schema}, **more)
    assert handled(create, serving, request) == [is_ours] * 5
    # Once to check it, and once after vLLM's parsers.
    assert len(threads) == 2 and threading.main_thread() not in threads


def beams(serving, request):
    params = request.to_beam_search_params(request.max_tokens, {})
    return BeamSearchOnlineMixin.beam_search(serving, tokens(3), "name", params)


def test_the_bonuses_of_beams_are_made_off_the_event_loop_under_a_limit_too(serving, monkeypatch):
    threads = threads_that_call(monkeypatch, Booster, "_make")

    async def create(serving, request, _):
        await anext(beams(serving, request))

    asked = {"use_beam_search": True, "max_tokens": 8, "vllm_xargs": {"boost": "size"}}
    handled(create, serving, CompletionRequest(prompt="a", **asked))
    assert len(threads) == 1 and threading.main_thread() not in threads


def test_a_prompt_whose_beams_are_aborted_does_not_get_the_next_prompt_s_ids(serving):
    async def create(serving, request, _):
        (aborted,) = (await anext(beams(serving, request))).outputs
        assert aborted.finish_reason == "abort"
        handlers.HANDLED.get().for_next_prompt().report(0, [["Lyon"]])
        return SimpleNamespace(choices=[SimpleNamespace(trie_items=None) for _ in range(2)])

    response = handled(create, serving, CompletionRequest(prompt="a", use_beam_search=True))
    assert [choice.trie_items for choice in response.choices] == [[], [["Lyon"]]]


PARAMETERS = {"type": "object", "properties": {"to": {"type": "string", "x-trie": "default"}}}
TOOL = {"type": "function", "function": {"name": "go", "parameters": PARAMETERS}}


@pytest.mark.parametrize("tools", [{}, {"tools": [TOOL], "tool_choice": "required"}])
def test_a_rule_at_the_top_level_is_refused_where_a_route_drops_it_and_beside_tools(serving, tools):
    """/v1/messages makes a chat request of the fields that it knows, and has no `exclude`."""
    request = ChatCompletionRequest(messages=[{"role": "user", "content": "Hi"}], **tools)
    answer = handled(AsyncMock(return_value="served"), serving, request, exclude=["Lyon"])
    assert answer == 'exclude is no field: send "vllm_xargs": {"trie_exclude": ...}'


def test_a_transcription_s_constraint_is_enforced_or_refused(serving):
    async def transcribe(request: Annotated[TranscriptionRequest, Form()]):
        await handlers.handle_speech(AsyncMock(), serving, b"", request)
        sent.append(request.vllm_xargs)
        return {"text": ""}

    def send(**extra_body):
        try:
            client.audio.transcriptions.create(model="m", file=b"sound", extra_body=extra_body)
        except openai.APIConnectionError as error:
            raise error.__cause__ from None

    sent, app = [], FastAPI()
    app.post("/audio/transcriptions")(transcribe)
    http = TestClient(app)
    client = openai.OpenAI(api_key="-", base_url=http.base_url, http_client=http, max_retries=0)
    send(vllm_xargs='{"trie_exclude": ["Lyon"]}', other=1)
    assert sent == [{"trie_exclude": ["Lyon"], "trie": "default"}]
    for lost in {"trie": "a"}, {"guided_choice": ["a"]}, {"vllm_xargs": {"trie_exclude": ["Lyon"]}}:
        with refused("vllm_xargs as a string of JSON"):
            send(**lost)


def test_realtime_is_refused_under_a_default_trie(serving):
    with refused("/v1/realtime cannot keep to"):
        asyncio.run(handlers.handle_realtime(AsyncMock(), SimpleNamespace(serving=serving)))


def test_ranks_whose_devices_differ_in_size_cut_their_logits_alike(monkeypatch):
    def working_bytes(device_bytes, highest):
        monkeypatch.setattr(searches.budget, "_HOST_BYTES", device_bytes)
        monkeypatch.setattr(searches.ranks, "highest", highest)
        return searches.Searches(SimpleNamespace(device=cpu), Settings(), None)._working.size

    cpu, said = searches.torch.device("cpu"), []
    monkeypatch.setattr(searches, "TreeModel", lambda _: Mock(layers=[Mock(slot_bytes=8)]))
    assert working_bytes(22_000, lambda values: said.extend(values) or values) == 220
    assert working_bytes(24_000, lambda values: list(map(max, values, said))) == 220
