"""Both routes under speculative decoding, on a real server."""

import pytest

from tests.rig import serve
from tests.vllm.trie.patterns import assert_patterns_hold
from tests.vllm.trie.world import CITIES, complete, metric, wait_until_idle

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def server(world):
    drafts = {
        "method": "ngram_gpu",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    }
    with serve(
        world.model,
        *world.flags(),
        speculative_config=drafts,
        additional_config={"gen_plugins": {"route": "device"}},
        # With drafts, vLLM 0.34 refuses the `logit_bias` by which other tests ban whitespace.
        structured_outputs_config={"backend": "xgrammar", "disable_any_whitespace": True},
    ) as started:
        yield started


@pytest.mark.parametrize("route", [{}, {"logprobs": 0}], ids=["device", "host"])
def test_drafts_are_accepted_and_rejected_along_the_trie(server, route):
    def counts():
        return [
            metric(server, f"vllm:spec_decode_num_{n}_tokens_total") for n in ("draft", "accepted")
        ]

    before, only = counts(), {"trie_include": CITIES[-1:]}
    prompts = [f"{CITIES[-1]}, or", "Saint-Denis-en-Val, or", "Where?"]
    found = complete(server, prompts, vllm_xargs=only, temperature=0, **route)
    assert [(choice.text, choice.finish_reason) for choice in found] == [(CITIES[-1], "stop")] * 3
    drafted, accepted = (now - then for now, then in zip(counts(), before, strict=True))
    assert drafted > accepted > 10


def test_patterns_hold_while_drafts_are_rolled_back(server, world):
    prompt = '{"to":"Lyon","via":["Paris","Paris","Oslo"]} Nice, Nice, Lille'
    assert_patterns_hold(server, world, prompt, is_compact=True)


def test_beams_run_in_the_worker(server, world):
    before = wait_until_idle(server)
    found = complete(server, use_beam_search=True, n=6, vllm_xargs={"trie": "million"})
    assert [choice.text for choice in found] == world.texts("million", num_beams=6)
    assert wait_until_idle(server) == before + 1
