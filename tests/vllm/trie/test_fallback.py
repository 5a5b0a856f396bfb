"""A worker whose tree has the wrong ancestors fails its self-check, and beams then run as steps.

The server has two data-parallel ranks.
"""

import json
import re
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.rig import serve
from tests.vllm.trie.world import (
    PROMPT,
    RULES,
    assert_rules_are_kept,
    complete,
    metric,
    wait_until_idle,
)

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def server(world):
    with serve(
        world.model,
        *world.flags(),
        "--guided-decoding-trie-routes",
        # With the second set at all, vLLM lets two ranks share a NUMA node.
        env={"RIG_WRONG_ANCESTORS": "1", "VLLM_CPU_SIM_MULTI_NUMA": "0"},
        data_parallel_size=2,
        data_parallel_address="127.0.0.1",
        api_server_count=1,
        enable_prefix_caching=False,
    ) as started:
        yield started


def test_wrong_ancestors_fail_the_self_check_and_the_log_says_so(server):
    assert re.search("WARNING.*run as steps.*torch attention: .*gave other logits", server.log)
    assert "its prompt again, as the prefix cache is off" in server.log


def test_steps_give_the_hits_of_transformers_and_stay_on_one_rank(server, world):
    def counts():
        return [metric(server, "vllm:request_success_total", engine=rank) for rank in "01"]

    added = []
    for _ in range(2):
        before = counts()
        found = complete(server, use_beam_search=True, n=6, vllm_xargs={"trie": "million"})
        assert [choice.text for choice in found] == world.texts("million", num_beams=6)
        added.append([now - then for now, then in zip(counts(), before, strict=True)])
    # Each is first offered to a worker, on either rank.
    assert [sum(own) for own in added] == [20, 20]
    assert sorted(own.index(max(own)) for own in added if max(own) >= 19) == [0, 1]
    assert metric(server, "gen_plugins_trie_stepped_searches_total") == 2
    assert server.log.count("A search came back without a result") == 1


@pytest.mark.parametrize("rules", RULES)
def test_business_rules_hold_in_steps(server, world, rules):
    assert_rules_are_kept(server, world, rules)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/trie/search"])
def test_a_client_that_disconnects_aborts_its_beams(server, path):
    body = {"use_beam_search": True, "n": 1024, "vllm_xargs": {"trie": "million"}}
    if "search" in path:
        body = {"num_beams": 1024, "trie": "million"}
    before = wait_until_idle(server)
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", path, json.dumps(body | {"prompt": PROMPT}), headers)
        deadline = time.monotonic() + 60
        while metric(server, "vllm:num_requests_waiting") < 32:  # The step of 256 has begun.
            assert time.monotonic() < deadline
            time.sleep(0.02)
    at_disconnect = metric(server, "vllm:request_success_total", finished_reason="length")
    time.sleep(1)
    steps = wait_until_idle(server)
    # Only those that the line had let into the engine may finish.
    assert before < at_disconnect <= steps <= at_disconnect + 4 * 64 < before + 1024
